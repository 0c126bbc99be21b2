import shutil

import numpy as np
import pytest

from corpora import TINY, events, make_csv, stored
from deepspeech_tf.cli.main import main
from deepspeech_tf.data.alphabet import ENGLISH, Alphabet
from helpers import DATA, ORIGINAL, needs_shared

LAYERS = ["layer_1", "layer_2", "layer_3", "lstm", "layer_5", "layer_6"]
RUSSIAN = ("--alphabet_config_path", DATA / "ru" / "alphabet.txt")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("english")
    flags = ("--train_files", make_csv(folder / "en.csv", 8), "--alphabet_config_path", DATA / "alphabet.txt", *TINY)
    words = (
        "train",
        *flags,
        "--layer_norm",
        "--epochs",
        1,
        "--learning_rate",
        0.01,
        "--checkpoint_dir",
        folder / "run",
    )
    assert main([str(word) for word in words]) == 0
    return folder / "run"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def tune(cli, tmp_path, source, out):
    csv = make_csv(tmp_path / "ru.csv", 4, "ru")
    folders = ("--load_checkpoint_dir", source, "--save_checkpoint_dir", out)
    return lambda *flags: cli("train", "--train_files", csv, "--train_batch_size", 4, "--epochs", 1, *folders, *flags)


def same_layers(one, other):
    a, b = stored(one).model.weights, stored(other).model.weights
    return [layer for layer in LAYERS if all(np.array_equal(a[n], b[n]) for n in a if n.startswith(layer))]


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("drop", [1, 3, 5])
def test_the_top_layers_start_fresh_and_the_table_says_so(tune, source, out, drop):
    result = tune(*RUSSIAN, "--drop_source_layers", drop, "--epochs", 0)
    assert same_layers(source, out) == LAYERS[:-drop]
    rows = [line.split() for line in result.err.splitlines() if line.split()[0] in LAYERS]
    assert [row[2] for row in rows] == ["copied"] * (6 - drop) + ["fresh"] * drop


@pytest.mark.slow
def test_layers_are_dropped_once_and_the_new_model_is_tested(tune, cli, source, out, tmp_path):
    before = contents(source)
    flags = (*RUSSIAN, "--drop_source_layers", 2, "--test_files", tmp_path / "ru.csv")
    assert f"Loaded {out}" in tune(*flags).err
    again = tune(*flags)
    assert "not dropped again" in again.err
    assert [(epoch["step"], epoch["learning_rate"]) for epoch in events(out)] == [(1, 0.001), (2, 0.001)]
    assert stored(out).optimizer["layer_1/bias/updates"] == 2
    assert cli("evaluate", "--checkpoint_dir", out, *flags).out == again.out
    assert contents(source) == before


@pytest.mark.slow
def test_frozen_layers_thaw_after_freeze_epochs(tune, source, out):
    flags = (*RUSSIAN, "--drop_source_layers", 1, "--freeze_source_layers", 3, "--freeze_epochs", 2)
    assert "frozen until epoch 2 ends" in tune(*flags).err
    assert same_layers(source, out) == LAYERS[:3]
    assert "layer_1, layer_2, layer_3 train too" in tune(*flags, "--epochs", 2).err
    assert same_layers(source, out) == []
    assert [stored(out).optimizer[f"{layer}/bias/updates"] for layer in ("layer_1", "lstm")] == [1, 3]


@pytest.mark.slow
def test_resuming_unfrozen_makes_the_missing_optimiser_state(tune):
    tune(*RUSSIAN, "--drop_source_layers", 1, "--freeze_source_layers", 1)
    assert "optimiser state starts afresh" in tune(*RUSSIAN).err


def test_shared_labels_keep_their_columns(tune, source, out, tmp_path):
    labels = ("b", *sorted(set((DATA / "ru" / "alphabet.txt").read_text()) & set(map(chr, range(1072, 1106)))), " ")
    (tmp_path / "mixed.txt").write_text(Alphabet(labels).to_text())
    tune(
        "--alphabet_config_path", tmp_path / "mixed.txt", "--drop_source_layers=1", "--keep_shared_labels", "--epochs=0"
    )
    for name in ("layer_6/kernel", "layer_6/bias"):
        old, new = stored(source).model.weights[name], stored(out).model.weights[name]
        assert np.array_equal(new[..., [0, -2, -1]], old[..., [2, 0, 28]])
        assert not np.isin(new[..., 1], old).any()


