"""Plain ops with the documented behaviour of the cuDNN ops, so that the code around those runs with no GPU.

They say nothing about cuDNN itself.
"""

import contextlib
from unittest import mock

import numpy as np

from deepspeech_tf.backend import tf


def rnn(*, input, input_h, input_c, params, sequence_lengths, rnn_mode, time_major, **_):
    """One layer. `params` is W, R and two biases, each in the order i, f, c, o or r, z, n."""
    assert time_major
    size, units = input.shape[-1], input_h.shape[-1]
    width = {"lstm": 4, "gru": 3}[rnn_mode] * units
    w, r, w_bias, r_bias = tf.split(params, [width * size, width * units, width, width])

    def frame(state, inputs):
        (h, c), (x, live) = state, inputs
        x = tf.matmul(x, tf.reshape(w, [width, size]), transpose_b=True) + w_bias
        y = tf.matmul(h, tf.reshape(r, [width, units]), transpose_b=True) + r_bias
        if rnn_mode == "gru":
            reset, z = tf.split(tf.sigmoid(x + y)[:, : 2 * units], 2, axis=1)
            return tf.where(live, (1 - z) * tf.tanh(x[:, -units:] + reset * y[:, -units:]) + z * h, h), c
        i, f, g, o = tf.split(x + y, 4, axis=1)
        new_c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
        return tf.where(live, tf.sigmoid(o) * tf.tanh(new_c), h), tf.where(live, new_c, c)

    tf.debugging.assert_positive(tf.concat([tf.shape(input), sequence_lengths], axis=0))
    live = tf.transpose(tf.sequence_mask(sequence_lengths, tf.shape(input)[0]))[:, :, None]
    hs, cs = tf.scan(frame, (input, live), (input_h[0], (input_c if rnn_mode == "lstm" else input_h)[0]))
    return tf.where(live, hs, tf.zeros_like(hs)), hs[-1:], cs[-1:], None, None


def ctc(*, inputs, labels_indices, labels_values, sequence_length):
    """In float32, with the blank first, at most 255 labels, and anything in the gradient past a clip's end."""
    tf.debugging.assert_less(labels_indices[:, 1], np.int64(255))
    losses, gradients = tf.raw_ops.CTCLoss(
        inputs=tf.roll(inputs, -1, axis=2),
        labels_indices=labels_indices,
        labels_values=labels_values - 1,
        sequence_length=sequence_length,
    )
    live = tf.transpose(tf.sequence_mask(sequence_length, tf.shape(inputs)[0]))[:, :, None]
    return losses, tf.where(live, tf.roll(gradients, 1, axis=2), np.nan)


@contextlib.contextmanager
def standing_in():
    with mock.patch.object(tf.raw_ops, "CudnnRNNV3", rnn), mock.patch.object(tf.raw_ops, "CTCLossV2", ctc):
        yield
