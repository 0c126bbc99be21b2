"""The costly operations, each with one form for a GPU and one tuned for a CPU."""
