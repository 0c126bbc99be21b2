"""Disks that fail, pipes that close, and a run that dies at any moment."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from corpora import TINY, events, make_csv, stored
from deepspeech_tf import files
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.errors import UserError
from helpers import ROOT, script

pytestmark = pytest.mark.slow


@pytest.fixture
def flags(tmp_path):
    train, dev = make_csv(tmp_path / "train.csv", 8), make_csv(tmp_path / "dev.csv", 2, start=8)
    return ("train", "--train_files", train, "--dev_files", dev, *TINY, "--epochs", 2, "--device", "cpu")


@pytest.mark.parametrize(
    ("code", "fix"),
    [(errno.ENOSPC, "Free some space"), pytest.param(errno.EROFS, "can be written to", marks=pytest.mark.slow)],
)
def test_disk_that_fails_during_a_save_leaves_the_last_checkpoint(cli, flags, tmp_path, monkeypatch, code, fix):
    run, save = tmp_path / "run", np.save

    def fails_in_epoch_2(*arguments, **named):
        if len(events(run)) == 2:
            raise OSError(code, os.strerror(code))
        save(*arguments, **named)

    with monkeypatch.context() as patch:
        patch.setattr(np, "save", fails_in_epoch_2)
        result = cli(*flags, "--checkpoint_dir", run)
    assert (result.code, fix in result.err, f"Error: {run}" in result.err) == (2, True, True)
    assert (stored(run).progress["epoch"], list(run.glob(".*.npz*"))) == (1, [])
    assert cli(*flags, "--checkpoint_dir", run).code == 0
    assert [epoch["epoch"] for epoch in events(run)] == [1, 2]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_record_on_a_full_disk_is_named(tmp_path):
    (tmp_path / runlog.METRICS_FILE).symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*metrics\.jsonl"):
        runlog.append(tmp_path, "epoch")


def test_closed_pipes_cost_neither_the_training_nor_the_export(flags, tmp_path):
    """As after `train ... 2>&1 | head`."""
    run, more = tmp_path / "run", ("--test_files", tmp_path / "dev.csv", "--export_dir", tmp_path / "export")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(script(*flags, *more, "--checkpoint_dir", run), **pipes) as job:
        job.stdout.readline()
        job.stdout.close()
    assert job.returncode == 0
    assert (len(events(run, "test")), (run / "finished.json").exists()) == (1, True)
    assert list((tmp_path / "export").glob("*.tflite"))


def test_run_that_dies_before_any_change_to_its_folder_resumes_to_the_same_end(cli, flags, tmp_path, monkeypatch):
    """A copy of the folder before each rename and removal is what a kill at that moment would leave."""
    run, copies = tmp_path / "run", []
    flags = (*flags, "--average_best", 2, "--max_to_keep", 1, "--skip_batch_test", "--learning_rate", 0.01)

    def copying_first(change):
        def changed(path, *more, **named):
            if path.parent == run and path.exists() and ".npz" in path.name:
                copies.append(shutil.copytree(run, tmp_path / f"killed-{len(copies)}"))
            return change(path, *more, **named)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        assert cli(*flags, "--checkpoint_dir", run).code == 0
    assert len(copies) >= 9
    for copy in copies:
        result = cli(*flags, "--checkpoint_dir", copy)
        assert (result.code, "Warning" in result.err) == (0, False), result.err
        assert [epoch["dev_loss"] for epoch in events(copy)] == [epoch["dev_loss"] for epoch in events(run)]
        assert len(events(copy, "average")) == 1
        for which in ("last", "best"):
            found, expected = (stored(folder, which).model.weights["lstm/kernel"] for folder in (copy, run))
            assert np.array_equal(found, expected), copy


def test_folder_left_by_a_killed_export_does_not_block_training(cli, flags, tmp_path):
    (tmp_path / "run" / ".output_graph.export.partial").mkdir(parents=True)
    assert cli(*flags, "--epochs", 0, "--checkpoint_dir", tmp_path / "run").code == 0


def test_damaged_checkpoint_is_replaced_by_its_twin_and_a_lost_best_does_not_stop_training(cli, flags, tmp_path):
    run = tmp_path / "run"
    assert cli(*flags, "--checkpoint_dir", run).code == 0
    last, best = stored(run).path, stored(run, "best").path
    for spoilt, which, twin in ((last, "last", best), (best, "best", last)):
        whole = spoilt.read_bytes()
        spoilt.write_bytes(whole[:1000])
        assert stored(run, which).path == twin
        spoilt.write_bytes(whole)
    for spoilt in (last, best):
        spoilt.write_bytes(whole[:1000])
    plateau = ("--reduce_lr_on_plateau", "--plateau_epochs", 1, "--es_min_delta", 1000)
    result = cli(*flags, *plateau, "--checkpoint_dir", run)
    assert (result.code, f"set aside as {run}/earlier_{best.name}" in result.err) == (0, True), result.err


def test_damaged_store_of_compiled_kernels_costs_only_time(tmp_path):
    program = "from deepspeech_tf.ops.cpu import simd; print(simd.exchange_float_mode(-1) >= 0)"
    variables = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}

    def warns():
        done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
        assert done.stdout == "True\n", done.stderr
        return "damaged" in done.stderr

    assert not warns()
    next(tmp_path.rglob("*.nbi")).write_bytes(b"")
    assert [warns(), warns()] == [True, False]


def test_writing_goes_through_a_link_and_to_a_redirected_stream(tmp_path):
    (tmp_path / "link").symlink_to("real")
    files.write_text(tmp_path / "link", "new")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "real").read_text()) == (True, "new")
    with (tmp_path / "real").open("a") as stream:
        files.write_text(f"/dev/fd/{stream.fileno()}", " and")
        stream.write(" more")
    assert (tmp_path / "real").read_text() == "new and more"


def test_interrupted_run_outlasts_an_export_and_its_saved_options_resume_it(cli, flags, tmp_path, monkeypatch):
    from deepspeech_tf.training.trainer import Trainer

    run, finish = tmp_path / "run", Trainer._end_epoch

    def stop(*arguments):
        finish(*arguments)
        raise UserError("Stopped.")

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_end_epoch", stop)
        assert cli(*flags, "--optimizer", "adamw", "--load_train", "init", "--checkpoint_dir", run).code == 2
    assert cli(*flags, "--epochs", 0, "--checkpoint_dir", run).code == 0
    assert "--optimizer, which this command lacks" in cli(*flags, "--checkpoint_dir", run).err
    result = cli("train", "--config", run / "config.yaml", "--dropout_rate", 0.4)
    assert (result.code, "Warning" in result.err, [each["epoch"] for each in events(run)]) == (0, False, [1, 2])
    result = cli(*flags, "--optimizer", "adamw", "--epochs", 1, "--checkpoint_dir", run)
    assert "That changes --dropout_rate from 0.4 to 0.05." in result.err
