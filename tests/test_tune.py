import json
import math
import shutil
import stat
import struct
import subprocess
import time

import numpy as np
import psutil
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from corpora import TINY, demo_rows, events, make_csv, stored
from deepspeech_tf import files
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.scorer import Weights
from deepspeech_tf.config.tune import TuneOptions
from deepspeech_tf.data.alphabet import ENGLISH
from deepspeech_tf.decoding import tuning
from deepspeech_tf.decoding.lm.load import load_scorer
from deepspeech_tf.decoding.lm.scorer import Tuning, store_weights
from deepspeech_tf.decoding.tuning import Rates, find_middle
from deepspeech_tf.errors import UserError
from deepspeech_tf.tools.tuning import process, trial_options
from deepspeech_tf.tools.tuning.scorer import output_for, store
from deepspeech_tf.tools.tuning.space import read_space
from deepspeech_tf.tools.tuning.trials import result_of
from helpers import script
from lm_helpers import KENLM_FILES, decoder_for, make_scorer, random_sentences, spoken

# The weights of a scorer

BOX = np.array([0.0, -3.0]), np.array([5.0, 5.0])


def test_middle_of_a_flat_region_beats_a_lucky_point():
    tried = []

    def errors(alpha, beta):
        tried.append((alpha, beta))
        if 1 < alpha < 3 and 0 < beta < 3:
            return 20
        return 10 if len(tried) == 7 else 60

    assert find_middle(errors, *BOX, 80) == pytest.approx([2, 1.5], abs=0.4)
    assert len(tried) == 80
    assert not 1 < tried[6][0] < 3


@pytest.mark.parametrize("trials", [1, 2, 3, 80])
def test_weights_stay_within_their_bounds(trials):
    point = find_middle(lambda alpha, beta: round(1000 - 100 * alpha + 50 * beta), *BOX, trials)
    assert (BOX[0] <= point).all() and (point <= BOX[1]).all()
    assert trials < 80 or point == pytest.approx([5, -3], abs=0.7)


def test_storing_weights_changes_only_their_bytes(tmp_path):
    path, _ = make_scorer(tmp_path)
    (tmp_path / "expected").mkdir()
    expected, _ = make_scorer(tmp_path / "expected", default_alpha=2.125, default_beta=-0.7)
    link = tmp_path / "link.scorer"
    link.symlink_to(path)
    path.chmod(0o640)
    in_use = load_scorer(str(path), ENGLISH)
    store_weights(str(link), Weights(2.125, -0.7), str(link))
    assert path.read_bytes() == expected.read_bytes()
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert in_use.ngrams.word_numbers(["cat"])[0] > 0

    path.write_bytes(cut := expected.read_bytes()[:300])
    with pytest.raises(UserError, match="cannot be read as a scorer"):
        store_weights(str(path), Weights(1, 1), str(path))
    assert path.read_bytes() == cut
    assert not list(tmp_path.glob(".*.partial"))


def test_tuned_scorer_gives_the_promised_error_rate(tmp_path):
    from deepspeech_tf.inference.scoring import Evaluation, score_clip

    sentences = random_sentences(330)
    path, _ = make_scorer(tmp_path, sentences[:300], default_alpha=9.0, default_beta=-9.0)
    heard = [(text, spoken(text, margin=5, noise=1.5, seed=seed)) for seed, text in enumerate(sentences[300:])]

    def wer():
        decoder = decoder_for(path, beam_width=32)
        return Evaluation("", [score_clip("", text, decoder.decode(logits), 0) for text, logits in heard]).wer

    before = wer()
    choice = tuning.choose(heard, decoder_for(path, beam_width=32), TuneOptions(n_trials=24), 16)
    account = store(choice, load_scorer(str(path), ENGLISH), str(path), Tuning())
    assert (choice.before.wer, choice.after.wer) == (before, wer())
    assert choice.after.wer < min(before, choice.greedy.wer) / 2
    assert f"{choice.before} with lm_alpha 9, lm_beta -9" in account
    assert f"{choice.after} with lm_alpha {load_scorer(str(path), ENGLISH).weights.alpha:g}," in account

    poor = TuneOptions(n_trials=2, lm_beta_min=-50, lm_beta_max=-40)
    again = tuning.choose(heard, decoder_for(path, beam_width=32), poor, 16)
    assert again.new == again.old == choice.new


