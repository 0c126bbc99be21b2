"""Several devices in one process, on logical CPUs."""

import json

import numpy as np
import pytest

from corpora import TINY, events, make_csv, stored
from deepspeech_tf.backend import tf
from deepspeech_tf.devices.runtime import choose_gpus
from deepspeech_tf.errors import UserError
from deepspeech_tf.training.metrics import GpuTimer
from helpers import run_script

pytestmark = pytest.mark.slow


def test_two_replicas_equal_one_device_with_the_combined_batch(cli, tmp_path):
    """Nine clips leave one replica idle in the last update, and five leave one idle in the last dev batch."""
    train, dev = make_csv(tmp_path / "train.csv", 9), make_csv(tmp_path / "dev.csv", 5, start=9)

    def flags(name, size):
        return (
            *("train", *TINY, "--train_files", train, "--dev_files", dev, "--test_files", dev, "--epochs", 2),
            *("--dropout_rate", 0, "--gradient_clip_norm", 5, "--dev_batch_size", 2, "--test_batch_size", 2),
            *("--device", "cpu", "--train_batch_size", size, "--checkpoint_dir", tmp_path / name),
            *("--test_output_file", tmp_path / f"{name}.json"),
        )

    assert cli(*flags("one", 4)).code == 0
    result = run_script(*flags("two", 2), "--cpu_replicas", 2)
    assert (result.code, "2 clips x 2 replicas" in result.err) == (0, True), result.err
    one, two = (stored(tmp_path / name).model.weights for name in ("one", "two"))
    for name in one:
        np.testing.assert_allclose(two[name], one[name], atol=2e-5)
    for alone, shared in zip(events(tmp_path / "one"), events(tmp_path / "two"), strict=True):
        assert (shared["replicas"], shared["clips"], shared["step"]) == (2, 9, alone["step"])
        for key in ("train_loss", "dev_loss", "audio_seconds"):
            assert shared[key] == pytest.approx(alone[key], rel=1e-4)
    tested = [clip["wav_filename"] for clip in json.loads((tmp_path / "two.json").read_text())]
    assert len(tested) == len(set(tested)) == 5


def test_replicas_with_batch_norm_accumulation_and_loss_scaling_hand_on_to_one_device(cli, tmp_path):
    flags = (
        *("train", "--train_files", make_csv(tmp_path / "train.csv", 9), "--checkpoint_dir", tmp_path / "run"),
        *("--model", "quartznet", "--blocks", 1, "--sub_blocks", 1, "--channels", 8, "--kernel_size", 3),
        *("--optimizer", "novograd", "--train_batch_size", 2, "--epochs", 1, "--device", "cpu"),
    )
    result = run_script(*flags, "--cpu_replicas", 2, "--gradient_accumulation", 2, "--precision", "float16")
    assert result.code == 0, result.err
    assert stored(tmp_path / "run").model.weights["prologue/moving_mean"].any()
    assert cli(*flags).code == 0
    seen = [
        (epoch["replicas"], epoch["precision"], epoch["step"], epoch["clips"]) for epoch in events(tmp_path / "run")
    ]
    assert seen == [(2, "float16", 2, 9), (1, "float32", 7, 9)]


@pytest.mark.parametrize(("typed", "chosen"), [("", [0, 1, 2]), ("all", [0, 1, 2]), ("0,2", [0, 2]), ("2, 1", [1, 2])])
def test_gpus_are_all_or_those_named(typed, chosen):
    assert choose_gpus(typed, 3) == chosen


@pytest.mark.parametrize("typed", ["3", "0,0", "-1", "a", ","])
def test_gpus_that_are_not_there_are_an_error(typed):
    with pytest.raises(UserError, match="--gpus"):
        choose_gpus(typed, 3)


def test_on_gpus_the_first_steps_of_a_resumed_run_are_timed_and_then_every_twentieth():
    timer, strategy, one = GpuTimer(1), tf.distribute.OneDeviceStrategy("/CPU:0"), tf.ones([1])
    run, timed = tf.function(lambda: strategy.run(timer.stop_after, (one, one)), autograph=False), []
    for step in (0, 0, *range(101, 125)):  # after two dry runs
        before = timer.busy_seconds[0]
        timer.start(step, 0)
        run()
        if timer.busy_seconds[0] != before:
            timed.append(step)
    assert timed == [0, 0, 101, 102, 119]