def test_new_alphabet_without_dropping_shows_the_difference_and_the_flag(tune, tmp_path):
    result = tune(*RUSSIAN)
    assert (result.code, "--drop_source_layers 1" in result.err, "а б в" in result.err) == (2, True, True)
    (tmp_path / "reversed.txt").write_text(Alphabet(ENGLISH.labels[::-1]).to_text())
    assert "their order differs" in tune("--alphabet_config_path", tmp_path / "reversed.txt").err


def test_without_an_alphabet_a_new_language_gets_one_from_the_data(tune, out):
    assert "built from the data" in tune("--drop_source_layers", 1, "--epochs", 0).err
    assert "а" in stored(out).model.alphabet.labels


def test_the_finetune_recipe_drops_the_output_layer_only_for_a_new_alphabet(cli, source, out, tmp_path):
    recipe = ("--config", "finetune", "--epochs", 0)
    english = ("--train_files", make_csv(tmp_path / "more.csv", 2, start=8))
    for name, flags, kept in (
        ("same", english, LAYERS),
        ("typed", (*english, "--alphabet_config_path", DATA / "alphabet.txt"), LAYERS),
        ("asked", (*english, "--drop_source_layers", 1), LAYERS[:-1]),
        ("new", ("--train_files", make_csv(tmp_path / "ru.csv", 2, "ru")), LAYERS[:-1]),
    ):
        folders = ("--load_checkpoint_dir", source, "--save_checkpoint_dir", out / name)
        assert cli("train", *recipe, *flags, *folders).code == 0
        assert same_layers(source, out / name) == kept
    assert cli("train", "--config", out / "same" / "config.yaml").code == 0


def test_a_transfer_that_would_quietly_not_happen_is_an_error(tune, source, out, tmp_path):
    flags = (*RUSSIAN, "--drop_source_layers", 1, "--epochs", 0)
    other = shutil.copytree(source, tmp_path / "other")
    assert (
        "new --save_checkpoint_dir" in tune(*flags, "--load_checkpoint_dir", other, "--save_checkpoint_dir", other).err
    )
    assert "needs a model to start from" in tune(*flags, "--load_checkpoint_dir", out).err
    assert "Freeze at most 4" in tune(*flags, "--drop_source_layers", 2, "--freeze_source_layers", 5).err
    assert tune(*flags).code == 0
    assert f"holds a run that began from {source}" in tune(*flags, "--load_checkpoint_dir", other).err
    assert "began with 1 layer dropped" in tune(*flags, "--drop_source_layers", 2).err


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("name", ["checkpoint_plain", "checkpoint_cudnn_form", "output_graph.tflite"])
def test_fine_tuning_from_deepspeechs_own_files(tune, out, name, tmp_path):
    flags = ("--drop_source_layers", 1, "--keep_shared_labels", "--test_files", tmp_path / "ru.csv", "--train_cudnn=0")
    result = tune(*RUSSIAN, *flags, "--load_checkpoint_dir", ORIGINAL / name)
    assert (result.code, stored(out).model.settings["n_hidden"]) == (0, 100)
    assert ("assumed to be DeepSpeech's English" in result.err) == name.startswith("checkpoint")


@pytest.mark.slow
def test_the_flags_or_config_of_a_transfer_evaluate_its_result(tune, cli, source, out, tmp_path):
    tune(*RUSSIAN, "--drop_source_layers", 1)
    test = ("evaluate", "--test_files", tmp_path / "ru.csv")
    assert f"Loaded {out}" in cli(*test, "--load_checkpoint_dir", source, "--save_checkpoint_dir", out).err
    copy = shutil.copytree(out, tmp_path / "elsewhere" / "copy")
    assert f"Loaded {copy}" in cli(*test, "--config", out / "config.yaml", "--checkpoint_dir", copy).err
    assert cli("train", "--config", out / "config.yaml", "--checkpoint_dir", tmp_path / "second").code == 0
    assert (len(events(out)), len(events(tmp_path / "second"))) == (1, 1)


@pytest.mark.slow
def test_freeze_epochs_count_from_when_they_are_asked_for(tune):
    tune(*RUSSIAN, "--drop_source_layers", 1)
    assert "Frozen: layer_1." in tune("--freeze_source_layers", 1, "--freeze_epochs", 1).err
