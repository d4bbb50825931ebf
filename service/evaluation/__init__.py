"""Measures a gate through the engine, beside its controls."""
