import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf.cli import main, train
from deepspeech_tf.cli.manual import flag_reference
from deepspeech_tf.config.load import Config
from deepspeech_tf.errors import UserError
from helpers import ROOT, script

DEEPSPEECH_FLAGS = """
--train_files a.csv --dev_files b.csv --test_files c.csv --metrics_files d.csv --read_buffer 1MB --feature_cache f
--cache_for_epochs 2 --feature_win_len 32
--feature_win_step 20 --audio_sample_rate 16000 --augment volume[p=0.1,dbfs=-3]
--epochs 1 --dropout_rate 0.1 --dropout_rate2 -1 --dropout_rate3 -1 --dropout_rate4 0 --dropout_rate5 0
--dropout_rate6 -1 --relu_clip 20 --learning_rate 0.1 --beta1 0.9 --beta2 0.99 --epsilon 1e-8 --train_batch_size 1
--dev_batch_size 1 --test_batch_size 1 --inter_op_parallelism_threads 0 --intra_op_parallelism_threads 0
--use_allow_growth --train_cudnn --load_cudnn --automatic_mixed_precision --limit_train 0 --limit_dev 0 --limit_test 0
--reverse_train --reverse_dev --reverse_test --checkpoint_dir c --load_checkpoint_dir l --save_checkpoint_dir s
--checkpoint_secs 1 --max_to_keep 1 --load_train best --load_evaluate last --drop_source_layers 1 --export_dir e
--remove_export --export_tflite --export_zip --export_file_name g --export_batch_size 1 --n_steps 16
--export_beam_width 500 --export_author_id a --export_model_name m --export_model_version 1 --export_contact_info c
--export_license l --export_language en --export_min_ds_version 1 --export_max_ds_version 1 --export_description d
--log_level 1 --show_progressbar --log_placement --report_count 1 --summary_dir s --test_output_file o --n_hidden 8
--layer_norm --random_seed 1 --early_stop --es_epochs 1 --es_min_delta 0.1 --reduce_lr_on_plateau --plateau_epochs 1
--plateau_reduction 0.1 --force_initialize_learning_rate --alphabet_config_path a --bytes_output_mode --scorer_path s
--beam_width 8 --lm_alpha 1 --lm_beta 1 --cutoff_prob 1 --cutoff_top_n 3 --one_shot_infer w --lm_alpha_max 5
--lm_beta_max 5 --n_trials 1
"""


def parsed(*words):
    return train.COMMAND.parse([str(word) for word in words]).config()


def test_every_deepspeech_flag_is_accepted_and_idle_ones_say_why(capsys):
    words = DEEPSPEECH_FLAGS.split()
    assert set(parsed(*words).given) == {word[2:] for word in words if word.startswith("--")}
    assert "--load_cudnn has no effect here: every checkpoint loads" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("--train_cudnn", True),
        ("--train_cudnn True", True),
        ("--train_cudnn false", False),
        ("--train_cudnn 0 --epochs 1", False),
        ("--train_cudnn=False", False),
        ("-train_cudnn", True),
        ("--train_cudnn --notrain_cudnn", False),
    ],
)
def test_booleans_mean_what_they_say(words, value):
    assert parsed(*words.split()).devices.train_cudnn is value


@pytest.mark.parametrize("words", [["a,b,c"], ["a", "b", "c"], ["a", "--train_files", "b,", "c"]])
def test_file_lists_take_commas_or_spaces(words):
    assert parsed("--train_files", *words, "--epochs", 1).data.train_files == ("a", "b", "c")


