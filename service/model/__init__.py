"""The two frozen models and the gate that joins them. Nothing here holds request state."""
