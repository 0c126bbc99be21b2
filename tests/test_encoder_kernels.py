"""The CPU kernels of the encoders and their heads: each, and every gradient, against its definition in float64."""

import numpy as np
import pytest

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.models import layers
from deepspeech_tf.ops import stages
from deepspeech_tf.ops.cpu import attention, normalization, rows
from kernel_choices import using
from test_conv_kernels import assert_matches, noise, pytestmark  # noqa: F401

both_types = pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=lambda dtype: dtype.name)


@both_types
@pytest.mark.parametrize("shape", [(3, 50, 37), (1, 2, 64), (2, 0, 5)])
def test_layer_norm(dtype, shape):
    def tuned(x, gamma, beta):
        return stages.run([rows.layer_norm(x, tf.cast(gamma, tf.float32), tf.cast(beta, tf.float32), 1e-5)], x)[0]

    def definition(x, gamma, beta):
        mean, variance = tf.nn.moments(x, [2], keepdims=True)
        return (x - mean) / tf.sqrt(variance + 1e-5) * gamma + beta

    weights = (noise(shape[2], dtype=dtype, seed=seed) for seed in (1, 2))
    assert_matches(tuned, definition, noise(*shape, dtype=dtype) + 20, *weights)


@both_types
@pytest.mark.parametrize("name", rows.ACTIVATIONS)
@pytest.mark.parametrize("width", [6, 74])
def test_activation(dtype, name, width):
    x, bias = noise(2, 40, width, dtype=dtype) * 3, noise(width, dtype=dtype)
    definition = keras.activations.get(name)
    assert_matches(lambda x, bias: layers.activate(x, name, bias), lambda x, bias: definition(x + bias), x, bias)


@pytest.mark.parametrize("name", ["gelu", "silu", "relu"])
def test_activation_of_extremes(name):
    found = layers.activate(tf.constant([[-1e20, -200, 200, 1e20, np.nan]]), name)
    np.testing.assert_allclose(found, [[0, 0, 200, 1e20, np.nan]], atol=1e-9, rtol=1e-6)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("kernel", ["tuned", "plain"])
def test_dropout_drops_what_the_stock_layer_does(policy, kernel):
    ours, stock = (kind(0.1, seed=2**31 + 5, dtype=policy) for kind in (layers.Dropout, keras.layers.Dropout))
    for _ in range(2):
        with using(kernel):
            found, wanted = (np.float32(each(noise(3, 41, 7), training=True)) for each in (ours, stock))
        np.testing.assert_allclose(found, wanted, rtol=1e-2)
        assert 0.05 < np.mean(found == 0) < 0.15


@both_types
@pytest.mark.parametrize(
    ("lengths", "heads", "depth", "window", "distances"),
    [([101, 64, 1], 2, 40, 1500, None), ([70, 0, 33], 3, 5, 50, (35, 3)), ([3], 1, 64, 1500, (64, 8))],
)
def test_attention(dtype, lengths, heads, depth, window, distances):
    frames, (before, after) = np.arange(max(lengths) + 2), distances or (0, 0)
    valid = frames < np.array(lengths)[:, None]

    def tuned(query, key, value, table):
        return stages.run([attention.stage(key, value, np.int32(lengths), heads, window, distances, table)], query)[0]

    def definition(*inputs):
        query, key, value = (tf.reshape(each, [*each.shape[:2], heads, depth]) for each in inputs[:3])
        scores = tf.einsum("bqhd,bkhd->bhqk", query, key)
        if distances:
            embeddings = tf.gather(inputs[3] * 1, np.clip(frames - frames[:, None], -before, after) + before)
            scores += tf.einsum("bqhd,qkd->bhqk", query, embeddings)
        seen = valid[:, None, None] & (frames // window == frames[:, None] // window)
        weights = tf.nn.softmax(tf.where(seen, scores / depth**0.5, -1e9))
        return tf.reshape(tf.einsum("bhqk,bkhd->bqhd", weights, value), inputs[0].shape) * valid[:, :, None]

    inputs = (noise(len(lengths), len(frames), heads * depth, dtype=dtype, seed=seed) for seed in range(3))
    assert_matches(tuned, definition, *inputs, noise(before + after + 1, depth, dtype=dtype))


@both_types
def test_instance_norm(dtype):
    valid = np.arange(45) < np.array([[45], [7]])

    def tuned(x, *weights):
        gamma, beta = (tf.cast(each, tf.float32) for each in weights)
        return stages.run([normalization.stage_by_clip(x, valid, gamma, beta, 1e-5)], x)[0]

    def definition(x, gamma, beta):
        mask = np.float64(valid[:, :, None])
        mean, variance = tf.nn.weighted_moments(x, [1], mask, keepdims=True)
        return ((x - mean) / tf.sqrt(variance + 1e-5) * gamma + beta) * mask

    weights = (noise(21, dtype=dtype, seed=seed) for seed in (1, 2))
    assert_matches(tuned, definition, noise(2, 45, 21, dtype=dtype) + 3, *weights)
