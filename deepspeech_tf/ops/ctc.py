"""The CTC loss of each clip: cuDNN's on a GPU, and a tuned kernel on a CPU.

Each kernel turns log probabilities into the losses and the occupancies [frames, batch, classes]: the probability that
a clip's alignment is in each class at each frame. The gradient is the softmax minus the occupancies.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf import private_api
from deepspeech_tf.backend import tf
from deepspeech_tf.console import log
from deepspeech_tf.ops import native
from deepspeech_tf.ops.cpu import ctc as ctc_cpu

# The limits of cudnnGetCTCLossWorkspaceSize in cuDNN 9.10.
CUDNN_MAX_LABELS = 2047
CUDNN_MAX_DETERMINISTIC_LABELS = 255
CUDNN_MAX_CLASSES = 11776
_CUDNN_LOWEST_LOG_PROB = -70.0  # its softmax is float32, which ends at -87
_CUDNN_HEADROOM_NATS = 1 / 16  # far above float32's rounding, and small enough to cost a long clip no precision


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


def _on_host(log_probs: tf.Tensor, mask: tf.Tensor, targets: _Targets) -> tuple[tf.Tensor, tf.Tensor]:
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
        occupancies = tf.exp(log_probs) - tf.cast(gradients[:-1, :-1], tf.float32)
        all_blank = -tf.reduce_sum(tf.where(mask, log_probs, 0.0)[:, :, -1], axis=0)
        blank = tf.one_hot(tf.shape(log_probs)[2] - 1, tf.shape(log_probs)[2])
        return tf.where(silent, all_blank, losses), tf.where(silent[:, None], blank, occupancies)


def _on_cudnn(log_probs: tf.Tensor, mask: tf.Tensor, targets: _Targets) -> tuple[tf.Tensor, tf.Tensor]:
    """cuDNN's loss, on inputs that keep its default kernel away from a fault.

    That kernel reads log(occupancy * probability) == 0 as "no alignment passes here", though it is also what float32
    gives for a confident, correct frame. The gradient is then about 1 in place of 0. So a spare class, which no label
    names, takes a fixed part of every frame's probability, and that logarithm stays below -_CUDNN_HEADROOM_NATS.
    All alignments shrink alike: the occupancies are unchanged, and the loss grows by the headroom in each frame.
    """
    floored = tf.maximum(log_probs, _CUDNN_LOWEST_LOG_PROB)
    scaled = floored - _CUDNN_HEADROOM_NATS
    blank = scaled[:, :, -1:]
    spare = tf.fill(tf.shape(blank), math.log(-math.expm1(-_CUDNN_HEADROOM_NATS)))
    with tf.device("/CPU:0"):
        sparse = _sparse(targets.labels + 1, targets.label_lengths)  # cuDNN's blank comes first
    losses, gradients = tf.raw_ops.CTCLossV2(
        inputs=tf.concat([blank, scaled[:, :, :-1], spare], axis=2), sequence_length=targets.lengths, **sparse
    )
    occupancies = tf.exp(scaled) - tf.concat([gradients[:, :, 1:-1], gradients[:, :, :1]], axis=2)
    # A frame's occupancies sum to 1. Dividing by their sum cancels the rounding that they share.
    occupancies = tf.where(mask, occupancies / tf.reduce_sum(occupancies, axis=2, keepdims=True), 0.0)
    losses -= _CUDNN_HEADROOM_NATS * tf.cast(targets.lengths, tf.float32)
    # Add back the loss that clamping the log probabilities removed. That is exact unless a likely alignment touches
    # the floor, and then it is an upper bound.
    losses += tf.reduce_sum(occupancies * (floored - log_probs), axis=[0, 2])
    return tf.where(losses < 0, 0.0, losses), occupancies


def _cudnn_max_labels() -> int:
    """TensorFlow takes cuDNN's deterministic kernel only when it is told to."""
    settings = (os.environ.get(name, "").lower() for name in ("TF_DETERMINISTIC_OPS", "TF_CUDNN_DETERMINISTIC"))
    is_deterministic = {"1", "true"} & set(settings) or private_api.op_determinism_enabled()
    return CUDNN_MAX_DETERMINISTIC_LABELS if is_deterministic else CUDNN_MAX_LABELS


@functools.cache
def _warn_of_host() -> None:
    log.warning(
        "cuDNN's CTC loss takes only transcripts of 1 to %s labels that fit their clip, and alphabets of up to %s "
        "labels. Any other batch has its loss computed on the CPU, which gives the same result more slowly.",
        f"{_cudnn_max_labels():,}",
        f"{CUDNN_MAX_CLASSES - 2:,}",  # the blank and the spare class take two
    )


def _on_gpu(log_probs: tf.Tensor, mask: tf.Tensor, targets: _Targets) -> tuple[tf.Tensor, tf.Tensor]:
    classes = tf.shape(log_probs)[2]
    with tf.device("/CPU:0"):
        fits = _feasible(targets) & (targets.label_lengths >= 1) & (targets.label_lengths <= _cudnn_max_labels())
        is_empty = tf.equal(tf.size(fits), 0)
        cudnn_takes_it = tf.reduce_all(fits) & (classes + 1 <= CUDNN_MAX_CLASSES) & ~is_empty

    def warn(is_empty: bool) -> bool:
        if not is_empty:
            _warn_of_host()
        return True

    def fall_back() -> tuple[tf.Tensor, tf.Tensor]:
        if not native.only_plain_ops():
            with tf.device("/CPU:0"):
                tf.numpy_function(warn, [is_empty], tf.bool)
        return _on_host(log_probs, mask, targets)

    return tf.cond(cudnn_takes_it, lambda: _on_cudnn(log_probs, mask, targets), fall_back)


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
        mask = (tf.range(tf.shape(logits)[0])[:, None] < targets.lengths)[:, :, None]
        log_probs = tf.nn.log_softmax(tf.where(mask, logits, 0.0))
        if native.has_gpu() if use_cudnn is None else use_cudnn:
            losses, occupancies = _on_gpu(log_probs, mask, targets)
        elif not native.usable():
            losses, occupancies = _on_host(log_probs, mask, targets)
        else:
            results = tf.TensorSpec(logits.shape[1:2]), tf.TensorSpec(logits.shape)
            losses, occupancies = native.call(ctc_cpu.losses_and_occupancies, [log_probs, *targets], results)

        def gradient(d_losses: tf.Tensor) -> tf.Tensor:
            passes = mask & tf.math.is_finite(losses)[:, None]
            return tf.where(passes, (tf.exp(log_probs) - occupancies) * d_losses[:, None], 0.0)

        return losses, gradient

    return loss_of(tf.cast(logits, tf.float32))
