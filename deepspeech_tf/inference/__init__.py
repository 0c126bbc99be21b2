"""Using a trained model: testing it on a set of clips, and transcribing audio."""
