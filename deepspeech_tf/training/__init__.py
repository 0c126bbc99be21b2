"""The training step, the loop around it, and what the user sees of both."""
