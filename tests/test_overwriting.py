"""Commands lose nobody's work, and say nothing to the terminal but text."""

import json
import os
import shutil

import pytest

from corpora import TINY, make_csv
from deepspeech_tf import files
from deepspeech_tf.cli.main import main


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    clips = make_csv(folder / "clips.csv", 2)
    for seed, name in enumerate(("run", "other")):
        flags = ("--train_files", clips, "--checkpoint_dir", folder / name, "--epochs", 0, "--random_seed", seed, *TINY)
        assert main(["train", *map(str, flags)]) == 0
    return folder


@pytest.fixture(autouse=True)
def here(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("flag", ["--test_output_file", "--skipped_clips_file"])
@pytest.mark.parametrize("name", ["clips.csv", "link.csv", "run/../clips.csv", "train-000.opus", "c.yaml", "flags"])
def test_an_output_that_is_an_input_is_refused(cli, here, flag, name):
    os.symlink("clips.csv", "link.csv")
    (here / "c.yaml").write_text("test_files: clips.csv\n")
    (here / "flags").write_text("--config=c.yaml\n")
    before = contents(here)
    result = cli("evaluate", "--checkpoint_dir", "run", "--flagfile", "flags", flag, name)
    assert (result.code, "is an input" in result.err, result.out, contents(here)) == (2, True, "", before)


def test_results_replace_only_earlier_results(cli, here):
    def evaluate(run, output, *flags):
        return cli(
            "evaluate", "--checkpoint_dir", run, "--test_files", "clips.csv", "--test_output_file", output, *flags
        )

    assert evaluate("run", "results.json").code == 0
    first = (here / "results.json").read_text()
    assert evaluate("other", "results.json").code == 0
    assert (here / "results.json").read_text() != first
    before = contents(here)
    for name in ("run/alphabet.txt", "run/metrics.jsonl", next(here.glob("run/*.npz"))):
        assert evaluate("run", name).code == 2
    assert "both name" in evaluate("run", "new", "--skipped_clips_file", "new").err
    assert contents(here) == before


def test_a_report_replaces_only_our_unchanged_report(cli, here):
    (here / "mine.html").write_text("<!doctype html><p>My notes")
    assert [cli("report", *runs, "--output", "page.html").code for runs in (["run"], ["run", "other"])] == [0, 0]
    assert cli("report", "run").code == 0
    with open("page.html", "a") as page:
        page.write("<p>My notes")
    shutil.copy("page.html", "copy.html")
    before = contents(here)
    for name in ("mine.html", "page.html", "copy.html", "run/config.yaml", "run/metrics.jsonl"):
        assert cli("report", "run", "--output", name).code == 2
    assert contents(here) == before


def export(cli, run, *flags):
    result = cli("export", "--checkpoint_dir", run, "--export_dir", "out", *flags)
    assert result.code == 0, result.err
    return result


@pytest.mark.slow
def test_an_export_of_another_model_keeps_the_first(cli, here):
    export(cli, "run", "--export_zip")
    export(cli, "run", "--export_zip", "--export_license", "CC0-1.0")
    assert not list(here.glob("out/earlier*"))
    first, archive = contents(here / "out"), (here / "out.zip").read_bytes()
    assert "kept in out/earlier-export-1" in export(cli, "other", "--export_zip").err
    kept = contents(here / "out" / "earlier-export-1")
    assert {str(name): data for name, data in kept.items()} == {"out.zip": archive} | {
        str(name): data for name, data in first.items()
    }
    assert (here / "out" / "output_graph.tflite").read_bytes() not in first.values()


def test_an_export_that_was_edited_or_has_no_record_is_kept(cli, here):
    model = here / "out" / "output_graph.tflite"
    export(cli, "run", "--noexport_savedmodel")
    edited = model.read_bytes() + b"metadata"
    model.write_bytes(edited)
    export(cli, "run", "--noexport_savedmodel")
    assert (here / "out" / "earlier-export-1" / model.name).read_bytes() == edited
    released = model.read_bytes()
    (here / "out" / files.RECORD_FILE).unlink()
    export(cli, "other", "--noexport_savedmodel")
    assert (here / "out" / "earlier-export-2" / model.name).read_bytes() == released


def test_control_characters_in_names_never_reach_the_terminal(cli, here):
    name = "a\x1b]0;title\x07\x9b2J.opus"
    shutil.copy("train-000.opus", name)
    (here / "odd.csv").write_text(f"wav_filename,transcript\n{name},the\ngone{name},the\n")
    tested = cli("evaluate", "--checkpoint_dir", "run", "--test_files", "odd.csv", "--max_skipped_share", 1)
    transcribed = cli("transcribe", "--checkpoint_dir", "run", "--output_format", "json", name)
    for text in (tested.out, tested.err, transcribed.out):
        assert "a\\u001b]0;title" in text and not set(text) & set("\x1b\x07\x9b")
    assert name in json.loads(transcribed.out).values()


def test_a_recipe_raises_no_warning_about_its_own_settings(cli):
    flags = ("--config", "small-corpus", "--train_files", "clips.csv", "--checkpoint_dir", "new", "--epochs", 0)
    result = cli("train", *flags, "--blocks", 1, "--channels", 8)
    assert (result.code, "Warning" in result.err, "clients" in result.err) == (0, False, False), result.err
    assert (
        "No effect without --dev_files: --average_best." in cli("train", *flags, "--average_best", 2, "--blocks", 1).err
    )
