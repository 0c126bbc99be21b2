"""DeepSpeech's trainer on Keras 3 and TensorFlow 2. The public API is `deepspeech_tf.api`."""

__version__ = "0.1.0"
