"""Audio files -> samples, and the pauses in them. No TensorFlow."""
