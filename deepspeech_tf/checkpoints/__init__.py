"""Stored models: our own checkpoints, and the other kinds that we can start from."""
