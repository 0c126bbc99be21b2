"""What the `pretrained` recipe chooses, and its trial of two encoders."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from corpora import make_csv, stored
from deepspeech_tf import preflight
from deepspeech_tf.config.load import Config
from deepspeech_tf.devices import runtime
from deepspeech_tf.training import choice, encoder_trial
from helpers import ROOT, run_script

ENCODERS = ROOT / "tests/encoders"
HOUR, LAPTOP = 3600, (180e9, 16e9)


def test_the_finalists_follow_the_speech_and_the_machine():
    best, small, _ = choice.CANDIDATES
    assert choice.finalists(600, *LAPTOP) == [best, choice.CHALLENGER]
    assert choice.finalists(60, *LAPTOP) == [best]
    assert choice.finalists(600, 180e9, 4e9) == [small]
    assert choice.finalists(50 * HOUR, *LAPTOP) == [small]
    assert choice.finalists(50 * HOUR, 2e12, 16e9) == [best, choice.CHALLENGER]


def test_less_speech_is_seen_more_often_and_with_more_dropout():
    little, more = choice.schedule_for(600), choice.schedule_for(4 * HOUR)
    assert little["epochs"] > more["epochs"] and 600 * little["epochs"] < 4 * HOUR * more["epochs"]
    assert little["dropout_rate"] > more["dropout_rate"] > 0


def test_a_typed_batch_size_beats_the_chosen_seconds(tmp_path):
    csv, named = make_csv(tmp_path / "train.csv", 2), {"load_checkpoint_dir": str(ENCODERS / "whisper")}
    assert chosen(csv, **named).training.train_batch_seconds == 18
    assert chosen(csv, **named, train_batch_size=2).training.train_batch_seconds == 0


@pytest.fixture
def offer(monkeypatch, tmp_path):
    """Puts two folders in the place of the published encoders."""

    def offer(first, second):
        monkeypatch.setattr(choice, "CANDIDATES", [choice.CANDIDATES[0]._replace(address=str(first), memory_bytes=1)])
        monkeypatch.setattr(choice, "CHALLENGER", choice.CHALLENGER._replace(address=str(second), memory_bytes=1))

    monkeypatch.setattr(choice.hub, "cached", lambda _: ENCODERS)
    monkeypatch.setattr(choice, "_LEAST_TRIED_S", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return offer


def chosen(csv, **flags):
    options = Config.of(config="pretrained", train_files=[str(csv)], checkpoint_dir=str(csv.parent / "run"), **flags)
    config, listings = preflight.check(options)
    return choice.with_choice(config, listings, runtime.start(config.devices), has_gpu=False)


@pytest.mark.parametrize(("rates", "winner"), [([0.4, 0.2], "whisper"), ([0.4, 0.38], "w2v-bert")])
def test_the_challenger_must_be_clearly_better_and_is_tried_again_only_for_other_data(
    offer, monkeypatch, tmp_path, rates, winner
):
    offer(ENCODERS / "w2v-bert", ENCODERS / "whisper")
    left = [*rates, 0.1, 0.9]
    monkeypatch.setattr(encoder_trial, "held_out_cer", lambda *_: left.pop(0))
    csv = make_csv(tmp_path / "train.csv", 3)
    for seed in (1, 2):
        assert chosen(csv, random_seed=seed).load_dir.name == winner
    assert chosen(csv, freeze_source_layers=2).load_dir.name == "w2v-bert"
    named = chosen(csv, load_checkpoint_dir=str(ENCODERS / "whisper"))
    assert (named.load_dir.name, named.model.head_inputs) == ("whisper", choice.CHALLENGER.head_inputs)
    assert len(left) == 2
    assert chosen(make_csv(tmp_path / "more.csv", 4)).load_dir.name == "w2v-bert" and not left


def train(csv, *flags):
    small = ("--head_width", 8, "--head_layers", 1, "--epochs", 1, "--precision", "float32")
    return (
        "train",
        "--config",
        "pretrained",
        "--train_files",
        csv,
        "--checkpoint_dir",
        csv.parent / "run",
        *small,
        *flags,
    )


@pytest.mark.slow
def test_an_encoder_that_hears_beats_one_that_is_deaf(offer, cli, tmp_path):
    deaf = shutil.copytree(ENCODERS / "whisper", tmp_path / "deaf") / "model.safetensors"
    save_file({name: value * ("conv1" not in name) for name, value in load_file(deaf).items()}, deaf)
    offer(deaf.parent, ENCODERS / "w2v-bert")
    result = cli(*train(make_csv(tmp_path / "data/train.csv", 100)))
    assert result.code == 0 and result.err.count("Train set") == 1, result.err
    model = stored(tmp_path / "data/run").model
    assert model.base.name == str(ENCODERS / "w2v-bert"), result.err
    assert (model.settings["head_inputs"], model.settings["head_width"]) == (choice.CHALLENGER.head_inputs, 8)


@pytest.mark.slow
def test_a_challenger_that_cannot_be_had_is_named_and_bad_data_is_left_to_the_run(offer, cli, monkeypatch, tmp_path):
    offer(ENCODERS / "w2v-bert", tmp_path / "gone")
    monkeypatch.setattr(encoder_trial, "_TRAINED_S", 10)
    csv = make_csv(tmp_path / "data/train.csv", 3)
    (tmp_path / "alphabet.txt").write_text(" \na\n")
    refused = cli(*train(csv, "--alphabet_config_path", tmp_path / "alphabet.txt"))
    assert refused.code == 2 and "Error: " in refused.err and "alphabet" in refused.err.partition("Error: ")[2]
    result = cli(*train(csv))
    assert result.code == 0 and "gone could not be tried" in result.err, result.err


@pytest.mark.slow
def test_the_chief_holds_the_trial_alone_and_its_workers_follow(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "from deepspeech_tf.training import choice, encoder_trial\n"
        f"choice.CANDIDATES = [choice.CANDIDATES[0]._replace(address={str(ENCODERS / 'w2v-bert')!r})]\n"
        f"choice.CHALLENGER = choice.CHALLENGER._replace(address={str(ENCODERS / 'whisper')!r})\n"
        "choice._LEAST_TRIED_S, choice._WINNING_SHARE, choice._MOST_OF_MEMORY = 1, 100, 100\n"
        "encoder_trial._TRAINED_S, choice.hub.cached = 10, os.path.isdir\n"
    )
    command = train(make_csv(tmp_path / "data/train.csv", 4), "--local_workers", 2)
    result = run_script(*command, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    assert result.code == 0 and result.err.count("The CER of a small trial head") == 1, result.err
    assert stored(tmp_path / "data/run").model.base.name == str(ENCODERS / "whisper")
