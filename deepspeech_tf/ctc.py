"""The CTC loss of each clip."""

from collections.abc import Callable
from typing import Any

from deepspeech_tf.backend import tf


def ctc_loss(logits: tf.Tensor, lengths: tf.Tensor, labels: tf.Tensor, label_lengths: tf.Tensor) -> tf.Tensor:
    """logits [frames, batch, classes] with the blank last, labels [batch, longest] -> float32 nats [batch].

    A clip whose loss is not finite passes no gradient back, so it cannot spoil the rest of its batch.
    """
    # Built from the lengths: `tf.sparse.from_dense` would drop label 0, which is usually the space.
    with tf.device("/CPU:0"):
        indices = tf.where(tf.sequence_mask(label_lengths, tf.shape(labels)[1]))
        values = tf.gather_nd(labels, indices)

    @tf.custom_gradient
    def loss_of(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        # The op has only a CPU kernel. In float32 its softmax underflows, and the loss becomes
        # infinite, once logits are about 90 apart; in float64 that takes 700.
        with tf.device("/CPU:0"):
            losses, d_logits = tf.raw_ops.CTCLoss(
                inputs=tf.cast(logits, tf.float64),
                labels_indices=indices,
                labels_values=values,
                sequence_length=lengths,
            )
            losses, d_logits = tf.cast(losses, tf.float32), tf.cast(d_logits, logits.dtype)

        def gradient(d_losses: tf.Tensor) -> tf.Tensor:
            weights = tf.where(tf.math.is_finite(losses), d_losses, 0.0)
            return tf.math.multiply_no_nan(d_logits, tf.cast(weights, logits.dtype)[None, :, None])

        return losses, gradient

    return loss_of(logits)
