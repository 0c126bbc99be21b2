"""Stand-ins for the cuDNN ops, so that the code around those runs with no GPU.

They say nothing about cuDNN itself.
"""

import contextlib
from unittest import mock

import numpy as np

from deepspeech_tf.backend import tf


def rnn(*, input, input_h, input_c, params, sequence_lengths, rnn_mode, time_major, **_):
    """One layer. `params` is W, R and two biases, each in the order i, f, c, o or r, z, n."""
    if not time_major:  # as Keras calls it
        input, input_h = tf.transpose(input, [1, 0, 2]), tf.transpose(input_h, [1, 0, 2])
        input_c = tf.transpose(input_c, [1, 0, 2]) if rnn_mode == "lstm" else input_c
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
    results = tf.where(live, hs, tf.zeros_like(hs)), hs[-1:], cs[-1:]
    return *(each if time_major else tf.transpose(each, [1, 0, 2]) for each in results), None, None


def _forward(log_probs, states):
    """The log probability of the paths that are in each state at each frame, that frame's own included."""
    emitted = log_probs[:, states]
    skip = np.where(states[2:] != states[:-2], np.float32(0), np.float32(-np.inf))
    paths = np.full_like(emitted, -np.inf)
    paths[0, :2] = emitted[0, :2]
    for frame in range(1, len(paths)):
        before, arriving = paths[frame - 1], paths[frame - 1].copy()
        arriving[1:] = np.logaddexp(arriving[1:], before[:-1])
        arriving[2:] = np.logaddexp(arriving[2:], before[:-2] + skip)
        paths[frame] = arriving + emitted[frame]
    return paths


@np.errstate(all="ignore")
def _default_ctc_kernel(logits, indices, labels, lengths):
    assert logits.dtype == np.float32 and logits.shape[2] <= 11776 and indices[:, 1].max() < 2047
    probs = np.exp(logits - logits.max(axis=2, keepdims=True))
    probs /= probs.sum(axis=2, keepdims=True)
    losses, gradients = np.empty(len(lengths), np.float32), np.full_like(logits, np.nan)
    for clip, frames in enumerate(lengths):
        p, text = probs[:frames, clip], labels[indices[:, 0] == clip]
        states = np.zeros(2 * len(text) + 1, int)
        states[1::2] = text
        alpha, beta = _forward(np.log(p), states), _forward(np.log(p)[::-1], states[::-1])[::-1, ::-1]
        losses[clip] = -np.logaddexp(alpha[-1, -1], alpha[-1, -2])
        s = np.full_like(p, -np.inf)  # the logarithm of occupancy times probability
        for label in set(states):
            s[:, label] = np.logaddexp.reduce((alpha + beta)[:, states == label], axis=1) + losses[clip]
        gradients[:frames, clip] = np.where((s == 0) | (p == 0), p, p - np.exp(s) / p)
    return losses, gradients


def ctc(*, inputs, labels_indices, labels_values, sequence_length):
    """cuDNN 9.10's default kernel in float32, with its limits and its fault: where S is exactly 0, it returns p.

    The blank comes first, and the gradient past a clip's end may hold anything.
    """
    arguments = [inputs, labels_indices, labels_values, sequence_length]
    losses, gradients = tf.numpy_function(_default_ctc_kernel, arguments, [tf.float32, tf.float32], stateful=False)
    return tf.ensure_shape(losses, inputs.shape[1:2]), tf.ensure_shape(gradients, inputs.shape)


@contextlib.contextmanager
def standing_in():
    with mock.patch.object(tf.raw_ops, "CudnnRNNV3", rnn), mock.patch.object(tf.raw_ops, "CTCLossV2", ctc):
        yield
