"""Fitting batches into memory."""

import numpy as np
import pytest

from corpora import TINY, events, make_csv, stored
from deepspeech_tf.backend import tf
from deepspeech_tf.config.option import AUTO
from deepspeech_tf.devices import machine
from deepspeech_tf.devices.memory import OutOfMemory, out_of_memory_explained
from deepspeech_tf.training.batch_size import HostMemoryGuard, search
from deepspeech_tf.training.batches import BatchConfig
from deepspeech_tf.training.step import TrainStep


def device_for(clips):
    def trial(size, micro_batches):
        if size > clips:
            raise OutOfMemory("Full.")

    return trial


@pytest.mark.parametrize("room", [1, 2, 7, 33, 100])
def test_search_finds_a_size_that_fits_and_is_not_wasteful(room):
    auto = search(BatchConfig(AUTO, 0, 1, 1), 512, device_for(room))
    assert 0.7 * room <= auto.batch_size <= room
    split = search(BatchConfig(128, 0, 1, 3), 128, device_for(room))
    assert (split.update_size, room / 2 <= np.ceil(128 / split.splits) <= room) == ("384", True)


@pytest.mark.skipif(machine.resident_bytes() is None, reason="needs Linux's memory figures")
def test_on_a_cpu_no_trial_takes_more_memory_than_allowed():
    clip_bytes, tried = 40 * 2**20, []

    def trial(size, micro_batches):
        tried.append(size)
        np.ones(size * clip_bytes, np.uint8)

    guard = HostMemoryGuard(trial, machine.resident_bytes() + 12 * clip_bytes)
    assert 8 <= search(BatchConfig(AUTO, 0, 1, 1), 512, guard).batch_size <= 12
    assert max(tried) <= 12


@pytest.fixture
def train(cli, tmp_path):
    csv = make_csv(tmp_path / "train.csv", 10)
    flags = ("--train_files", csv, *TINY, "--dropout_rate", 0, "--epochs", 2)
    return lambda name, *more: cli("train", "--checkpoint_dir", tmp_path / name, *flags, *more)


@pytest.fixture
def card(monkeypatch):
    """A device that holds so many clips, and fails as a GPU does."""
    room, call = {"clips": 99, "until_step": 99}, TrainStep.__call__

    def limited(step, micro_batches, number, *more, **named):
        if len(micro_batches[0][0].batch.lengths) > room["clips"] or number >= room["until_step"]:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")
        return call(step, micro_batches, number, *more, **named)

    monkeypatch.setattr(TrainStep, "__call__", limited)
    return room


def weights(folder):
    return stored(folder).model.weights["lstm/kernel"]


@pytest.mark.slow
def test_dry_run_changes_nothing_and_parts_give_the_same_updates(train, card, tmp_path):
    assert "heaviest batch fits" in train("whole").err
    assert "heaviest batch" not in train("untried", "--skip_batch_test").err
    assert np.array_equal(weights(tmp_path / "whole"), weights(tmp_path / "untried"))
    assert (
        "4 clips: 2 clips x 1 replica x 2 accumulated"
        in train("summed", "--train_batch_size", 2, "--gradient_accumulation", 2).err
    )
    card["clips"] = 2
    assert "each batch is run in 2 parts" in train("split").err
    for name in ("summed", "split"):
        assert [epoch["step"] for epoch in events(tmp_path / name)] == [3, 6]
        np.testing.assert_allclose(weights(tmp_path / name), weights(tmp_path / "whole"), atol=2e-5)


@pytest.mark.slow
def test_auto_size_is_kept_on_resuming_and_stays_auto_in_the_config(train, card, tmp_path):
    card["clips"] = 3
    assert "auto comes to 3 clips, the most that fit" in train("run", "--train_batch_size", "auto").err
    card["clips"] = 99
    train("run", "--train_batch_size", "auto")
    assert [epoch["step"] for epoch in events(tmp_path / "run")] == [4, 8, 12, 16]
    assert "train_batch_size: auto" in (tmp_path / "run" / "config.yaml").read_text()


def test_clip_that_cannot_fit_stops_the_run_before_step_1(train, tmp_path):
    result = train("run", "--memory_limit_gb", 0.01)
    assert (result.code, "Even one clip does not fit" in result.err, ".opus" in result.err) == (2, True, True)
    assert not list((tmp_path / "run").glob("*.npz"))


@pytest.mark.parametrize(
    ("kind", "words"), [(tf.errors.NotFoundError, "No algorithm worked!"), (tf.errors.InternalError, "launch failure")]
)
def test_a_full_gpus_other_words_count_as_memory_but_other_errors_do_not(kind, words):
    with pytest.raises(OutOfMemory, match=words), out_of_memory_explained():
        raise kind(None, None, words)
    with pytest.raises(kind), out_of_memory_explained():
        raise kind(None, None, "no such file")


def test_running_out_later_names_the_batch_and_keeps_the_last_save(train, card, tmp_path):
    card["until_step"] = 4
    result = train("run")
    assert (result.code, "The longest is" in result.err, "--gradient_accumulation" in result.err) == (2, True, True)
    assert stored(tmp_path / "run").progress["step"] == 3
    card["until_step"] = 99
    assert (train("run").code, stored(tmp_path / "run").progress["step"]) == (0, 6)