def test_a_repeated_list_flag_adds_to_the_list_and_replaces_that_of_the_yaml(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("test_files: [x]\n")
    first = ("--test_files", "a", "--gpus", "0", "--keep_characters", ":")
    second = ("--test_files=b", "--gpus", "2", "--keep_characters", "!")
    config = parsed("--config", tmp_path / "c.yaml", *first, *second)
    assert (config.data.test_files, config.devices.gpus, config.text.keep_characters) == (("a", "b"), "0,2", ":!")
    assert not capsys.readouterr().err


def test_a_real_file_may_have_a_comma_or_space_in_its_name(tmp_path):
    path = tmp_path / "my clips, all.csv"
    path.touch()
    assert parsed("--train_files", path).data.train_files == (str(path),)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["—train_cudnn", "True"], "Type --train_cudnn"),
        (["--train_files", "a.csv", "–epochs", "3"], "Type --epochs"),
        (["--train_files", "a.csv", "train_cudnn"], "Did you mean --train_cudnn?"),
        (["--export_der", "out"], "Did you mean --export_dir?"),
        (["--epoch", "1"], "Did you mean --epochs?"),
        (["--n-hidden", "1"], "Did you mean --n_hidden?"),
        (["--epochs", "3", "4"], 'Stray word "4"'),
        (["--early_stop", "maybe"], "true, false or nothing"),
        (["--epochs", "--early_stop"], "--epochs needs a value"),
        (["--epochs\u00a03"], "--epochs 3"),
        (["--dropout_rate", "1.5"], "below 1"),
        (["--train_batch_size", "0"], "at least 1"),
        (["--learning_rate", "0,001"], "with a point"),
        (["--learning_rate", "nan"], "finite"),
        (["--load_train", "lats"], 'Did you mean "last"?'),
        (["--audio_sample_rate", "44100"], "whole number of samples"),
        ([], "nothing to do"),
    ],
)
def test_a_slip_stops_the_run_with_the_right_spelling(cli, words, advice):
    result = cli("train", *words)
    assert result.code == 2
    assert advice in result.err


def test_flags_beat_yaml_which_beats_defaults(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text("epochs: 3\nlearning_rate: 1e-4\nexport_language: no\ndev_files: [a, b]\n", encoding="utf-8-sig")
    config = parsed("--epochs", 75, "--config", path)
    assert (config.training.epochs, config.optimizer.learning_rate, config.model.n_hidden) == (75, 1e-4, 2048)
    assert (config.export.export_language, config.data.dev_files) == ("no", ("a", "b"))


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("epochs: 1\nn_hiden: 3\n", "line 2: n_hiden is not an option. Did you mean n_hidden?"),
        ("epochs: 1\nepochs: 2\n", "line 2: epochs is already set on line 1"),
        ("epochs: -1\n", "line 1: epochs must be at least 0"),
        ("epochs: [1\n", "not valid YAML"),
        ("epochs=1\n", 'expected "name: value"'),
        ("format_version: 2\n", "newer"),
    ],
)
def test_bad_yaml_is_named_by_line(tmp_path, content, advice):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(UserError) as error:
        parsed("--config", tmp_path / "c.yaml")
    assert advice in str(error.value)


def test_saved_config_gives_the_same_options(tmp_path):
    config = parsed("--train_files", tmp_path / "a.csv", "--learning_rate", "1e-5", "--layer_norm", "--lm_beta", -1)
    (tmp_path / "c.yaml").write_text(config.to_yaml())
    again = parsed("--config", tmp_path / "c.yaml")
    assert all(getattr(again, name) == getattr(config, name) for name in Config.sections() if name != "general")


def test_flagfile(tmp_path):
    (tmp_path / "flags").write_text("# a comment\n--epochs=3\n--n_hidden 7\r\n--layer_norm\n")
    config = parsed("--flagfile", tmp_path / "flags", "--epochs", 4)
    assert (config.training.epochs, config.model.n_hidden, config.model.layer_norm) == (4, 7, True)


def test_another_command_names_the_training_flags_that_it_has_no_use_for(cli):
    assert "No effect on evaluate, which has no use for them: --epochs" in cli("evaluate", "--epochs", 3).err


@given(st.lists(st.sampled_from(DEEPSPEECH_FLAGS.split()) | st.text(max_size=8), max_size=6))
def test_any_words_parse_or_give_a_user_error(words):
    try:
        assert isinstance(parsed(*words), Config)
    except UserError as error:
        assert str(error)


@pytest.mark.parametrize("name", main.COMMANDS)
def test_help_works_from_any_folder_without_tensorflow(name, tmp_path):
    python, *rest = script(name, "--help")
    done = subprocess.run([python, "-X", "importtime", *rest], capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "--log_level" in done.stdout
    assert "yaml" in imported
    assert not imported & {"tensorflow", "keras", "numba"}


def test_unknown_command_is_corrected():
    done = subprocess.run([sys.executable, "-m", "deepspeech_tf", "trian"], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 2
    assert "Did you mean train?" in done.stderr


def test_flag_reference_is_current():
    assert (ROOT / "docs" / "flags.md").read_text() == flag_reference(), "run `make docs`"