def store_choice(path):
    choice = tuning.Choice("wer", Weights(1, 1), Weights(2.5, -1), Rates(0.3, 0.1), Rates(0.2, 0.1), Rates(0.1, 0.1))
    scorer = load_scorer(str(path), ENGLISH)
    return store(choice, scorer, output_for(scorer), Tuning())


def test_a_moved_scorer_of_ours_takes_the_weights_and_a_foreign_one_gets_a_copy(tmp_path):
    content = make_scorer(tmp_path)[0].read_bytes()
    moved, foreign, copy = (tmp_path / name for name in ("moved.scorer", "theirs.scorer", "theirs.tuned.scorer"))
    moved.write_bytes(content)
    assert "Stored in" in store_choice(moved)
    assert load_scorer(str(moved), ENGLISH).weights.alpha == 2.5

    # OpenFst states more of an acceptor's properties than we do.
    content = content.replace(struct.pack("<Q", 0xA5A950001), struct.pack("<Q", 0xA5AA5A950001))
    foreign.write_bytes(content)
    copy.write_text("mine")
    assert store_choice(foreign).endswith("--lm_alpha 2.5 --lm_beta -1")
    assert copy.read_text() == "mine"
    copy.unlink()
    assert store_choice(foreign).endswith(f"--scorer_path {copy}")
    assert foreign.read_bytes() == content
    assert load_scorer(str(copy), ENGLISH).weights.beta == -1
    assert output_for(load_scorer(str(copy), ENGLISH)) == str(copy)


def test_arpa_file_is_left_alone_and_the_flags_are_given(tmp_path):
    path = shutil.copy(KENLM_FILES / "model.arpa.gz", tmp_path / "my model.gz")
    account = store_choice(path)
    assert account.endswith(f"--scorer_path '{path}' --lm_alpha 2.5 --lm_beta -1")
    assert path.read_bytes() == (KENLM_FILES / "model.arpa.gz").read_bytes()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    train, dev = make_csv(folder / "train.csv", 8), make_csv(folder / "dev.csv", 3, start=8)
    return ("--train_files", train, "--dev_files", dev, *TINY, "--device", "cpu")


def test_scorer_is_tuned_on_dev_files_and_only_with_a_warning_on_test_files(cli, data, tmp_path):
    run, dev = tmp_path / "run", data[3]
    assert cli("train", *data, "--epochs", 0, "--checkpoint_dir", run).code == 0
    alphabet = stored(run).model.alphabet
    path, _ = make_scorer(tmp_path, [text for _, text in demo_rows(11)], alphabet, default_beta=30.0)
    flags = ("--checkpoint_dir", run, "--scorer_path", path, "--beam_width", 8, "--n_trials", 6, "--lm_beta_max", 0)

    result = cli("tune", *flags, "--dev_files", dev, "--test_files", tmp_path / "absent.csv", "--lm_alpha_max", 2)
    scorer = load_scorer(str(path), alphabet).weights
    assert result.code == 0
    assert 0 < scorer.alpha <= 2 and scorer.beta <= 0
    assert f"lm_alpha {scorer.alpha:g}, lm_beta {scorer.beta:g}\nStored in" in result.out
    assert "has seen 3 of these 3 sentences" in result.out and "has seen 3" in result.err
    assert "no test set" not in result.err and "no effect" not in result.err.lower()

    result = cli("tune", *flags, "--test_files", dev)
    assert result.code == 0
    assert f"{dev} is no test set any more" in result.err


# The search space


def write_space(folder, text):
    path = folder / "space.yaml"
    path.write_text(text, encoding="utf-8")
    return path


