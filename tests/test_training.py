"""`train` from end to end, on real audio."""

import json
import os
import re
import shutil

import numpy as np
import pytest
import yaml

from corpora import TINY, demo_rows, events, make_csv, stored
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.cli.main import main
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.training import TrainingOptions
from deepspeech_tf.data.manifests.csv import read_csv, write_csv
from deepspeech_tf.data.pipeline import Pipeline
from deepspeech_tf.training import monitor, trainer
from deepspeech_tf.training.engine import Engine
from deepspeech_tf.training.progress import Progress
from deepspeech_tf.training.resume import initial_state
from deepspeech_tf.training.step import TrainStep
from helpers import DATA, run_script


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Ten clips, which make three steps an epoch."""
    return make_csv(tmp_path_factory.mktemp("corpus") / "train.csv", 10)


@pytest.fixture(scope="module")
def dev(clips):
    return make_csv(clips.with_name("dev.csv"), 4, start=10)


@pytest.fixture(scope="module")
def two_epochs(clips, dev, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flags = ("--train_files", clips, "--dev_files", dev, "--checkpoint_dir", folder, *TINY, "--epochs", 2)
    assert main(["train", *map(str, flags)]) == 0
    return folder


@pytest.fixture
def trained(two_epochs, run):
    """Puts a finished run of two epochs, with dev, in the test's folder."""
    shutil.copytree(two_epochs, run)


@pytest.fixture
def train(cli, clips, run):
    return lambda *flags: cli("train", "--train_files", clips, "--checkpoint_dir", run, *TINY, *flags)


@pytest.mark.slow
def test_main_job_as_a_real_process(tmp_path, run, clips, dev):
    result = run_script(
        *("train", "--train_cudnn", "--train_files", clips, "--dev_files", dev, "--test_files", dev, *TINY),
        *("--alphabet_config_path", DATA / "alphabet.txt", "--checkpoint_dir", run, "--epochs", 2),
        *("--summary_dir", tmp_path / "board", "--test_output_file", tmp_path / "out.json"),
        env={"CUDA_VISIBLE_DEVICES": ""},
        cwd=tmp_path,
    )
    if "needs a usable GPU" in result.err:
        pytest.skip("this machine has a GPU, so --train_cudnn rightly refuses the CPU")
    lines = result.err.splitlines()
    assert result.code == 0
    assert lines[0].startswith("Visible physical devices: CPU:0")
    assert lines[1].startswith("Using CPU:0")
    assert "Computing in float32, with the tuned CPU LSTM kernel." in lines
    assert "`--config small-corpus` learns" in result.err
    assert lines[2].startswith("Warning: --train_cudnn was given")
    assert lines[-1].startswith("Warning: --train_cudnn was given")
    assert not [line for line in lines if any(noise in line for noise in ("oneDNN", "absl", ".cc:", "\r"))]
    assert "since it reached --epochs 2" in result.err
    assert result.out.startswith(f"Test on {dev} - WER: ")

    audio_seconds = sum(len(sample.read(16000).samples) for sample in read_csv(str(clips))) / 16000
    for number, epoch in enumerate(events(run), 1):
        assert (epoch["epoch"], epoch["step"], epoch["clips"]) == (number, 3 * number, 10)
        assert (epoch["replicas"], epoch["precision"]) == (1, "float32")
        assert epoch["audio_seconds"] == pytest.approx(audio_seconds)
        assert min(epoch[key] for key in ("train_loss", "train_seconds", "dev_loss", "dev_wer", "dev_cer")) > 0
    assert events(run, "test")[0]["loss"] == pytest.approx(min(epoch["dev_loss"] for epoch in events(run)))
    assert "tensorflow" in events(run, "start")[0]["versions"]
    assert yaml.safe_load((run / "config.yaml").read_text())["n_hidden"] == 16
    assert len(json.loads((tmp_path / "out.json").read_text())) == 4
    assert b"step_loss" in next((tmp_path / "board" / "train").iterdir()).read_bytes()
    assert (run / "report.html").is_file()


