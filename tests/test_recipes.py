"""The recipes that ship in the package. What they reach is measured in benchmarks/."""

import pytest

from corpora import events, make_csv, stored
from deepspeech_tf import recipes
from deepspeech_tf.config import models
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import options_by_name
from deepspeech_tf.data import augment
from deepspeech_tf.errors import UserError


def test_these_are_the_recipes():
    published = {"deepspeech2", "jasper10x5", "jasper5x4", "quartznet15x5"}
    assert set(recipes.names()) == {"pretrained", "small-corpus", "finetune", "an4", *published}


@pytest.mark.parametrize("name", recipes.names())
def test_recipe_is_valid_and_states_only_its_differences(name):
    config, known = Config.of(config=name), options_by_name(Config.sections().values())
    augment.check(config.augmentation, config.features)
    defaults = {**{key: option.default for key, option in known.items()}, **models.model_defaults(config.model.model)}
    assert [key for key, value in config.given.items() if value == defaults[key] or known[key].path] == ["config"]


def test_typed_flags_beat_a_recipe_and_its_rival_options():
    config = Config.of(config="small-corpus", train_batch_size=4, epochs=2)
    assert (config.training.train_batch_size, config.training.train_batch_seconds, config.training.epochs) == (4, 0, 2)


@pytest.mark.slow
def test_train_hours_set_the_epochs_unless_those_are_given(cli, tmp_path):
    flags = ("train", "--train_files", make_csv(tmp_path / "train.csv", 1), "--n_hidden", 4, "--max_to_keep", 1)
    cli(*flags, "--checkpoint_dir", tmp_path / "one", "--train_hours", 9, "--epochs", 1)
    (epoch,) = events(tmp_path / "one")
    result = cli(*flags, "--checkpoint_dir", tmp_path / "more", "--train_hours", 23 * epoch["audio_seconds"] / 3600)
    assert ("a run of 23 epochs" in result.err, len(events(tmp_path / "more"))) == (True, 23)


def test_a_file_beats_the_recipe_of_its_name_but_a_corpus_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "an4").mkdir()
    (tmp_path / "finetune.yaml").write_text("epochs: 7")
    assert Config.of(config="an4").model.model != "deepspeech1"
    assert Config.of(config="finetune.yaml").given.keys() == {"config", "epochs"}
    with pytest.raises(UserError, match="Did you mean small-corpus"):
        Config.of(config="smal-corpus")


@pytest.mark.slow
def test_small_corpus_and_then_finetune_need_no_other_setting_and_give_no_warning(cli, tmp_path):
    def flags(language):
        folder = tmp_path / language
        train, dev = make_csv(folder / "train.csv", 8, language), make_csv(folder / "dev.csv", 2, language, start=8)
        return "--train_files", train, "--dev_files", dev, "--save_checkpoint_dir", folder / "run", "--epochs", 2

    first = cli("train", "--config", "small-corpus", *flags("en"), "--device", "cpu")
    second = cli("train", "--config", "finetune", *flags("ru"), "--load_checkpoint_dir", tmp_path / "en" / "run")
    for result, language in ((first, "en"), (second, "ru")):
        lines = result.err.splitlines()
        warnings = [line for line in lines if line.startswith("Warning") and "too little training" not in line]
        assert (result.code, warnings) == (0, [])
        assert len(events(tmp_path / language / "run", "average")) == 1
    assert "а" in stored(tmp_path / "ru" / "run").model.alphabet.labels
    assert ("--config small-corpus" in first.err, "clients" in first.err) == (False, False)
    forgotten = cli("train", *flags("en"))
    assert (forgotten.code, "was trained with --optimizer, --lr_schedule" in forgotten.err) == (2, True)