def test_values_are_read_by_their_options_rules(tmp_path):
    text = "learning_rate: {min: 1e-4, max: 1e-2, log: yes}\nlayer_norm: [no, on]\naugment:\n- []\n- ['a[b=1,c=2]', d]"
    assert [(each.values, each.is_range, each.log) for each in read_space(str(write_space(tmp_path, text)))] == [
        ((0.0001, 0.01), True, True),
        ((False, True), False, False),
        (((), ("a[b=1,c=2]", "d")), False, False),
    ]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("learning_rat: [1, 2]", "Did you mean learning_rate"),
        ("learning_rate: 0.1", "nothing to choose from"),
        ("learning_rate: [0.1]", "two choices"),
        ("learning_rate: [0.1, 1e-1]", "same choice twice"),
        ("learning_rate: [0.1, ~]", "empty value"),
        ("dropout_rate: {min: 0, max: 1}", "below 1"),
        ("dropout_rate: {min: 0, max: 0.5, log: true}", "must be above 0"),
        ("dropout_rate: {min: 0.5, max: 0.1}", "above its min"),
        ("dropout_rate: {min: 0.1}", "both min and max"),
        ("dropout_rate: {low: 0.1, max: 0.2}", "takes min, max and log"),
        ("train_batch_size: {min: auto, max: 4}", "cannot be an end"),
        ("optimizer: {min: a, max: b}", "not a number"),
        ("beta1: [0.5, 0.6]", "already in"),
        ("augment: [reverb, pitch]", "each choice must be one"),
        ("augment: [[], [revrb]]", "revrb"),
        ("load_checkpoint_dir: [nowhere, else]", "does not exist"),
        ("lm_alpha: [1, 2]", "with --scorer_path"),
        ("test_files: [[a], [b]]", "cannot be searched"),
        ("limit_dev: [1, 2]", "judged alike"),
    ],
)
def test_faulty_space_is_refused_with_its_line_before_any_trial(cli, data, formula, tmp_path, line, complaint):
    space = write_space(tmp_path, f"beta1: [0.8, 0.9]\n{line}\n")
    result = cli("tune", *data, "--search_space", space, "--checkpoint_dir", tmp_path / "search")
    assert result.code == 2
    assert f"{space}, line 2:" in result.err
    assert complaint in result.err
    assert not (tmp_path / "search").exists()


_SCALARS = st.sampled_from(["min", "max", "log", "auto", "", None, True, 0, 1, 0.5, -1, "1e999"])
_NODES = st.recursive(
    _SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_SCALARS, inner), max_leaves=6
)


@settings(max_examples=40)
@given(st.sampled_from(["dropout_rate", "n_hidden", "augment", "layer_norm", "format_version"]), _NODES)
def test_any_space_is_read_or_refused(tmp_path_factory, name, node):
    path = write_space(tmp_path_factory.getbasetemp(), yaml.safe_dump({name: node}, sort_keys=False))
    try:
        assert read_space(str(path))[0].size >= 2
    except UserError as error:
        assert str(path) in str(error)


# The search's logic. A formula stands in for training here, since each real trial costs seconds.

RATES = "learning_rate: {min: 1e-5, max: 1e-1, log: true}\n"


class Formula:
    """Writes what a run writes. The best learning rate is 0.001."""

    def __init__(self):
        self.calls, self.failure, self.epochs, self.killed_at = [], lambda config: "", 0, None

    def __call__(self, folder, pause_after, watch):
        if len(self.calls) == self.killed_at:
            raise UserError("killed")
        config, done = Config.of(config=folder / process.OPTIONS_FILE), len(process.events_in(folder))
        self.calls.append(config)
        if failure := self.failure(config):
            return failure
        assert (folder / "train-0001-step1.npz").exists() == bool(done), "a paused trial has lost its checkpoint"
        (folder / "train-0001-step1.npz").touch()
        for epoch in range(done + 1, (pause_after or config.training.epochs) + 1):
            self.epochs += 1
            wer = abs(math.log10(config.optimizer.learning_rate) + 3) / 4 + 0.1 / epoch
            figures = {"dev_wer": wer, "dev_cer": 1 - wer, "dev_loss": 9, "train_seconds": 55, "validation_seconds": 5}
            runlog.append(folder, "epoch", epoch=epoch, **figures)
            watch(process.events_in(folder), "Warning: Training on the CPU.\n")
        if not pause_after:
            runlog.append(folder, "stop")
        return ""


