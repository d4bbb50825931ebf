"""Sidegate: steer a frozen language model from a second stream."""
