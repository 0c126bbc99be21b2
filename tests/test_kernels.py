"""The recurrent layers, the CTC loss and dropout: each of their kernels against Keras's or TensorFlow's own."""

import contextlib
import functools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.ops import native
from deepspeech_tf.ops.cpu import recurrent as recurrent_cpu
from deepspeech_tf.ops.cpu import simd
from deepspeech_tf.ops.ctc import ctc_loss
from deepspeech_tf.ops.dropout import clipped_relu_with_dropout, dropout_factors
from deepspeech_tf.ops.recurrent import FastGRU, FastLSTM
from kernel_choices import KERNELS, LOOPS, PYTHON, reported_gpu, using

STOCK = {FastLSTM: keras.layers.LSTM, FastGRU: keras.layers.GRU}


@pytest.fixture(params=KERNELS)
def kernel(request):
    with using(request.param):
        yield request.param


def noise(*shape, scale=1.0):
    return tf.constant(np.random.default_rng(shape).normal(0, scale, shape), tf.float32)


def operations(function, *specs):
    graph = tf.function(function, autograph=False).get_concrete_function(*specs).graph.as_graph_def()
    return {node.op for node in (*graph.node, *(node for each in graph.library.function for node in each.node_def))}


def built(kind, units, size=5, **options):
    layer = kind(units, **options)
    layer.build((None, None, size))
    layer.set_weights([noise(*weight.shape, scale=units**-0.5) for weight in layer.weights])
    return layer


def results_and_gradients(run, layer, x, state):
    @tf.function(autograph=False, input_signature=[tf.TensorSpec([None, None, x.shape[2]])])
    def traced(x):
        with tf.GradientTape() as tape:
            tape.watch([x, *state])
            results = [tf.cast(result, tf.float32) for result in run(x)]
            loss = sum(tf.reduce_sum(tf.sin(result + index)) for index, result in enumerate(results))
        return *results, *tape.gradient(loss, [x, *state, *layer.weights])

    return [result.numpy() for result in traced(x)]


@functools.cache
def stock_case(kind, shape, units):
    x, state = noise(*shape), [noise(shape[1], units), -noise(shape[1], units) / 2][: kind.STATES]
    stock = built(STOCK[kind], units, return_sequences=True, return_state=True, use_cudnn=False, unroll=True)

    def run(x):
        outputs, *last = stock(tf.transpose(tf.ensure_shape(x, shape), [1, 0, 2]), initial_state=state)
        return tf.transpose(outputs, [1, 0, 2]), *last

    return x, state, results_and_gradients(run, stock, x, state)


def assert_equals_keras(kind, shape=(3, 2, 5), units=6, tolerance=2e-5, dtype="float32"):
    x, state, stock_results = stock_case(kind, shape, units)
    ours = built(kind, units, dtype=dtype)

    def run(x):
        results = ours(x, state=state)
        assert {result.dtype.name for result in results} == {ours.compute_dtype}
        return results

    for found, expected in zip(results_and_gradients(run, ours, x, state), stock_results, strict=True):
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("kind", STOCK)
def test_recurrent_layer_equals_keras_in_outputs_and_gradients(kind, kernel):
    assert_equals_keras(kind)


@pytest.mark.parametrize(("kind", "dtype"), [(FastLSTM, "float32"), (FastGRU, "float32"), (FastGRU, "mixed_bfloat16")])
@pytest.mark.slow
def test_tuned_kernel_equals_keras_over_several_tiles_blocks_and_chunks(kind, dtype):
    assert_equals_keras(kind, (4, 19, 5), 150, 2e-5 if dtype == "float32" else 0.03, dtype)


def test_threads_and_other_callers_change_no_bit(monkeypatch):
    layer, x, texts = built(FastLSTM, 200), noise(40, 12, 5), np.tile(np.int32(range(18)), (12, 20))

    @tf.function(autograph=False)
    def gradients(_):
        with tf.GradientTape() as tape:
            losses = ctc_loss(layer(x)[0], np.full(12, 40, np.int32), texts, np.int32(range(12)))
        return tape.gradient(losses, layer.weights)

    monkeypatch.setattr(native, "threads", lambda: 1)
    alone = gradients(0)
    with ThreadPoolExecutor(2) as pool, ThreadPoolExecutor(2) as callers:
        monkeypatch.setattr(native, "threads", lambda: 3)
        monkeypatch.setattr(native, "_pool", lambda: pool)
        assert recurrent_cpu._threads(12, layer.get_weights()[1]) == 3
        for shared in callers.map(gradients, [0] * 4):
            assert all(map(np.array_equal, shared, alone))