@pytest.fixture
def formula(monkeypatch):
    monkeypatch.setattr(process, "train", Formula())
    return process.train


@pytest.fixture
def search(cli, data, tmp_path, formula):
    def run(space, *flags, folder="search"):
        place = ("--search_space", write_space(tmp_path, space), "--checkpoint_dir", tmp_path / folder)
        return cli("tune", *data, "--epochs", 9, *place, *flags)

    return run


def trials_in(folder):
    return json.loads((folder / "search.json").read_text())["trials"]


def best_of(folder):
    return Config.of(config=folder / "best.yaml")


def test_small_space_is_tried_whole_and_only_the_best_keeps_its_model(search, formula, tmp_path):
    space = "learning_rate: [0.1, 0.001, 0.00002]\ntrain_batch_size: [auto, 2]"
    later = ("--test_files", "absent.csv", "--metrics_files", "absent.csv", "--export_dir", "out")
    result = search(space, *later, "--train_batch_seconds", 20, "--algorithm", "hyperband")
    best, folder = best_of(tmp_path / "search"), tmp_path / "search"
    assert result.code == 0
    assert (
        len({(c.optimizer.learning_rate, c.training.train_batch_size) for c in formula.calls})
        == 6
        == len(formula.calls)
    )
    assert not any(c.data.test_files or c.data.metrics_files or c.export.export_dir for c in formula.calls)
    assert {(c.data.feature_cache, c.training.train_batch_seconds) for c in formula.calls} == {
        (str(folder / "features"), 0)
    }
    assert best.optimizer.learning_rate == 0.001
    assert best.data.test_files and best.export.export_dir and best.training.best_by == "wer"
    assert str(folder) not in (folder / "best.yaml").read_text()
    (kept,) = folder.glob("*/*.npz")
    assert result.out.splitlines()[1].split()[:2] == [str(int(kept.parent.name[-3:])), "1.11%"]
    assert result.err.count("Training on the CPU") == 1
    assert "the search trains for 52 min more" in result.err
    assert "About 45 min left" in result.err
    assert result.err.count("left.") == 5
    assert "searched at random" in result.err


@pytest.mark.parametrize(
    ("space", "flags", "complaint"),
    [
        (RATES, ("--epochs", 0), "at least one epoch"),
        (RATES, ("--epochs", 8, "--algorithm", "hyperband"), "needs at least 9"),
        ("epochs: [9, 18]", ("--algorithm", "hyperband"), "line 1: Hyperband shares out"),
        (RATES, ("--local_workers", 2), "as one process"),
        (RATES, ("--augment", "revrb"), "revrb"),
    ],
)
def test_search_that_cannot_work_is_refused(search, formula, space, flags, complaint):
    result = search(space, *flags)
    assert (result.code, formula.calls) == (2, [])
    assert complaint in result.err


def test_objective_decides(search, tmp_path):
    assert "augmented" not in search("learning_rate: [0.1, 0.001]", "--objective", "cer", "--augment", "volume").err
    assert best_of(tmp_path / "search").optimizer.learning_rate == 0.1


def test_hyperband_continues_the_best_and_passes_over_failures(search, formula, tmp_path):
    formula.failure = lambda config: "It diverged." * (config.optimizer.learning_rate > 0.02)
    assert search(RATES, "--algorithm", "hyperband").code == 0
    trials = trials_in(tmp_path / "search")
    assert len(trials) == 17
    assert any(trial["failure"] for trial in trials[:9])
    first = sorted(trials[:9], key=lambda trial: trial["results"][0]["wer"] if trial["results"] else 9)
    assert [[result["epochs"] for result in trial["results"]] for trial in first[:4]] == [
        [1, 3, 9],
        [1, 3],
        [1, 3],
        [1],
    ]
    assert formula.epochs == sum(trial["results"][-1]["epochs"] for trial in trials if trial["results"])
    assert {config.training.epochs for config in formula.calls} == {9}
    assert len(list(tmp_path.glob("search/*/*.npz"))) == 1


