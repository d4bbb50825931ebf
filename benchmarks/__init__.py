"""Measurements that `sidegate bench` does not make."""
