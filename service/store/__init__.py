"""What Sidegate keeps on disk."""