def test_bayesian_search_closes_in(search, formula):
    assert search(RATES, "--algorithm", "bayesian", "--n_trials", 8, "--epochs", 1).code == 0
    misses = [abs(math.log10(config.optimizer.learning_rate) + 3) for config in formula.calls]
    assert len(misses) == 8
    assert np.median(misses[4:]) < np.median(misses[:4]) / 2


@pytest.mark.parametrize(
    ("algorithm", "killed_at"),
    [("random", 4), ("hyperband", 10), pytest.param("hyperband", 16, marks=pytest.mark.slow)],
)
def test_resumed_search_equals_an_unbroken_one(search, formula, tmp_path, algorithm, killed_at):
    flags = (RATES, "--algorithm", algorithm, "--n_trials", 6)
    formula.killed_at = killed_at
    assert search(*flags).code == 2
    formula.killed_at = None
    assert search(*flags).code == search(*flags).code == 0
    calls = len(formula.calls)
    search(*flags, folder="unbroken")
    assert len(formula.calls) == 2 * calls
    assert [t["results"] for t in trials_in(tmp_path / "search")] == [
        t["results"] for t in trials_in(tmp_path / "unbroken")
    ]


def test_folder_takes_more_trials_but_no_other_search(search, formula, tmp_path):
    search(RATES, "--n_trials", 2)
    assert search(f"# The same.\n{RATES}", "--n_trials", 3, "--log_level", 2).code == 0
    assert "differs in the search space," in search(RATES.replace("1e-1", "1e-2")).err
    assert "differs in --epochs," in search(RATES, "--epochs", 3).err
    assert "differs in --objective," in search(RATES, "--objective", "loss").err
    record_file = tmp_path / "search" / "search.json"
    for text, complaint in {'{"format_version": 2}': "newer", '{"format_version": 1': "damaged"}.items():
        record_file.write_text(text)
        assert complaint in search(RATES).err
    record_file.unlink()
    assert "folder of its own" in search(RATES).err
    assert len(formula.calls) == 3


def test_the_users_files_in_a_search_folder_are_kept(search, formula, tmp_path):
    folder = tmp_path / "search"
    folder.mkdir()
    (folder / "features.sqlite").write_text("mine")
    formula.failure = lambda config: "No GPU is usable."
    assert search(RATES, "--n_trials", 1, "--feature_cache", folder / "features").code == 2
    (folder / "trial-001" / "notes.txt").write_text("mine")
    formula.failure = lambda config: ""
    assert search(RATES, "--n_trials", 2, "--feature_cache", folder / "features").code == 0
    assert [path.read_text() for path in folder.glob("failed-*/trial-001/notes.txt")] == ["mine"]
    assert (folder / "features.sqlite").read_text() == "mine"

    edited = (folder / "best.yaml").read_text() + "# My notes.\n"
    (folder / "best.yaml").write_text(edited)
    for trial in folder.glob("trial-*"):
        (trial / "embeddings.npz").write_text("mine")
    result = search(RATES, "--n_trials", 5)
    assert (folder / "best.yaml").read_text() == edited
    assert f"--config {folder / 'best-2.yaml'}" in result.out
    assert Config.of(config=folder / "best-2.yaml").training.epochs == 9
    assert len(list(folder.glob("*/embeddings.npz"))) == 2


def test_search_of_the_last_release_resumes_with_the_points_that_its_seed_gave(search, formula, tmp_path):
    folder, flags = tmp_path / "search", (RATES, "--algorithm", "hyperband", "--normalize_text")
    formula.killed_at = 14
    search(*flags, "--drop_source_layers", 1)
    # That release kept no record of its writes, and took its digest from the normalised transcripts.
    # Its finetune recipe had the 1, where there is now auto.
    for path in folder.rglob(files.RECORD_FILE):
        path.unlink()
    record = json.loads((folder / "search.json").read_text())
    del record["clips_as_written"]
    record["identity"]["the clips"] = "0123456789abcdef"
    (folder / "search.json").write_text(json.dumps(record))
    formula.killed_at = None
    assert search(*flags, "--drop_source_layers", "auto").code == 0
    assert [config.transfer.drop_source_layers for config in formula.calls] == [1] * 23
    assert [path.name for path in folder.glob("best*")] == ["best.yaml"]
    assert [trial["point"]["learning_rate"] for trial in trials_in(folder)[:3]] == [9.09e-05, 0.00464, 0.0279]


