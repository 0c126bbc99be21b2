"""From files of speech and text to batches of features."""
