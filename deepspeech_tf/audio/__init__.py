"""Audio files -> samples -> features, and the pauses in them. No TensorFlow."""
