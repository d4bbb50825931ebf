"""Trains a gate between two frozen models."""
