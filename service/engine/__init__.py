"""Continuous batching: one thread schedules, runs, samples and delivers."""