def test_one_cause_stops_the_search_until_it_is_put_right(search, formula, tmp_path):
    formula.failure = lambda config: f"No GPU is usable, says trial {len(formula.calls)}."
    result = search(RATES, "--n_trials", 5)
    assert (result.code, len(formula.calls)) == (2, 3)
    assert "failed for one cause" in result.err and result.err.endswith("No GPU is usable, says trial 3.\n")
    formula.failure = lambda config: "Memory ran out." * (len(formula.calls) != 4)
    result = search(RATES, "--n_trials", 9)
    assert (result.code, result.out.count("failed: Memory ran out")) == (0, 8)
    assert trials_in(tmp_path / "search")[0]["results"]


def test_result_is_the_best_model_within_the_epochs_asked_for():
    def event(kind, epoch, wer, loss):
        times = {"train_seconds": 1, "validation_seconds": 1}
        return {"event": kind, "epoch": epoch, "dev_wer": wer, "dev_cer": wer, "dev_loss": loss, **times}

    record = [event("epoch", 1, 1, 9), event("epoch", 2, 1, 8), event("epoch", 3, 0.1, None), event("epoch", 4, 0.5, 7)]
    assert result_of(record, 1, None, "wer").wer == 0.5
    record.append(event("average", 4, 0.4, 7))
    assert result_of(record, 1, None, "wer").wer == 0.4
    assert result_of(record, 0.5, 2, "wer").loss == 8


# Real trials


@pytest.mark.slow
def test_paused_trial_is_saved_within_the_schedule_of_its_whole_run(data, tmp_path):
    flags = {name[2:]: value for name, value in zip(data[::2], data[1::2], strict=True)}
    options = Config.of(**flags, epochs=2000, lr_schedule="cosine", limit_train=2, limit_dev=1).given
    folder = tmp_path / "trial"
    folder.mkdir()
    (folder / process.OPTIONS_FILE).write_text(
        trial_options.to_yaml(trial_options.for_trial(options, folder, tmp_path / "cache"))
    )
    outputs = []
    assert process.train(folder, 2, lambda _, output: outputs.append(output)) == ""
    assert 2 <= stored(folder).progress["epoch"] < 2000
    assert events(folder)[1]["learning_rate"] == pytest.approx(0.001, rel=1e-3)
    assert not events(folder, "stop") and not (folder / "finished.json").exists()
    assert "SIGTERM" not in outputs[-1]


@pytest.mark.slow
def test_killed_search_leaves_no_process_and_resumes_to_a_best_yaml_that_trains(cli, data, tmp_path):
    folder, space = tmp_path / "search", write_space(tmp_path, "freeze_source_layers: [0, 1]")  # 1 needs a source
    flags = (*data, "--epochs", 2, "--search_space", space, "--checkpoint_dir", folder, "--objective", "loss")
    with subprocess.Popen(script("tune", *flags), stderr=subprocess.DEVNULL) as parent:
        while parent.poll() is None and not list(folder.glob("*/train.log")):
            time.sleep(0.05)
        while not (children := psutil.Process(parent.pid).children()):
            time.sleep(0.05)
        parent.kill()
    deadline = time.monotonic() + 60
    while any(map(is_alive, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not list(folder.glob("*/metrics.jsonl")), "the trial went on by itself"

    result = cli("tune", *flags)
    assert result.code == 0
    assert "failed: --freeze_source_layers needs a model to start from" in result.out
    (trial,) = (each for each in trials_in(folder) if each["results"])
    assert cli("train", "--config", folder / "best.yaml", "--checkpoint_dir", tmp_path / "final").code == 0
    assert min(each["dev_loss"] for each in events(tmp_path / "final")) == pytest.approx(trial["results"][0]["loss"])


def is_alive(child):
    try:
        return child.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
