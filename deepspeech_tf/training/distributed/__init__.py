"""Training in several processes. The chief runs the loop, and the others do as it says."""
