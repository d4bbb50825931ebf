"""Sends a file's rows to a server, and writes the results in their order."""
