"""Real processes, really killed."""

import signal
import subprocess
import time

import numpy as np
import pytest

from corpora import events, make_csv, stored
from deepspeech_tf.checkpoints.store import CheckpointStore
from helpers import script


@pytest.mark.slow
def test_run_stopped_by_each_signal_ends_exactly_as_an_unbroken_one(cli, tmp_path):
    flags = (
        *("--train_files", make_csv(tmp_path / "train.csv", 80), "--n_hidden", 16, "--epochs", 3),
        *("--dev_files", make_csv(tmp_path / "dev.csv", 4, start=80), "--checkpoint_secs", 1, "--device", "cpu"),
    )
    run = tmp_path / "run"
    store = CheckpointStore(run)
    for number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        before = store.paths()
        with subprocess.Popen(
            script("train", *flags, "--checkpoint_dir", run), stderr=subprocess.PIPE, text=True
        ) as job:
            for line in job.stderr:
                if line.startswith("The first step took"):
                    break
            while number == signal.SIGKILL and store.paths() == before and job.poll() is None:
                time.sleep(0.01)
            job.send_signal(number)
            rest = job.stderr.read()
        assert job.returncode == -number
        assert "Traceback" not in rest
        assert store.paths() != before
        if number == signal.SIGINT:
            assert "The same command resumes" in rest
            assert 0 < stored(run).progress["tally"]["batches"] < 80
    assert cli("train", *flags, "--checkpoint_dir", run).code == 0
    assert cli("train", *flags, "--checkpoint_dir", tmp_path / "unbroken").code == 0

    assert [epoch["epoch"] for epoch in events(run)] == [1, 2, 3]
    for broken, whole in zip(events(run), events(tmp_path / "unbroken"), strict=True):
        assert broken["dev_loss"] == whole["dev_loss"]
        assert broken["train_loss"] == pytest.approx(whole["train_loss"], rel=1e-12)
        assert broken["audio_seconds"] == pytest.approx(whole["audio_seconds"])
    expected = stored(tmp_path / "unbroken").model.weights
    assert all(np.array_equal(value, expected[name]) for name, value in stored(run).model.weights.items())
