"""YAML files and flagfiles, as people type them."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf.cli import train
from deepspeech_tf.errors import UserError

YAML = "epochs: 3\nlearning_rate: 1e-4\nexport_language: no\nearly_stop: no\ncheckpoint_dir: ~/my runs\n"
GIVEN = {
    "epochs": 3,
    "learning_rate": 1e-4,
    "export_language": "no",
    "early_stop": False,
    "checkpoint_dir": os.path.expanduser("~/my runs"),
}
FLAGS = "--epochs=3\n--learning_rate 1e-4\n--export_language=no\n--noearly_stop\n--checkpoint_dir=~/my runs\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def given_by(flag, content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        given = train.COMMAND.parse([flag, str(path)]).given
        return {name: value for name, value in given.items() if name != "config"}

    path = tmp_path_factory.mktemp("options") / "file"
    return given_by


@pytest.mark.parametrize(
    "content",
    [
        YAML.encode("utf-8-sig"),
        YAML.replace("\n", "\r\n").encode("utf-16"),
        YAML.replace(": ", ":\u00a0").replace("early", "\u200bearly"),
        "---\n" + YAML.replace("language: no", "language: &word no").replace("stop: no", "stop: *word"),
    ],
    ids=range(4),
)
def test_yaml_as_people_save_it(read, content):
    assert read("--config", content) == GIVEN


@pytest.mark.parametrize(
    "content",
    [
        FLAGS.replace("\n", "\r\n").encode("utf-16"),
        FLAGS.replace("\n", " \\\n"),
        FLAGS.replace("\n", "  # why\n"),
        FLAGS.replace("~/my runs", '"~/my runs"'),
        FLAGS.replace("=no\n", "=no "),
        FLAGS.replace("\n", ' #don\'t "delete"\n'),
        FLAGS.replace("~/my runs", '"~/my runs"  # why'),
    ],
    ids=range(7),
)
def test_flagfile_as_pasted_from_a_script(read, content):
    assert read("--flagfile", content) == GIVEN


@pytest.mark.parametrize(("typed", "meant"), [('"a # b" # why', "a # b"), ("run #2", "run #2"), ("a#b", "a#b")])
def test_a_hash_that_is_no_comment_stays_in_a_flagfile(read, typed, meant):
    assert read("--flagfile", f"--checkpoint_dir={typed}") == {"checkpoint_dir": meant}


@pytest.mark.parametrize(("flag", "line"), [("--flagfile", "--export_dir=$HOME/a"), ("--config", "export_dir: ${A}")])
def test_a_shell_variable_in_a_path_is_refused(read, flag, line):
    with pytest.raises(UserError, match="only a shell fills in variables"):
        read(flag, line)


def test_a_folder_may_be_named_after_its_flag(read):
    assert read("--flagfile", "--feature_cache feature_cache") == {"feature_cache": "feature_cache"}


def test_yaml_from_a_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, YAML.encode())
    os.close(writer)
    assert train.COMMAND.parse(["--config", f"/dev/fd/{reader}"]).given["epochs"] == 3
    os.close(reader)


def test_a_bare_tilde_is_pointed_out(read, capsys):
    assert read("--config", "checkpoint_dir: ~\n") == {}
    assert "For the home folder, write ~/" in capsys.readouterr().err


def test_a_windows_path_in_double_quotes_is_not_given_a_line_break(read):
    with pytest.raises(UserError, match="line 1: checkpoint_dir holds a line break"):
        read("--config", r'checkpoint_dir: "runs\new"')


PIECES = ["epochs", "dev_files", ": ", "- ", "? ", "&a ", "*a", "!", '"\\UFFFFFFFF"', *"\n\t 1~[]{},\"'|#%\\"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_yaml_gives_options_or_a_user_error(read, content):
    try:
        assert read("--config", content).keys() <= {"epochs", "dev_files"}
    except UserError as error:
        assert "file" in str(error)
