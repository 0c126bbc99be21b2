"""The CTC loss of each clip: cuDNN's on a GPU, and a tuned kernel on a CPU.

Each kernel turns log probabilities into the losses and the shares [frames, batch, classes]: how much of a clip's
probability passes through each class at each frame. The gradient is the softmax less those shares.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.console import log
from deepspeech_tf.ops import native
from deepspeech_tf.ops.cpu import ctc as ctc_cpu

CUDNN_MOST_LABELS = 255
_CUDNN_LOWEST_LOG_PROB = -70.0  # its softmax is float32, which ends at -87


class _Targets(NamedTuple):
    lengths: tf.Tensor  # in frames
    labels: tf.Tensor
    label_lengths: tf.Tensor


def _sparse(labels: tf.Tensor, label_lengths: tf.Tensor) -> dict[str, tf.Tensor]:
    # Built from the lengths: `tf.sparse.from_dense` would drop label 0, which is usually the space.
    with tf.device("/CPU:0"):
        indices = tf.where(tf.sequence_mask(label_lengths, tf.shape(labels)[1]))
        return {"labels_indices": indices, "labels_values": tf.gather_nd(labels, indices)}


def _feasible(targets: _Targets) -> tf.Tensor:
    """Whether each clip has the frames to spell its labels, with a blank between equal ones."""
    lengths, labels, label_lengths = targets
    repeated = tf.sequence_mask(label_lengths, tf.shape(labels)[1])[:, 1:] & tf.equal(labels[:, 1:], labels[:, :-1])
    return label_lengths + tf.reduce_sum(tf.cast(repeated, tf.int32), axis=1) <= lengths


def _on_host(log_probs: tf.Tensor, real: tf.Tensor, targets: _Targets) -> tuple[tf.Tensor, tf.Tensor]:
    """TensorFlow's own op. In float32 its softmax would underflow with logits 90 apart; in float64 that takes 700."""
    with tf.device("/CPU:0"):
        # It refuses an empty batch and an empty text, but skips a clip of no frames. So each gets a dummy.
        feasible, silent = _feasible(targets), tf.equal(targets.label_lengths, 0)
        labels = tf.pad(tf.where(silent[:, None], 0, targets.labels), [[0, 1], [0, 1]])
        losses, gradients = tf.raw_ops.CTCLoss(
            inputs=tf.pad(tf.cast(log_probs, tf.float64), [[0, 1], [0, 1], [0, 0]]),
            sequence_length=tf.pad(tf.where(feasible & ~silent, targets.lengths, 0), [[0, 1]]),
            ignore_longer_outputs_than_inputs=True,
            **_sparse(labels, tf.maximum(tf.pad(targets.label_lengths, [[0, 1]]), 1)),
        )
        losses = tf.where(feasible, tf.cast(losses[:-1], tf.float32), np.inf)
        shares = tf.exp(log_probs) - tf.cast(gradients[:-1, :-1], tf.float32)
        all_blank = -tf.reduce_sum(tf.where(real, log_probs, 0.0)[:, :, -1], axis=0)
        blank = tf.one_hot(tf.shape(log_probs)[2] - 1, tf.shape(log_probs)[2])
        return tf.where(silent, all_blank, losses), tf.where(silent[:, None], blank, shares)


def _on_cudnn(log_probs: tf.Tensor, real: tf.Tensor, targets: _Targets) -> tuple[tf.Tensor, tf.Tensor]:
    floored = tf.maximum(log_probs, _CUDNN_LOWEST_LOG_PROB)
    with tf.device("/CPU:0"):
        sparse = _sparse(targets.labels + 1, targets.label_lengths)  # cuDNN's blank comes first
    losses, gradients = tf.raw_ops.CTCLossV2(
        inputs=tf.concat([floored[:, :, -1:], floored[:, :, :-1]], axis=2),
        sequence_length=targets.lengths,
        **sparse,
    )
    shares = tf.where(real, tf.exp(floored) - tf.concat([gradients[:, :, 1:], gradients[:, :, :1]], axis=2), 0.0)
    # What the floor spared the paths is charged again. That is exact unless a path that matters touches the floor,
    # and then it is an upper bound.
    return losses + tf.reduce_sum(shares * (floored - log_probs), axis=[0, 2]), shares


@functools.cache
def _announce_host() -> bool:
    log.warning(
        "cuDNN's CTC loss takes only transcripts of 1 to %d labels that fit their clip. Batches with any other have "
        "their loss computed on the CPU, which gives the same result more slowly. Shorter clips avoid that.",
        CUDNN_MOST_LABELS,
    )
    return True


def _on_gpu(log_probs: tf.Tensor, real: tf.Tensor, targets: _Targets) -> tuple[tf.Tensor, tf.Tensor]:
    with tf.device("/CPU:0"):
        fits = _feasible(targets) & (targets.label_lengths >= 1) & (targets.label_lengths <= CUDNN_MOST_LABELS)
        all_fit = tf.reduce_all(fits)
        served = all_fit & (tf.size(fits) > 0)

    def fall_back() -> tuple[tf.Tensor, tf.Tensor]:
        if not native.only_plain_ops():
            with tf.device("/CPU:0"):
                tf.numpy_function(lambda only_empty: bool(only_empty) or _announce_host(), [all_fit], tf.bool)
        return _on_host(log_probs, real, targets)

    return tf.cond(served, lambda: _on_cudnn(log_probs, real, targets), fall_back)


def ctc_loss(
    logits: tf.Tensor, lengths: tf.Tensor, labels: tf.Tensor, label_lengths: tf.Tensor, use_cudnn: bool | None = None
) -> tf.Tensor:
    """logits [frames, batch, classes] with the blank last, labels [batch, longest] -> float32 nats [batch].

    A clip that is too short for its labels has an infinite loss. A clip whose loss is not finite passes no gradient
    back, so it cannot spoil the rest of its batch. `use_cudnn` None means: if TensorFlow has a GPU.
    """
    targets = _Targets(*map(tf.convert_to_tensor, (lengths, labels, label_lengths)))

    @tf.custom_gradient
    def loss_of(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        real = (tf.range(tf.shape(logits)[0])[:, None] < targets.lengths)[:, :, None]
        log_probs = tf.nn.log_softmax(tf.where(real, logits, 0.0))
        if native.has_gpu() if use_cudnn is None else use_cudnn:
            losses, shares = _on_gpu(log_probs, real, targets)
        elif not native.usable():
            losses, shares = _on_host(log_probs, real, targets)
        else:
            results = tf.TensorSpec(logits.shape[1:2]), tf.TensorSpec(logits.shape)
            losses, shares = native.call(ctc_cpu.losses_and_shares, [log_probs, *targets], results)

        def gradient(d_losses: tf.Tensor) -> tf.Tensor:
            passes = real & tf.math.is_finite(losses)[:, None]
            return tf.where(passes, (tf.exp(log_probs) - shares) * d_losses[:, None], 0.0)

        return losses, gradient

    return loss_of(tf.cast(logits, tf.float32))
