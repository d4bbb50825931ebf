"""Fits the map g between two checkpoints, and carries a chat vector into a fork.

The entry points are `fitting.fit`, `merging.merge` and `verification.verify`. The first two need
only numpy, and this file imports nothing, so that commands start quickly.
"""
