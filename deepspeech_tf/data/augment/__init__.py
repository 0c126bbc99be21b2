"""Varying the training clips: --augment and --speed_factors. No TensorFlow, so mistakes are caught at once."""

from deepspeech_tf.data.augment.chain import Augmenter
from deepspeech_tf.data.augment.review import check

__all__ = ["Augmenter", "check"]
