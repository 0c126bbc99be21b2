"""The scorer that `train` keeps, through the commands."""

import re
import shutil
import zipfile

import pytest

from corpora import TINY, make_csv
from deepspeech_tf import api
from helpers import DATA


def test_bad_scorer_text_stops_train_before_it_starts_and_a_tiny_run_gets_no_scorer(cli, tmp_path):
    sets = ("--train_files", make_csv(tmp_path / "t.csv", 4), "--dev_files", make_csv(tmp_path / "d.csv", 16, start=4))
    flags = (*sets, *TINY, "--epochs", 0, "--checkpoint_dir", tmp_path / "run")
    (tmp_path / "bible.txt").write_text("В начале было Слово.", encoding="utf-8")
    for name, message in {"bible.txt": "bible.txt: 4 of 4 words cannot be spelt", "absent": "is not a file"}.items():
        result = cli("train", *flags, "--scorer_text", tmp_path / name)
        assert (result.code, message in result.err) == (2, True), result.err
        assert not list(tmp_path.glob("run/*.npz"))
    result = cli("train", *flags)
    assert (result.code, "does not yet spell well enough" in result.err) == (0, True), result.err
    assert not list(tmp_path.glob("run/*.scorer"))


@pytest.mark.slow
def test_the_runs_scorer_is_used_follows_the_run_and_never_outlives_its_checkpoint(cli, tmp_path):
    dev, test, run = DATA / "en" / "dev.csv", DATA / "en" / "test.csv", tmp_path / "run"
    (tmp_path / "words.txt").write_text("Zebra\nOwl\n")
    flags = (
        "--train_files",
        DATA / "en" / "train.csv",
        "--dev_files",
        dev,
        "--alphabet_config_path",
        DATA / "alphabet.txt",
    )
    flags += ("--n_hidden", 128, "--layer_norm", "--learning_rate", 0.002, "--dropout_rate", 0.1)
    flags += ("--train_batch_size", 16, "--dev_batch_size", 16)
    export = ("--export_dir", tmp_path / "out", "--export_zip", "--export_savedmodel", "false")
    result = cli(
        "train", *flags, "--epochs", 3, "--checkpoint_dir", run, "--scorer_text", tmp_path / "words.txt", *export
    )
    assert (result.code, "Kept the scorer" in result.err) == (0, True), result.err
    assert "run.scorer" in " ".join(zipfile.ZipFile(tmp_path / "out.zip").namelist())

    run = shutil.move(run, tmp_path / "moved")
    [greedy], [spelt] = (api.evaluate(run, test, test_batch_size=16, greedy=each) for each in (True, False))
    assert spelt.wer < 0.75 * greedy.wer and spelt.cer < greedy.cer

    # As if a longer run had been killed after its last checkpoint.
    earlier = (run / "run.scorer").read_bytes()
    assert "--greedy is set" in cli("train", *flags, "--epochs", 1, "--checkpoint_dir", run, "--greedy").err
    assert not (run / "run.scorer").exists()
    (run / "run.scorer").write_bytes(earlier)
    evaluate = ("evaluate", "--checkpoint_dir", run, "--test_files", test, "--limit_test", 2)
    notices = cli(*evaluate).err
    assert "tuned for another checkpoint" in notices and "with greedy decoding" in notices
    result = cli("tune", "--checkpoint_dir", run, "--dev_files", dev, "--n_trials", 4, "--dev_batch_size", 16)
    assert "lm_unknown" in result.out and "Stored in" in result.out
    assert re.search(r"with beam search .* with \S+run.scorer", cli(*evaluate).err)
