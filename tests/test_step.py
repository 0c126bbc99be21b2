"""The training step."""

import numpy as np
import pytest

from deepspeech_tf.backend import tf
from deepspeech_tf.models.build import training_pass
from deepspeech_tf.ops import native
from deepspeech_tf.training.step import ReplicaBatch
from steps import QUARTZNET, changed, make_batch, make_step, micro_batches, rows, snapshot


def test_step_is_traced_once_and_learns():
    step = make_step()
    losses = [
        step(micro_batches(make_batch([10 + i, 12][: 1 + i % 2])), i, 0.01 + i / 1e4).losses[0] for i in range(20)
    ]
    assert [graph.experimental_get_tracing_count() for graph in (step.gradient_graph, step.update_graph)] == [1, 1]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("network", [{}, QUARTZNET])
def test_dropout_depends_on_the_step_and_nothing_else(network):
    step, batch = make_step(dropout_rate=0.3, **network), make_batch([12])
    first, again, next_step = (float(step(micro_batches(batch), n, 0.01, dry_run=True).losses[0]) for n in (5, 5, 6))
    assert first == again != next_step


@pytest.mark.parametrize("options", [{"optimizer": "muon", **QUARTZNET}, {"optimizer": "novograd"}])
def test_neither_a_dry_run_nor_a_nonfinite_gradient_changes_anything(options):
    step, batch = make_step(**options), make_batch([12, 10])
    before = snapshot(step)
    assert step(micro_batches(batch), 0, 0.01).applied
    assert changed(step, before) == before.keys()
    before = snapshot(step)
    assert not step(micro_batches(batch), 1, 0.01, dry_run=True).applied
    batch.features[1, 3, 0] = np.inf
    assert not step(micro_batches(batch), 1, 0.01).applied
    assert not changed(step, before)


def assert_same_moments(one, other):
    for name, value in snapshot(one).items():
        if name.endswith("/m"):
            np.testing.assert_allclose(value, snapshot(other)[name], atol=1e-5)


def test_clip_with_infinite_loss_is_left_out_of_the_update():
    both, one, batch = make_step(), make_step(), make_batch([12, 4])
    batch.label_lengths[1] = 4  # its doubled label needs a fifth frame
    result = both(micro_batches(batch), 0, 0.01)
    one(micro_batches(rows(batch, 0, 1)), 0, 0.01)
    assert (bool(result.applied), np.isfinite(result.losses).tolist()) == (True, [True, False])
    assert_same_moments(both, one)


def test_accumulation_gives_the_clipped_update_of_one_large_batch_and_ignores_fillers():
    whole, summed = make_step(gradient_clip_norm=0.5), make_step(gradient_clip_norm=0.5)
    batch = make_batch([12, 10, 9])
    parts = [*micro_batches(rows(batch, 0, 2), rows(batch, 2, 3)), [ReplicaBatch(rows(batch, 0, 1), is_real=False)]]
    for number in range(2):  # the second update must not hold any of the first
        expected, found = whole(micro_batches(batch), number, 0.001).losses, summed(parts, number, 0.001).losses
    np.testing.assert_allclose(found[:3], expected, rtol=1e-4)
    assert_same_moments(whole, summed)


def test_running_averages_move_once_in_each_update():
    once, twice, batch = make_step(**QUARTZNET), make_step(**QUARTZNET), make_batch([12, 10])
    new_values = training_pass(once.network, batch.features, batch.lengths, tf.zeros(2, tf.int64))[2]
    mean, variance = (new_values[f"prologue/moving_{name}"] for name in ("mean", "variance"))
    once(micro_batches(batch), 0, 0.01)
    twice(micro_batches(batch, batch), 0, 0.01)
    for step in (once, twice):
        np.testing.assert_allclose(snapshot(step)["prologue/moving_mean"], mean, atol=1e-6)
        np.testing.assert_allclose(snapshot(step)["prologue/moving_variance"], variance, rtol=1e-5)


def test_frozen_layers_get_no_backward_pass():
    step = make_step(("layer_1", "layer_2", "layer_3", "lstm"))
    before = snapshot(step)
    with native.plain_ops():
        step(micro_batches(make_batch([12])), 0, 0.01)
        assert "SigmoidGrad" in make_step().operation_types() - step.operation_types()
    assert {name.split("/")[0] for name in changed(step, before)} == {"layer_5", "layer_6"}