@pytest.mark.slow
def test_finished_run_trains_more_and_equals_one_long_run_that_times_its_phases(trained, train, run, dev, tmp_path):
    result = train("--epochs", 2, "--test_files", dev, "--max_to_keep", 2)
    assert "has finished, after 2 epochs. Training 2 more" in result.err
    # Without dev, the earlier best is set aside, and is not tested in place of the model just trained.
    assert "(epoch 4, step 12).\nTesting" in result.err
    assert sorted(path.name.split("-")[0] for path in run.glob("*.npz")) == ["earlier_best_dev", "train", "train"]

    long = tmp_path / "long"
    assert "built from the data" in train("--epochs", 4, "--time_phases_every", 5, "--checkpoint_dir", long).err
    assert [epoch["train_loss"] for epoch in events(run)] == [epoch["train_loss"] for epoch in events(long)]
    assert [entry["step"] for entry in events(long, "phases")] == [5, 10]
    assert list(events(long, "phases")[0]["seconds"]) == ["forward", "loss", "backward", "update"]


@pytest.mark.slow
def test_run_that_failed_in_its_test_only_tests_again(train, run, dev, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("deepspeech_tf.inference.scoring.write_results", lambda *_: os.stat("/no/such/disk"))
        assert train("--epochs", 1, "--test_files", dev, "--test_output_file", run / "out.json").code == 2
    result = train("--epochs", 1, "--test_files", dev)
    assert ("already complete" in result.err, "Test on" in result.out, len(events(run))) == (True, True, 1)


@pytest.mark.slow
def test_plateau_goes_back_to_the_best_weights_and_only_a_changed_rate_undoes_it(trained, train, run, dev):
    result = train(
        "--epochs", 1, "--dev_files", dev, "--learning_rate", 3, "--reduce_lr_on_plateau", "--plateau_epochs", 1
    )
    assert "3 replaces the stored rate" in result.err
    assert "from the model of epoch 2" in result.err
    assert "Warning: No epoch of this run beat" in result.err
    last, best = stored(run), stored(run, "best")
    assert (last.progress["epoch"], best.progress["epoch"]) == (3, 2)
    assert np.array_equal(last.model.weights["lstm/kernel"], best.model.weights["lstm/kernel"])

    def rate(**options):
        return initial_state(Config.of(checkpoint_dir=run, **options), []).progress.learning_rate

    assert [rate(), rate(learning_rate=3)] == pytest.approx([0.3, 0.3])
    assert [rate(learning_rate=3, force_initialize_learning_rate=True), rate(learning_rate=0.02)] == [3, 0.02]
    train("--epochs", 1, "--learning_rate", 3)
    assert [epoch["learning_rate"] for epoch in events(run)] == pytest.approx([0.001, 0.001, 3, 0.3])


def test_early_stop_says_why_and_the_latest_few_and_the_best_are_kept(train, run, dev):
    stopping = ("--early_stop", "--es_epochs", 2, "--es_min_delta", 1e6)
    assert "stopped after 3 epochs" in train("--epochs", 9, "--dev_files", dev, *stopping, "--max_to_keep", 2).err
    assert "--early_stop" in events(run, "stop")[0]["reason"]
    assert sorted(path.name[:5] for path in run.glob("*.npz")) == ["best_", "train", "train"]
    assert stored(run).progress["epoch"] == 3


def test_small_gain_is_a_new_best_but_no_progress():
    progress, options = Progress(0.1, 0.1), TrainingOptions(reduce_lr_on_plateau=True, plateau_epochs=2)
    verdicts = [progress.judge(loss, options) for loss in (10, 9.99, 11, 9, np.inf, np.inf)]
    assert verdicts == [(True, False), (True, False), (False, True), (True, False), (False, False), (False, True)]


def test_damaged_latest_checkpoint_falls_back_and_says_so(trained, train, run, dev):
    expected = [epoch["train_loss"] for epoch in events(run)]
    latest = stored(run).path
    for path in (latest, stored(run, "best").path):  # the best is a copy of the latest
        path.write_bytes(path.read_bytes()[:5000])
    assert f"{latest} is cut short" in train("--epochs", 2, "--dev_files", dev).err
    assert [epoch["train_loss"] for epoch in events(run)] == expected


def test_starting_afresh_keeps_the_earlier_run(trained, train, run):
    assert train("--epochs", 1, "--load_train", "init", "--n_hidden", 8).code == 0
    assert (len(events(run)), len(events(run / "earlier-run-1"))) == (1, 2)
    assert stored(run / "earlier-run-1").model.settings["n_hidden"] == 16


def test_size_that_contradicts_the_checkpoint_is_an_error(trained, train):
    result = train("--n_hidden", 32)
    assert (result.code, "--n_hidden is 32" in result.err, "has 16" in result.err) == (2, True, True)


@pytest.mark.parametrize("exists", [False, True])
def test_load_folder_without_a_checkpoint_is_an_error(train, tmp_path, exists):
    if exists:
        (tmp_path / "release").mkdir()
    result = train("--load_checkpoint_dir", tmp_path / "release")
    assert (result.code, "no checkpoint in" in result.err) == (2, True)


def test_two_runs_cannot_share_a_folder(train, run):
    with CheckpointStore(run).locked():
        assert "Another run is training" in train().err


def test_idle_flags_are_announced(train):
    assert "No effect without --dev_files: --early_stop" in train("--epochs", 0, "--early_stop").err


@pytest.mark.slow
def test_bytes_mode_and_layer_norm_are_remembered(train, cli, run, dev):
    train("--epochs", 1, "--bytes_output_mode", "--layer_norm", "--dev_files", dev)
    result = cli("evaluate", "--checkpoint_dir", run, "--test_files", dev)
    assert stored(run).model.num_classes == 256
    assert float(result.out.split("loss: ")[1].split()[0]) == pytest.approx(events(run)[0]["dev_loss"], rel=1e-5)


def spoil_features(monkeypatch, is_spoilt):
    load = Pipeline.load

    def spoiling(pipeline, clips, indices, draws):
        features, *rest = load(pipeline, clips, indices, draws)
        features[[is_spoilt(clips.samples[index]) for index in indices]] = np.inf
        return features, *rest

    monkeypatch.setattr(Pipeline, "load", spoiling)


def test_clips_behind_a_nonfinite_step_are_named_and_kept_out(train, run, clips, monkeypatch):
    victim = read_csv(str(clips))[3]
    spoil_features(monkeypatch, lambda sample: sample.path == victim.path)
    result = train("--epochs", 1)
    assert f"{victim.place}: {victim.path}" in result.err
    assert events(run)[0]["nonfinite_clips"] > 0 < events(run)[0]["train_loss"]
    assert all(np.isfinite(weight).all() for weight in stored(run).model.weights.values())


def test_run_in_which_nothing_is_finite_stops(train, monkeypatch):
    spoil_features(monkeypatch, lambda _: True)
    result = train("--epochs", 3)
    assert (result.code, "diverged" in result.err) == (2, True)


def test_ordinary_steps_are_not_read_back(train, monkeypatch):
    sizes, read = [], Engine.read

    def counted(engine):
        records, replicas = read(engine)
        sizes.append(len(records))
        return records, replicas

    monkeypatch.setattr(trainer, "READ_INTERVAL_S", 1e9)
    monkeypatch.setattr(Engine, "read", counted)
    train("--epochs", 2, "--train_batch_size", 1)
    assert sizes == [1, 9, 10]


def test_run_of_days_says_so_at_once_with_one_hint(train, monkeypatch):
    monkeypatch.setattr(monitor, "ADVISE_AFTER_S", 0)
    monkeypatch.setattr(monitor.Monitor, "end_epoch", lambda *_: os.stat("/stop/here"))
    result = train("--epochs", 100_000_000, "--train_batch_size", 1)
    assert "Warning: At this speed the run needs another" in result.err
    assert " days" in result.err
    assert result.err.count("Raise --train_batch_size") + result.err.count("Pass --feature_cache") == 1


def test_out_of_memory_names_the_batch_and_the_same_command_then_finishes(trained, train, run, monkeypatch):
    def full(*_, **__):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM")

    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", full)
        result = train("--epochs", 1, "--load_train", "best")
    assert (result.code, "The longest is" in result.err, "Even one clip" in result.err) == (2, True, True)
    assert train("--epochs", 1, "--load_train", "best").code == 0
    assert len(events(run)) == 3


def test_epoch_line_labels_a_dev_set_that_is_trained_on_and_leads_with_cer_without_words(cli, run, tmp_path):
    write_csv(tmp_path / "zh.csv", [(audio, "今天天气很好") for audio, _ in demo_rows(4)])
    sets = ("--train_files", tmp_path / "zh.csv", "--dev_files", tmp_path / "zh.csv")
    notices = cli("train", *sets, "--checkpoint_dir", run, *TINY, "--epochs", 1, "--best_by", "wer").err
    assert re.search(r"Epoch 1/1: .*, CER [0-9.]+%, WER [0-9.]+% \(trained on\) \(best\)", notices)
    assert "--best_by cer would choose better" in notices


def test_folder_whose_name_is_not_utf8(train, run, tmp_path):
    dev = make_csv(tmp_path / os.fsdecode(b"caf\xe9") / "dev.csv", 2, start=10)
    assert train("--epochs", 1, "--dev_files", dev, "--log_level", 3).code == 0
    assert events(run)[0]["sets"][0]["file"] == str(dev)
