"""Training in several real processes. Each takes seconds to start, so each test proves several things."""

# ruff: noqa: F811
import itertools
import json
import os
import shutil
import signal
import sys

import numpy as np
import pytest

from clusters import addresses, listening_hosts, needs_linux, start, tf_config, until  # noqa: F401
from corpora import events, make_csv, stored
from helpers import script

pytestmark = [needs_linux, pytest.mark.slow]

LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F"}
TINY_QUARTZNET = ("--config", "small-corpus", "--blocks", 1, "--sub_blocks", 1, "--channels", 16, "--stride", 2)

# The `train` command, noting which training clips it reads. With DELAY, on a slow disk and with room for one clip.
SLOW_READER = """
import os, sys, time
from deepspeech_tf.backend import tf
from deepspeech_tf.cli.main import main
from deepspeech_tf.training.step import TrainStep
from deepspeech_tf.data.pipeline import Pipeline

load, accumulate = Pipeline.load, TrainStep.accumulate

def noted(self, clips, indices, draws):
    if draws:
        time.sleep(float(os.environ["DELAY"]))
        with open(os.environ["NOTES"], "a") as notes:
            notes.write("".join(f"{draws.epoch}:{index} " for index in indices))
    return load(self, clips, indices, draws)

def cramped(self, micro_batches, step):
    if float(os.environ["DELAY"]) and len(micro_batches[0][0].batch.lengths) > 1:
        raise tf.errors.ResourceExhaustedError(None, None, "OOM")
    return accumulate(self, micro_batches, step)

Pipeline.load, TrainStep.accumulate = noted, cramped
sys.exit(main(["train", *sys.argv[1:]]))
"""


@pytest.fixture
def data(tmp_path):
    train, dev = make_csv(tmp_path / "train.csv", 30), make_csv(tmp_path / "dev.csv", 5, start=30)
    return "--train_files", train, "--dev_files", dev, "--dev_batch_size", 2, "--device", "cpu"


def by_hand(start, tmp_path, cluster, flags, delays):
    """Every task of the cluster. Only the first is told where the run is, as if they shared no disk."""
    processes = []
    for job, each in cluster.items():
        for index in range(len(each)):
            folder = tmp_path / ("elsewhere" if processes else "run")
            variables = {"NOTES": str(tmp_path / f"{job}{index}"), "DELAY": str(delays.get((job, index), 0))}
            command = [sys.executable, "-c", SLOW_READER, *flags, "--checkpoint_dir", folder, "--worker_timeout", 300]
            processes.append(start(command, TF_CONFIG=tf_config(cluster, job, index), **variables))
    return processes


def read_by_each(tmp_path):
    return [(tmp_path / f"worker{index}").read_text().split() for index in range(2)]


def test_two_workers_in_step_resume_a_run_and_end_as_one_process_does(cli, start, data, tmp_path):
    flags = (
        *(*data, "--n_hidden", 16, "--dropout_rate", 0, "--gradient_clip_norm", 5, "--epsilon", 1e-4),
        *("--test_files", tmp_path / "dev.csv", "--speed_factors", "0.9,1", "--freeze_source_layers", 1),
        *("--freeze_epochs", 2, "--load_checkpoint_dir", tmp_path / "source"),
        *("--reduce_lr_on_plateau", "--plateau_epochs", 1, "--es_min_delta", 1000, "--optimizer", "muon"),
    )
    assert cli("train", *data, "--n_hidden", 16, "--epochs", 0, "--checkpoint_dir", tmp_path / "source").code == 0
    for folder, epochs in (("run", 1), ("alone", 1), ("alone", 2)):
        words = "--train_batch_size", 8, "--epochs", epochs, "--checkpoint_dir", tmp_path / folder
        assert cli("train", *flags, *words).code == 0

    own = "--strategy", "multi_worker", "--train_batch_size", 2, "--gradient_accumulation", 2, "--epochs", 2
    after = "--time_phases_every", 4, "--one_shot_infer", next(tmp_path.glob("*.opus"))
    chief, other = by_hand(start, tmp_path, {"worker": addresses(2)}, (*flags, *own, *after), {("worker", 1): 0.4})
    chief.ends_with(0, "run in 2 parts", "train too", "worker 1 is a straggler: it waits", "in all", "Test on")
    assert [each["step"] for each in events(tmp_path / "run", "phases")] == [8, 12]
    other.ends_with(0)
    assert "Test on" not in other.said
    assert [path.name for path in (tmp_path / "elsewhere").iterdir()] == ["features.sqlite"]

    together, alone = events(tmp_path / "run"), events(tmp_path / "alone")
    assert [epoch["replicas"] for epoch in together] == [1, 2, 2]
    for found, expected in zip(together, alone, strict=True):
        for name in ("step", "clips", "audio_seconds", "train_loss", "dev_loss", "dev_cer", "learning_rate"):
            assert found[name] == pytest.approx(expected[name], rel=1e-4), name
    for name, value in stored(tmp_path / "alone").model.weights.items():
        np.testing.assert_allclose(stored(tmp_path / "run").model.weights[name], value, atol=1e-5, err_msg=name)
    read = list(itertools.chain(*read_by_each(tmp_path)))
    assert set(read) == {f"{e}:{n}" for e in (1, 2) for n in range(30)}
    assert len(read) == 2 * 32  # each epoch's short update has two fillers
    quick, slow = together[-1]["workers"]
    assert (quick["name"], slow["name"]) == ("worker 0", "worker 1")
    assert slow["input_wait_seconds"] > quick["input_wait_seconds"]
    assert all(each[name] > 0 for each in (quick, slow) for name in ("step_seconds", "peak_memory_bytes"))
    assert quick["clips_per_second"] + slow["clips_per_second"] == pytest.approx(together[-1]["clips_per_second"])


