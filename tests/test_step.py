"""The network and the training step."""

import numpy as np
import pytest

from deepspeech_tf.alphabet import ENGLISH
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.models.build import build_model, named_weights
from deepspeech_tf.pipeline import Batch
from deepspeech_tf.training.step import TrainStep


def make_step(frozen=(), **options):
    config = Config.of(**{"n_hidden": 12, "dropout_rate": 0, **options})
    strategy = tf.distribute.OneDeviceStrategy("/CPU:0")
    with strategy.scope():
        model = build_model(ModelSpec(config.model, config.features, ENGLISH), dropout=config.dropout)
    return TrainStep(model, strategy, config.training, frozen)


def make_batch(lengths, frames=None, seed=0):
    """What lies past a clip's length is noise, not zeros."""
    random = np.random.default_rng(seed)
    labels = np.tile(np.int32([0, 3, 3, 0]), (len(lengths), 1))
    features = random.normal(size=(len(lengths), frames or max(lengths), 26)).astype(np.float32)
    return Batch(features, np.int32(lengths), labels, np.int32([4, 2, 3][: len(lengths)]))


def snapshot(step):
    return {name: value.numpy() for name, value in {**named_weights(step.model), **step.optimizer.state}.items()}


@pytest.mark.filterwarnings("error::UserWarning")
def test_step_traced_for_a_gpu_holds_cudnn_and_no_loop(monkeypatch):
    on_cpu = make_step().operation_types()
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: [gpu])
    on_gpu = make_step().operation_types()
    loops = {"While", "StatelessWhile"}
    assert {"CudnnRNNV3", "CudnnRNNBackpropV3", "CTCLossV2"} <= on_gpu
    assert not on_gpu & loops
    assert "CudnnRNNV3" not in on_cpu


@pytest.mark.parametrize("layer_norm", [False, True])
def test_padding_changes_no_loss_and_no_gradient(layer_norm):
    step, batch = make_step(layer_norm=layer_norm), make_batch([20, 11], frames=25)
    gradients = tf.function(lambda batch: step.gradients(batch, tf.constant(0, tf.int64)), reduce_retracing=True)
    losses, together = gradients(batch)
    alone = [
        gradients(Batch(batch.features[i : i + 1, :length], *(part[i : i + 1] for part in batch[1:])))
        for i, length in enumerate(batch.lengths)
    ]
    np.testing.assert_allclose(losses, [each[0][0] for each in alone], rtol=1e-5)
    for total, first, second in zip(together, alone[0][1], alone[1][1], strict=True):
        np.testing.assert_allclose(total, first + second, atol=1e-3, rtol=1e-3)


def test_step_is_traced_once_and_learns():
    step = make_step()
    losses = [step(make_batch([10 + i, 12][: 1 + i % 2]), i, 0.01 + i / 1e4).losses[0] for i in range(20)]
    assert step.function.experimental_get_tracing_count() == 1
    assert losses[-1] < losses[0] / 2


def test_dropout_depends_on_the_step_and_nothing_else():
    step, batch = make_step(dropout_rate=0.3), make_batch([12])
    first, again, next_step = (float(step.losses(batch, tf.constant(n, tf.int64))[0]) for n in (5, 5, 6))
    assert first == again != next_step


@pytest.mark.parametrize("limit", [0, 0.5])
def test_update_is_deepspeechs_adam_on_the_clipped_mean_gradient(limit):
    step, batch = make_step(gradient_clip_norm=limit, epsilon=1e-3), make_batch([12, 10])
    weight = step.optimizer.weights["layer_6/bias"]
    expected, m, v = weight.numpy(), 0, 0
    for t in (1, 2):
        mean = [gradient.numpy() / 2 for gradient in step.gradients(batch, tf.constant(0, tf.int64))[1]]
        g = mean[-1] * (limit / np.sqrt(sum((each**2).sum() for each in mean)) if limit else 1)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        expected = expected - 0.01 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-3)
        step(batch, 0, 0.01)
    np.testing.assert_allclose(weight, expected, rtol=1e-3)


def test_nonfinite_gradient_changes_neither_weights_nor_optimiser():
    step, batch = make_step(), make_batch([12, 10])
    assert step(batch, 0, 0.01).applied
    before = snapshot(step)
    batch.features[1, 3, 0] = np.inf
    assert not step(batch, 1, 0.01).applied
    assert all(np.array_equal(value, before[name]) for name, value in snapshot(step).items())


def test_clip_with_infinite_loss_is_left_out_of_the_update():
    both, one, batch = make_step(), make_step(), make_batch([12, 4])
    batch.label_lengths[1] = 4  # its doubled label needs a fifth frame
    result = both(batch, 0, 0.01)
    one(Batch(*(part[:1] for part in batch)), 0, 0.01)
    assert (bool(result.applied), np.isfinite(result.losses).tolist()) == (True, [True, False])
    for name, value in snapshot(both).items():
        if name.endswith("/m"):
            np.testing.assert_allclose(value, snapshot(one)[name], atol=1e-5)


def test_frozen_layers_get_no_backward_pass():
    frozen = ("layer_1", "layer_2", "layer_3", "lstm")
    step = make_step(frozen)
    before = snapshot(step)
    step(make_batch([12]), 0, 0.01)
    changed = {name.split("/")[0] for name, value in snapshot(step).items() if not np.array_equal(value, before[name])}
    assert changed == {"layer_5", "layer_6"}
    assert "SigmoidGrad" in make_step().operation_types() - step.operation_types()
