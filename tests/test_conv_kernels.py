"""Convolutions and batch norm: each kernel, and every gradient, against the definition in float64."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from deepspeech_tf.backend import tf
from deepspeech_tf.ops import native, stages
from deepspeech_tf.ops.convolution import Filter, convolve_2d
from deepspeech_tf.ops.cpu import dense, simd
from deepspeech_tf.ops.normalization import EPSILON, Activation, Moments, normalize

# TensorFlow's own, when an op calls Python outside a graph.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

TOLERANCE = {tf.float32: 2e-5, tf.bfloat16: 2e-2, tf.float16: 3e-3}  # of the largest value
SEED = tf.constant([-3, 1 << 40], tf.int64)


@pytest.fixture(params=["tuned", "plain"])
def kernel(request):
    with native.plain_ops() if request.param == "plain" else contextlib.nullcontext():
        yield request.param


every_form = pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("tuned", tf.float32), ("tuned", tf.bfloat16), *(("plain", dtype) for dtype in TOLERANCE)],
    indirect=["kernel"],
    ids=lambda value: getattr(value, "name", value),
)


def noise(*shape, dtype=tf.float32, seed=0):
    return tf.cast(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32), dtype)


def with_gradients(function, *inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        y = function(*inputs)
    dy = tf.cast(noise(*y.shape, dtype=tf.bfloat16, seed=9), y.dtype)
    return [y, *tape.gradient(y, inputs, dy, tf.UnconnectedGradients.ZERO)]


def assert_matches(function, definition, *inputs):
    found = with_gradients(function, *inputs)
    wanted = with_gradients(definition, *(tf.cast(each, tf.float64) for each in inputs))
    assert [each.dtype for each in found] == [inputs[0].dtype, *(each.dtype for each in inputs)]
    for one, other in zip(found, wanted, strict=True):
        assert one.shape == other.shape
        limit = TOLERANCE[inputs[0].dtype] * np.abs(other).max(initial=1e-3)
        np.testing.assert_allclose(tf.cast(one, tf.float64), other, rtol=0, atol=limit)


def windows(x, axis, size, stride, dilation=1):
    """`axis` becomes [results, size]."""
    padding = [[size // 2 * dilation * (n == axis)] * 2 for n in range(x.shape.rank)]
    places = np.arange(0, x.shape[axis], stride)[:, None] + np.arange(size) * dilation
    return tf.gather(tf.pad(x, padding), places, axis=axis)


# frames, channels, size, stride, dilation
SHAPES = [
    (37, 50, 13, 1, 1),
    (20, 7, 5, 3, 1),
    (21, 33, 11, 2, 1),
    (23, 18, 9, 1, 2),
    (2, 16, 7, 3, 1),
    (9, 5, 1, 2, 1),
]


@pytest.mark.parametrize(("frames", "channels", "size", "stride", "dilation"), SHAPES)
@every_form
def test_depthwise_convolution(kernel, dtype, frames, channels, size, stride, dilation):
    assert_matches(
        lambda x, w: Filter(w, stride, dilation)(x),
        lambda x, w: tf.reduce_sum(windows(x, 1, size, stride, dilation) * w, 2),
        noise(3, frames, channels, dtype=dtype),
        noise(size, channels, dtype=dtype),
    )


@pytest.mark.parametrize(
    ("frames", "channels", "size", "stride", "dilation"), [*SHAPES, (101, 35, 1, 1, 1), (99, 290, 1, 1, 1)]
)
@every_form
def test_convolution(kernel, dtype, frames, channels, size, stride, dilation):
    assert_matches(
        lambda x, w: Filter(w, stride, dilation)(x),
        lambda x, w: tf.einsum("btki,kio->bto", windows(x, 1, size, stride, dilation), w),
        noise(3, frames, channels, dtype=dtype),
        noise(size, channels, 40 + channels % 2, dtype=dtype),
    )


@pytest.mark.parametrize(
    ("frames", "channels", "size", "stride"),
    [(503, 1, 10, 5), (40, 18, 3, 2), (41, 7, 2, 2), (9, 6, 3, 1), (3, 4, 3, 2), (2, 4, 3, 2), (20, 4, 1, 3)],
)
@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=lambda dtype: dtype.name)
def test_unpadded_convolution(dtype, frames, channels, size, stride):
    places = np.arange(0, frames - size + 1, stride)[:, None] + np.arange(size)
    assert_matches(
        lambda x, w: stages.run([dense.unpadded_stage(w, stride)], x)[0],
        lambda x, w: tf.einsum("btki,kio->bto", tf.gather(x, places, axis=1), w),
        noise(3, frames, channels, dtype=dtype),
        noise(size, channels, 40 + channels % 2, dtype=dtype),
    )


@pytest.mark.parametrize(("inputs", "strides"), [(1, (3, 2)), (6, (1, 2))])
@every_form
def test_convolution_over_time_and_bands(kernel, dtype, inputs, strides):
    assert_matches(
        lambda x, w: convolve_2d(x, w, strides),
        lambda x, w: tf.einsum("btkfji,kjio->btfo", windows(windows(x, 2, 7, strides[1]), 1, 5, strides[0]), w),
        noise(2, 14, 18, inputs, dtype=dtype),
        noise(5, 7, inputs, 10, dtype=dtype),
    )


def defined_norm(mask, moments, activation, x, gamma, beta, residual=0.0):
    mean, variance = (tf.cast(each, tf.float64) for each in moments or tf.nn.moments(tf.boolean_mask(x, mask), 0))
    y = (x - mean) / tf.sqrt(variance + EPSILON) * gamma + beta + residual
    if activation:
        y = tf.clip_by_value(y, 0, activation.ceiling)
    return y * tf.cast(mask[..., None], tf.float64)


@pytest.mark.parametrize(
    ("stored", "residual", "activation"),
    [(False, False, None), (False, True, Activation()), (True, True, None), (True, False, Activation())],
)
@every_form
def test_batch_norm(kernel, dtype, stored, residual, activation):
    mask = tf.sequence_mask([70, 0, 33], 70)
    moments = Moments(noise(21, seed=1), tf.exp(noise(21, seed=2))) if stored else None
    inputs = [noise(3, 70, 21, dtype=dtype) * 2 + 1, noise(21, seed=3), noise(21, seed=4)]
    assert_matches(
        lambda x, gamma, beta, added=None: normalize(x, mask, gamma, beta, moments, added, activation)[0],
        lambda *operands: defined_norm(mask, moments, activation, *operands),
        *inputs,
        *[noise(3, 70, 21, dtype=dtype, seed=5)] * residual,
    )


@every_form
def test_gradient_passes_only_what_dropout_and_the_ceiling_let_through(kernel, dtype):
    mask, clipped = tf.sequence_mask([[5, 3], [4, 0]], 5), Activation(1.7, 0.3, SEED)
    x = tf.round(noise(2, 2, 5, 19, dtype=dtype))  # whole numbers, so that none is within rounding of the ceiling
    moments, ones = Moments(tf.zeros(19), tf.ones(19)), tf.ones(19)
    kept = tf.cast(normalize(x, mask, 0 * ones, ones, moments, None, clipped)[0] > 0, tf.float64)
    assert_matches(
        lambda x, gamma, beta: normalize(x, mask, gamma, beta, moments, None, clipped)[0],
        lambda *operands: defined_norm(mask, moments, clipped, *operands) * kept / (1 - round(0.3 * 2**16) / 2**16),
        *(x, ones, ones / 4),
    )


def test_moments_leave_padding_out_and_survive_a_large_mean(kernel):
    mask = tf.sequence_mask([90, 41], 90)
    x = tf.where(mask[..., None], noise(2, 90, 5) + 1000, -7e4)
    _, moments = normalize(x, mask, tf.ones(5), tf.zeros(5))
    inside = x.numpy()[mask].astype(np.float64)
    np.testing.assert_allclose(moments, [inside.mean(0), inside.var(0)], rtol=2e-4)


def test_a_batch_of_padding_alone_gives_zeros(kernel):
    def layer(x, w, gamma):
        return normalize(Filter(w)(x), tf.zeros([2, 4], tf.bool), gamma, gamma)[0]

    assert not any(np.any(each) for each in with_gradients(layer, noise(2, 4, 5), noise(3, 5), noise(5)))


def test_a_nan_is_not_hidden_by_the_relu(kernel):
    x = tf.constant([[1.0, math.nan], [2.0, 0.0]])
    y, _ = normalize(x, tf.ones(2, tf.bool), tf.ones(2), tf.zeros(2), activation=Activation(20.0))
    assert np.isnan(y).tolist() == [[False, True]] * 2


def test_dropout_follows_the_seed_and_nothing_else(kernel):
    def dropped(seed, data=0):
        x, activation = noise(500, 99, seed=data), Activation(dropout_rate=0.25, seed=seed)
        y = normalize(x, tf.ones(500, tf.bool), tf.zeros(99), tf.ones(99), activation=activation)[0].numpy()
        assert y.mean() == pytest.approx(1, abs=0.01)
        return y == 0

    first = dropped(SEED)
    assert (first == dropped(SEED, data=1)).all()
    others = [dropped(SEED + step) for step in ([0, 1], [1, 0], [0, 1 << 40], [1 << 32, 0])]
    for other in (*others, np.roll(first, 1), np.roll(first, 1, axis=0)):
        assert (first & other).mean() == pytest.approx(0.25**2, abs=0.005)


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("stored", [False, True])
def test_a_whole_layer_is_the_same_in_either_form_with_shapes_unknown_to_the_graph(stride, stored):
    moments = Moments(noise(34, seed=1), tf.exp(noise(34, seed=2))) if stored else None

    def layer(x, residual, taps, weights, gamma):
        mask, filters = tf.sequence_mask([9, 4], tf.shape(residual)[1]), [Filter(taps, stride), Filter(weights)]
        return normalize(x, mask, gamma, 2 * gamma, moments, residual, Activation(3.0, 0.2, SEED), filters)[0]

    def step(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = layer(*inputs)
        return y, *tape.gradient(y, inputs, tf.sin(y))

    inputs = noise(2, 25, 6), noise(2, -(-25 // stride), 34), noise(5, 6), noise(1, 6, 34), noise(34)
    specs = [
        tf.TensorSpec([None, None, 6]),
        tf.TensorSpec([None, None, 34]),
        *map(tf.TensorSpec.from_tensor, inputs[2:]),
    ]
    tuned = tf.function(step, specs, autograph=False)(*inputs)
    with native.plain_ops():
        plain = tf.function(step, specs, autograph=False)(*inputs)
    for one, other in zip(tuned, plain, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)


@pytest.mark.parametrize("cpu", [{"MULTIPLIES_BFLOAT16": False}, {"HAS_AMX": True}], ids=["no bfloat16", "AMX"])
def test_bfloat16_on_other_processors(cpu):
    mask, ones = tf.sequence_mask([11, 7], 11), tf.ones(8)

    def definition(x, wide, pointwise):
        x = tf.einsum("btki,kio->bto", windows(x, 1, 3, 1), wide) @ pointwise[0]
        return defined_norm(mask, None, None, x, 1.0, 1.0)

    with mock.patch.multiple(simd, **cpu):
        assert_matches(
            lambda x, *kernels: normalize(x, mask, ones, ones, filters=[Filter(each) for each in kernels])[0],
            definition,
            *(noise(*shape, dtype=tf.bfloat16) for shape in [(2, 11, 4), (3, 4, 6), (1, 6, 8)]),
        )


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)], ids=["no clips", "no frames"])
def test_an_empty_batch_gives_an_empty_result_and_zero_gradients(shape):
    def layer(x, taps, wide, pointwise):
        filters = [Filter(taps), Filter(wide), Filter(pointwise)]
        return normalize(x, tf.ones(shape, tf.bool), tf.ones(2), tf.ones(2), filters=filters)[0]

    y, _, *gradients = with_gradients(layer, noise(*shape, 4), noise(3, 4), noise(3, 4, 6), noise(1, 6, 2))
    assert y.shape == (*shape, 2)
    assert not any(map(np.any, gradients))


@pytest.mark.parametrize(("size", "stride", "dilation"), [(4, 1, 1), (3, 2, 2)])
def test_a_filter_that_no_kernel_is_written_for_is_refused(size, stride, dilation):
    with pytest.raises(ValueError, match="odd length"):
        Filter(noise(size, 4), stride, dilation)


def test_on_a_gpu_the_gradient_keeps_only_the_input_and_the_result_in_their_own_type():
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    with tf.Graph().as_default() as graph, mock.patch.object(tf.config, "list_logical_devices", lambda kind: [gpu]):
        x, ones = tf.raw_ops.Placeholder(dtype=tf.float16, shape=[2, 9, 8]), tf.ones(8)
        y, _ = normalize(x, tf.ones([2, 9], tf.bool), ones, ones, None, -x, Activation(20.0, 0.1, tf.constant([1, 2])))
        forward = set(graph.get_operations())
        [dx] = tf.gradients(y, x, tf.random.normal(y.shape, dtype=y.dtype))
    needed = tf.compat.v1.graph_util.extract_sub_graph(graph.as_graph_def(), [dx.op.name]).node
    backward = {graph.get_operation_by_name(node.name) for node in needed} - forward
    kept = {each.ref() for op in backward for each in op.inputs if each.op in forward}
    assert [each.deref().dtype for each in kept if each.deref().shape == x.shape] == [tf.float16] * 2


def block(x, taps, weights, gamma):
    mask = tf.ones(tf.shape(x)[:2], tf.bool)
    return normalize(
        x, mask, gamma, gamma, None, x, Activation(20.0, 0.1, SEED), [Filter(taps, 1, 2), Filter(weights)]
    )[0]


def test_results_do_not_depend_on_threads_or_on_other_replicas():
    inputs = noise(5, 700, 100), noise(13, 100), noise(1, 100, 100), noise(100)
    with mock.patch.object(native, "threads", lambda: 1):
        alone = with_gradients(block, *inputs)
    with (
        ThreadPoolExecutor(3) as replicas,
        ThreadPoolExecutor(4) as pool,
        mock.patch.multiple(native, threads=lambda: 4, _pool=lambda: pool),
    ):
        for results in replicas.map(lambda _: with_gradients(block, *inputs), range(3)):
            assert all(map(np.array_equal, results, alone))