def test_local_workers_keep_to_loopback_name_a_frozen_one_and_resume(cli, start, data, tmp_path):
    run = tmp_path / "run"
    flags = (*data, *TINY_QUARTZNET, "--train_batch_size", 2, "--checkpoint_dir", run)
    command = script("train", *flags, "--local_workers", 2, "--precision", "float16", "--epochs", 1000)

    job = start([*command, "--worker_timeout", 22])  # longer than TensorFlow would wait by itself
    job.until_it_says("Epoch 1/1000:")
    for pid in job.children.values():
        assert listening_hosts(pid) and set(listening_hosts(pid)) <= LOOPBACK
    if len(os.sched_getaffinity(0)) > 1:
        assert not set.intersection(*map(os.sched_getaffinity, job.children.values()))
    os.kill(job.children["worker 1"], signal.SIGSTOP)
    job.ends_with(1, "Error: Worker 1 (127.0.0.1:", "is frozen", "the same command resumes")
    step = stored(run).progress["step"]

    job = start([*command, "--worker_timeout", 300])
    job.until_it_says("The first step took")
    os.kill(job.children["worker 1"], signal.SIGTERM)  # as a scheduler does to whichever it reaches first
    job.ends_with(-signal.SIGTERM, "Resuming from", "Stopped by SIGTERM")
    progress = stored(run).progress
    assert progress["step"] > step

    assert cli("train", *flags, "--precision", "float32", "--epochs", progress["epoch"] + 1).code == 0
    epochs = events(run)
    assert [epoch["epoch"] for epoch in epochs] == list(range(1, progress["epoch"] + 2))
    assert [(each["replicas"], each["precision"]) for each in (epochs[0], epochs[-1])] == [
        (2, "float16"),
        (1, "float32"),
    ]


def test_parameter_server_uses_each_clip_once_and_counts_every_step(cli, start, data, tmp_path):
    first, second, third, fourth = addresses(4)
    cluster = {"chief": [first], "ps": [second], "worker": [third, fourth]}
    flags = (
        *(*data, *TINY_QUARTZNET, "--strategy", "parameter_server", "--epochs", 3, "--train_batch_size", 1),
        *("--cpu_replicas", 2, "--precision", "bfloat16", "--average_best", 2, "--learning_rate", 0.02),
    )
    chief, *others = by_hand(start, tmp_path, cluster, flags, {})
    chief.ends_with(0, "The average of epochs", "worker 1 CPU replica 1  ")
    for process in others:
        process.ends_with(0)

    run, read = tmp_path / "run", read_by_each(tmp_path)
    assert all(read) and sorted(itertools.chain(*read)) == sorted(f"{e}:{n}" for e in range(3) for n in range(30))
    epochs = events(run)
    assert [(e["step"], e["clips"], e["replicas"], e["precision"]) for e in epochs] == [
        (step, 30, 4, "bfloat16") for step in (15, 30, 45)
    ]
    assert epochs[-1]["train_loss"] < 0.9 * epochs[0]["train_loss"]
    assert {float(value) for name, value in stored(run).optimizer.items() if name.endswith("/updates")} == {45}

    # The workers' validation was of the weights that the chief saved, and of every clip.
    output = tmp_path / "results.json"
    words = "--test_files", tmp_path / "dev.csv", "--load_evaluate", "last", "--test_output_file", output
    assert cli("evaluate", "--checkpoint_dir", run, "--precision", "bfloat16", "--test_batch_size", 2, *words).code == 0
    losses = [clip["loss"] for clip in json.loads(output.read_text())]
    assert np.mean(losses) == pytest.approx(epochs[-1]["dev_loss"], rel=1e-4)


def test_two_parameter_servers_resume_as_one_process_does_and_a_killed_one_is_named(cli, start, data, tmp_path):
    source, run, alone = (tmp_path / name for name in ("source", "run", "alone"))
    flags = (*data, "--n_hidden", 16, "--train_batch_size", 8, "--optimizer", "muon", "--load_checkpoint_dir", source)
    assert cli("train", *flags, "--epochs", 0, "--checkpoint_dir", source).code == 0
    flags += ("--freeze_source_layers", 2, "--freeze_epochs", 2, "--learning_rate", 0.05)
    assert cli("train", *flags, "--epochs", 1, "--checkpoint_dir", run).code == 0
    shutil.copytree(run, alone)
    own = "--strategy", "parameter_server", "--local_workers", 1, "--parameter_servers", 2, "--worker_timeout", 300
    job = start(script("train", *flags, *own, "--epochs", 1000, "--checkpoint_dir", run))
    assert cli("train", *flags, "--epochs", 2, "--checkpoint_dir", alone).code == 0
    job.until_it_says("Epoch 3/1001:")
    assert list(job.children) == ["the chief", "parameter server 0", "parameter server 1", "worker 0"]
    for pid in job.children.values():
        assert listening_hosts(pid) and set(listening_hosts(pid)) <= LOOPBACK
    os.kill(job.children["parameter server 1"], signal.SIGKILL)
    job.ends_with(1, "Error: Parameter server 1 (127.0.0.1:", "has died", "was killed by signal 9")

    # The servers were given the stored optimiser state in epoch 2, and gave it back for the unfreezing in epoch 3.
    assert stored(run).progress["epoch"] >= 3
    for found, expected in zip(events(run)[:3], events(alone), strict=True):
        for name in ("step", "train_loss", "dev_loss"):
            assert found[name] == pytest.approx(expected[name], rel=1e-4), name
