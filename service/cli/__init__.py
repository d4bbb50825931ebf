"""The `sidegate` command. Each command imports torch only when it runs, so --help is instant."""
