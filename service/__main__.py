"""`python -m service` is the `sidegate` command."""

from service.cli.main import main

main()
