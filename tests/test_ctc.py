"""The CTC loss: each of its kernels against TensorFlow's own in float64."""

from unittest import mock

import numpy as np
import pytest

import cudnn_stand_ins
from deepspeech_tf.backend import tf
from deepspeech_tf.ops import ctc
from deepspeech_tf.ops.ctc import ctc_loss
from deepspeech_tf.tools.doctor.workloads import confident_batch, losses_and_gradient
from kernel_choices import KERNELS, LOOPS, PYTHON, reported_gpu, using


@pytest.fixture(params=KERNELS)
def kernel(request):
    with using(request.param):
        yield request.param


@pytest.fixture
def warnings(monkeypatch):
    """What the loss warns of beside a pretended GPU."""
    said = []
    ctc._warn_of_host.cache_clear()
    monkeypatch.setattr(ctc.log, "warning", lambda text, *values: said.append(text % values))
    with reported_gpu(), cudnn_stand_ins.standing_in():
        yield said


def noise(*shape, scale=1.0):
    return tf.constant(np.random.default_rng(shape).normal(0, scale, shape), tf.float32)


def loss_and_gradient(logits, lengths, texts, loss=ctc_loss):
    labels = np.zeros((len(texts), max(map(len, texts), default=0)), np.int32)
    for row, text in zip(labels, texts, strict=True):
        row[: len(text)] = text

    @tf.function(autograph=False)
    def run(logits, *targets):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            losses = loss(logits, *targets)
        return losses, tape.gradient(losses, logits, tf.range(1, len(texts) + 1, dtype=losses.dtype))

    return [each.numpy() for each in run(logits, np.int32(lengths), labels, np.int32([len(text) for text in texts]))]


def tensorflows_loss(logits, lengths, labels, label_lengths):
    indices = tf.where(tf.sequence_mask(label_lengths))
    sparse = tf.SparseTensor(indices, tf.gather_nd(labels, indices), tf.shape(labels, tf.int64))
    return tf.compat.v1.nn.ctc_loss(sparse, tf.cast(logits, tf.float64), lengths)


@pytest.mark.parametrize(
    ("lengths", "texts"),
    [([12, 9, 5, 1], [[0, 3, 3, 0], [0, 3], [2, 2, 2], [1]]), ([700, 40], [[0, 1, 1] * 100, [2]])],
    ids=["usual", "long text"],
)
def test_loss_and_gradient_equal_tensorflows(lengths, texts, kernel):
    logits = noise(max(lengths), len(lengths), 6, scale=3) + np.float32([0, 0, 0, 0, 0, 9])
    losses, gradient = loss_and_gradient(logits, lengths, texts)
    expected_losses, expected_gradient = loss_and_gradient(logits, lengths, texts, tensorflows_loss)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5, atol=1e-5)
    # cuDNN sums logarithms in float32, and the long text's reach thousands.
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-3 if kernel == "cudnn" else 1e-4)


def test_loss_of_no_text_is_that_of_all_blanks(kernel):
    logits = noise(7, 2, 4)
    losses, gradient = loss_and_gradient(logits, [5, 7], [[], [1]])
    assert losses[0] == pytest.approx(-np.sum(tf.nn.log_softmax(logits)[:5, 0, -1]), rel=1e-5)
    np.testing.assert_allclose(gradient[:5, 0], tf.nn.softmax(logits)[:5, 0] - [0, 0, 0, 1], atol=1e-5)


def test_loss_stays_right_when_logits_are_far_apart(kernel):
    logits = tf.zeros([12, 1, 29]) + 200 * tf.one_hot(28, 29)
    losses, gradient = loss_and_gradient(logits, [12], [[0, 3, 3, 0]])
    expected_losses, expected_gradient = loss_and_gradient(logits, [12], [[0, 3, 3, 0]], tensorflows_loss)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-3)


def test_only_clips_with_a_finite_loss_pass_a_gradient(kernel):
    logits = noise(6, 7, 5).numpy()
    logits[4:, 0] = logits[2, 1, 0] = np.nan  # in the first clip's padding, and inside the second
    losses, gradient = loss_and_gradient(logits, [4, 6, 2, 2, 0, 0, 3], [[1], [1], [1, 1], [1, 2, 3], [1], [], [2]])
    assert np.isfinite(losses).tolist() == [True, False, False, False, False, True, True]
    assert losses[2:6].tolist() == [np.inf, np.inf, np.inf, 0]
    assert np.isfinite(gradient).all()
    assert gradient.any(axis=(0, 2)).tolist() == [True, False, False, False, False, False, True]