@pytest.mark.slow
@pytest.mark.skipif(simd.LANES == 8, reason="the other tests already run on narrow vectors")
def test_kernels_for_a_processor_without_avx512(tmp_path):
    program = """
import numpy as np
from deepspeech_tf.ops.cpu import ctc as ctc_cpu
from deepspeech_tf.ops.cpu import recurrent as recurrent_cpu
from deepspeech_tf.ops.cpu import simd
given = np.load("given.npz")
outputs, cells, kept = recurrent_cpu.forward(*(given[f"arr_{n}"] for n in range(5)))
gradients = recurrent_cpu.backward(given["arr_1"], cells, kept, outputs[1:], cells[:2])
loss = ctc_cpu.losses_and_occupancies(*(given[f"arr_{n}"] for n in range(5, 9)))
np.savez(f"{simd.LANES}.npz", outputs, *gradients, *loss)
"""
    lstm = noise(3, 13, 84), noise(21, 84), noise(84), noise(13, 21), noise(13, 21)
    loss = tf.nn.log_softmax(noise(30, 1, 4)), np.int32([30]), np.int32([[0, 1, 1, 2] * 3]), np.int32([12])
    np.savez(tmp_path / "given.npz", *lstm, *loss)
    older = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx2,+fma",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    subprocess.run([sys.executable, "-c", program], env=os.environ | older, cwd=tmp_path, check=True)
    with contextlib.chdir(tmp_path):
        exec(program, {})
    for narrow, wide in zip(*(np.load(tmp_path / f"{lanes}.npz").values() for lanes in (8, 16)), strict=True):
        np.testing.assert_allclose(narrow, wide, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "policy", "kernel"),
    [
        (FastLSTM, "mixed_bfloat16", "tuned"),
        (FastGRU, "mixed_float16", "tuned"),
        (FastGRU, "mixed_bfloat16", "plain"),
        (FastGRU, "mixed_float16", "cudnn"),
    ],
    indirect=["kernel"],
)
def test_mixed_precision_is_near_float32(kind, policy, kernel):
    assert_equals_keras(kind, tolerance=0.03, dtype=policy)


@pytest.mark.parametrize("kernel", ["tuned", "cudnn"], indirect=True)
def test_empty_batches_and_clips_give_no_gradient(kernel):
    layer = built(FastGRU, 4)

    @tf.function(autograph=False, input_signature=[tf.TensorSpec([None, None, 5]), tf.TensorSpec([None], tf.int32)])
    def run(x, lengths):
        with tf.GradientTape() as tape:
            outputs = layer(x, lengths=lengths)[0]
            real = outputs * tf.transpose(tf.sequence_mask(lengths, tf.shape(x)[0], tf.float32))[:, :, None]
        return outputs, tape.gradient(real, layer.weights)

    for frames, lengths in ((3, []), (0, []), (0, [0]), (3, [0, 0])):
        outputs, gradients = run(tf.ones([frames, len(lengths), 5]), np.int32(lengths))
        assert outputs.shape == (frames, len(lengths), 4)
        assert not any(np.any(gradient) for gradient in gradients)


@pytest.mark.parametrize(("kind", "policy"), [(FastLSTM, "mixed_bfloat16"), (FastGRU, "mixed_float16")])
def test_layer_traced_for_a_gpu_holds_cudnn_and_no_loop(kind, policy):
    layer = built(kind, 8, dtype=policy)

    def gradients(x, lengths):
        with tf.GradientTape() as tape:
            outputs = layer(x, lengths=lengths)[0]
        return tape.gradient(outputs, layer.weights)

    with reported_gpu():
        found = operations(gradients, tf.TensorSpec([None, None, 5]), tf.TensorSpec([None], tf.int32))
    assert {"CudnnRNNV3", "CudnnRNNBackpropV3"} <= found
    assert not found & (LOOPS | PYTHON | {"Assert"})


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # TensorFlow's own, for eager bfloat16
@pytest.mark.parametrize(("rate", "dtype"), [(0.05, tf.float32), (0.3, tf.float32), (0.3, tf.bfloat16)])
@pytest.mark.parametrize("context", [contextlib.nullcontext, native.plain_ops])
def test_fused_dropout_equals_autodiff_and_drops_its_share(rate, dtype, context):
    # Halves, which bfloat16 holds exactly and which never meet a corner of the ReLU.
    x, seed = tf.round(noise(301, 111, scale=15)) + 0.5, tf.constant([3, 2**40], tf.int64)
    with native.plain_ops():
        factors = dropout_factors(x, rate, seed)
    with context(), tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        assert np.array_equal(dropout_factors(x, rate, seed), factors)
        fused = tf.cast(clipped_relu_with_dropout(tf.cast(x, dtype), 20.0, rate, seed), tf.float32)
        plain = tf.minimum(tf.nn.relu(x), 20.0) * factors
    tolerance = 1e-5 if dtype == tf.float32 else 0.04
    for found, expected in zip(*([y, tape.gradient(y, x, x)] for y in (fused, plain)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=tolerance)
    assert (np.mean(factors == 0), np.mean(factors)) == pytest.approx((rate, 1), abs=0.01)


def test_kernels_never_run_on_the_main_thread_where_an_interrupt_would_become_an_op_error():
    def is_main(_):
        return [np.array([threading.current_thread() is threading.main_thread()])]

    assert not tf.function(lambda x: native.call(is_main, [x], [tf.TensorSpec([1], tf.bool)]))(noise(1))[0]


def test_plain_ops_leaves_no_call_to_python():
    layer = built(FastGRU, 5)

    def step():
        with tf.GradientTape() as tape:
            x = clipped_relu_with_dropout(noise(6, 5), 20.0, 0.1, [1, 2])
            losses = ctc_loss(layer(tf.reshape(x, [6, 1, 5]))[0], [6], [[1]], [1])
        return tape.gradient(losses, layer.weights)

    with native.plain_ops():
        assert not operations(step) & PYTHON
    assert operations(step) & PYTHON
