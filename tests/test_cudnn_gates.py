"""The order of the LSTM's and GRU's gates, against Keras's own cuDNN path, which owes nothing to our code."""

from unittest import mock

import numpy as np
import pytest

import cudnn_stand_ins
from deepspeech_tf.backend import keras, tf
from deepspeech_tf.ops.recurrent import FastGRU, FastLSTM

FRAMES, BATCH, SIZE, UNITS = 4, 2, 5, 3

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="Keras orders its gates for cuDNN only then")


def handed_to_cudnn(run):
    """What `run` returns beside a pretended GPU, and the arguments of its one call to cuDNN."""
    gpu, spy = tf.config.LogicalDevice("/device:GPU:0", "GPU"), mock.Mock(wraps=cudnn_stand_ins.rnn)
    with (
        mock.patch.object(tf.config, "list_logical_devices", lambda kind=None: [gpu]),
        mock.patch.object(tf.raw_ops, "CudnnRNNV3", spy),
    ):
        results = run()
    spy.assert_called_once()
    return results, spy.call_args.kwargs


@pytest.mark.parametrize(("kind", "stock_kind"), [(FastLSTM, keras.layers.LSTM), (FastGRU, keras.layers.GRU)])
def test_cudnn_gets_the_weights_and_state_that_keras_would_hand_it(kind, stock_kind):
    random = np.random.default_rng(0)

    def noise(*shape):
        return tf.constant(random.normal(size=shape), tf.float32)

    ours, stock = kind(UNITS), stock_kind(UNITS, return_sequences=True)
    for layer in (ours, stock):
        layer.build((None, None, SIZE))
    weights = [noise(*weight.shape) for weight in stock.weights]  # no two alike, so any swap shows
    ours.set_weights(weights)
    stock.set_weights(weights)
    inputs, state = noise(BATCH, FRAMES, SIZE), [noise(BATCH, UNITS) for _ in range(2 if kind is FastLSTM else 1)]

    _, from_keras = handed_to_cudnn(lambda: stock(inputs, initial_state=state))
    (outputs, *_), from_us = handed_to_cudnn(lambda: ours(tf.transpose(inputs, [1, 0, 2]), state=state))
    assert from_us["rnn_mode"] == from_keras["rnn_mode"]
    for name in ("params", "input_h", "input_c"):
        np.testing.assert_array_equal(np.ravel(from_us[name]), np.ravel(from_keras[name]), name)

    # So the stand-in, on which other tests rely, reads those weights as Keras's plain loop does.
    np.testing.assert_allclose(tf.transpose(outputs, [1, 0, 2]), stock(inputs, initial_state=state), atol=1e-5)
