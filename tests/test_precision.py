"""Mixed precision: the choice, the arithmetic and the loss scale."""

import numpy as np
import pytest

from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.devices.precision import Hardware, choose_precision
from deepspeech_tf.training import optimizers
from steps import QUARTZNET, changed, make_batch, make_step, micro_batches, snapshot

MIXED = DeviceOptions(automatic_mixed_precision=True)


@pytest.mark.parametrize(
    ("hardware", "recurrent", "expected", "warning"),
    [
        (Hardware([], True), True, "bfloat16", ""),
        (Hardware([], False), True, "float32", "This CPU has no"),
        (Hardware([(6, 1)], True), False, "float32", "GTX 10"),
        (Hardware([(8, 6), (6, 1)], True), False, "float32", "6.1"),
        (Hardware([(7, 5)], True), False, "float16", ""),
        (Hardware([(8, 6)], False), False, "bfloat16", ""),
        (Hardware([(8, 6)], False), True, "float16", ""),
    ],
)
def test_precision_suits_the_device(hardware, recurrent, expected, warning):
    precision, said = choose_precision(MIXED, hardware, recurrent)
    assert (precision, warning in said, bool(said)) == (expected, True, bool(warning))
    assert choose_precision(DeviceOptions(), hardware, recurrent) == ("float32", "")


def test_a_typed_precision_is_obeyed_with_a_warning_if_it_is_slow():
    precision, warning = choose_precision(DeviceOptions(precision="float16"), Hardware([], True), True)
    assert (precision, "float32 would be faster" in warning) == ("float16", True)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("network", [{}, QUARTZNET])
def test_update_is_near_float32s_and_loss_and_weights_stay_float32(network, precision):
    full, mixed, batch = make_step(**network), make_step(precision=precision, **network), make_batch([30, 25, 28])
    expected, found = full(micro_batches(batch), 0, 0.01), mixed(micro_batches(batch), 0, 0.01)
    assert {value.dtype for value in (found.losses.numpy(), *snapshot(mixed).values())} == {np.dtype("float32")}
    assert not np.array_equal(found.losses, expected.losses)
    np.testing.assert_allclose(found.losses, expected.losses, rtol=0.02)
    one, other = (np.concatenate([np.ravel(v) for n, v in s.state.items() if n.endswith("/m")]) for s in (full, mixed))
    assert np.linalg.norm(one - other) < 0.2 * np.linalg.norm(one)


def test_overflow_skips_the_update_and_halves_the_scale_which_later_grows(monkeypatch):
    monkeypatch.setattr(optimizers, "_UPDATES_BEFORE_DOUBLING", 2)
    step, batch = make_step(precision="float16"), micro_batches(make_batch([30, 25]))
    factor = step.state["loss_scale/factor"]
    factor.assign(2.0**20)
    before, result = snapshot(step), step(batch, 0, 0.01)
    assert (bool(result.applied), bool(result.rescaled), float(factor)) == (False, True, 2.0**19)
    assert changed(step, before) == {"loss_scale/factor"}
    factor.assign(4.0)
    assert [bool(step(batch, number, 0.01).applied) for number in range(3)] == [True] * 3
    assert float(factor) == 8
