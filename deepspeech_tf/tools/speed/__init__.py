"""Where a training step's time goes, and what to change."""
