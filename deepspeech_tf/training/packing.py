"""Many tensors as one vector, to send between replicas."""

from collections.abc import Sequence
from typing import Any

from deepspeech_tf.backend import tf


def packed(tensors: Sequence[Any]) -> tf.Tensor:
    """As one vector: a message for each weight would cost more than the bytes in it."""
    return tf.concat([tf.reshape(each, [-1]) for each in tensors], axis=0)


def unpacked(vector: tf.Tensor, shapes: Sequence[tf.TensorShape]) -> list[tf.Tensor]:
    parts = tf.split(vector, [shape.num_elements() for shape in shapes])
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]
