"""From a network's logits to text. No TensorFlow."""
