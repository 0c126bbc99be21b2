"""N-gram language models and DeepSpeech's scorer files. No TensorFlow."""