def test_loss_of_an_empty_batch(kernel):
    losses, gradient = loss_and_gradient(tf.zeros([3, 0, 5], tf.bfloat16), [], [])
    assert (losses.shape, losses.dtype, gradient.shape) == ((0,), np.float32, (3, 0, 5))


@pytest.mark.parametrize(("length", "label"), [(4, 1), (-1, 1), (3, 4), (3, -1)])
def test_tuned_loss_refuses_what_would_be_read_out_of_bounds(length, label):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"A (length|label)"):
        loss_and_gradient(noise(3, 1, 5), [length], [[label]])


def test_a_transcript_of_over_255_labels_stays_on_cudnn(warnings):
    loss_and_gradient(noise(310, 1, 3), [310], [[0, 1] * 150])
    assert not warnings


@pytest.mark.parametrize(
    ("variable", "limit"), [pytest.param("", 2047, marks=pytest.mark.slow), ("TF_CUDNN_DETERMINISTIC", 255)]
)
def test_gpu_leaves_cudnn_only_for_a_transcript_that_is_too_long_and_says_so(warnings, monkeypatch, variable, limit):
    if variable:
        monkeypatch.setenv(variable, "1")
    logits, text = noise(limit + 9, 1, 3), [0, 1] * limit
    loss_and_gradient(logits, [limit + 9], [text[:limit]])
    assert not warnings
    for _ in range(2):
        loss_and_gradient(logits, [limit + 9], [text[: limit + 1]])
    [message] = warnings
    assert f"1 to {limit:,} labels" in message


@pytest.mark.parametrize(("labels", "on_host"), [(11774, False), (11775, True)])
def test_gpu_leaves_cudnn_for_an_alphabet_that_is_too_large(warnings, labels, on_host):
    logits = noise(4, 1, labels + 1)
    losses, _ = loss_and_gradient(logits, [4], [[labels - 1, 7]])
    assert losses == pytest.approx(loss_and_gradient(logits, [4], [[labels - 1, 7]], tensorflows_loss)[0], rel=1e-5)
    assert bool(warnings) == on_host


def cudnn_called_directly(logits, lengths, labels, label_lengths):
    indices = tf.where(tf.sequence_mask(label_lengths))
    losses, gradient = tf.raw_ops.CTCLossV2(
        inputs=tf.roll(logits, 1, axis=2),
        labels_indices=indices,
        labels_values=tf.gather_nd(labels, indices) + 1,
        sequence_length=lengths,
    )
    return losses, tf.roll(gradient, -1, axis=2)


@pytest.mark.parametrize("confidence", [14, 20, 40])
def test_cudnn_is_wrong_on_confident_frames_and_our_use_of_it_is_not(confidence):
    batch = confident_batch(confidence, frames=300)
    expected_losses, expected_gradient = losses_and_gradient(*batch, use_cudnn=False)
    with cudnn_stand_ins.standing_in():
        direct_losses, direct_gradient = cudnn_called_directly(*batch)
        losses, gradient = losses_and_gradient(*batch, use_cudnn=True)
    np.testing.assert_allclose(direct_losses, expected_losses, rtol=1e-5, atol=1e-3)
    assert np.nanmax(np.abs(direct_gradient - expected_gradient)) > 0.99
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5, atol=1e-3)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-4)


def test_cudnn_is_never_handed_a_probability_near_one(monkeypatch):
    spy = mock.Mock(wraps=cudnn_stand_ins.ctc)
    monkeypatch.setattr(tf.raw_ops, "CTCLossV2", spy)
    certain = 1e4 * tf.one_hot([[0], [2], [1]], 3)
    losses = ctc_loss(certain, [3], [[0, 1]], [2], use_cudnn=True)
    assert np.max(tf.nn.softmax(spy.call_args.kwargs["inputs"])) < 0.95
    assert 0 <= losses[0] < 1e-6


def test_loss_traced_for_a_gpu_keeps_the_logits_there():
    specs = [tf.TensorSpec([None, None, 5]), *(tf.TensorSpec([None] * rank, tf.int32) for rank in (1, 2, 1))]
    with reported_gpu():
        graph = tf.function(ctc_loss, autograph=False).get_concrete_function(*specs).graph
    [choice] = [op for op in graph.get_operations() if op.type in {"If", "StatelessIf"}]
    usual = [*graph.get_operations(), *choice._true_graph.get_operations()]
    assert "CTCLossV2" in {op.type for op in usual}
    assert not {op.type for op in usual} & (LOOPS | PYTHON | {"CTCLoss"})
    assert not [op for op in usual if "CPU" in op.device and any(each.dtype.is_floating for each in op.inputs)]
