"""The two promises: what was written against a release keeps working, and what it stored still opens."""

import json
import shutil
from pathlib import Path

import pytest

from corpora import events
from deepspeech_tf import api
from deepspeech_tf.config.load import Config
from released import record

STORED = sorted(path.parent.name for path in record.HERE.glob("*/expected.json"))


def test_every_released_flag_name_and_key_is_still_there_and_every_new_one_is_pinned():
    pinned, present = set(json.loads((record.HERE / "interface.json").read_text())), set(record.interface())
    assert pinned - present == set()
    assert present - pinned == set(), "Pin these with: python tests/released/record.py interface"


def test_every_checkpoint_format_has_a_stored_run():
    from deepspeech_tf.checkpoints.archive import FORMAT_VERSION

    assert [f"format-{number + 1}" for number in range(FORMAT_VERSION)] == STORED


@pytest.mark.parametrize("name", STORED)
def test_stored_run_opens_whole_and_resumes_to_the_same_losses(cli, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Path(shutil.copytree(record.HERE / name / "run", "run"))
    expected, corpus = json.loads((record.HERE / name / "expected.json").read_text()), record.write_corpus()

    for clip in api.evaluate(run, "corpus/dev.csv", scorer_path=run / "lm.scorer", beam_width=8)[0].clips:
        text, loss = expected["best"][Path(clip.wav_filename).name]
        assert (clip.res, clip.loss) == (text, pytest.approx(loss, rel=1e-4))
    assert Config.of(config=run / "config.yaml").training.train_batch_size == 2
    assert cli("report", run).code == 0

    result = cli("train", *corpus, *expected["flags"], "--summary_dir", "summaries")
    assert (result.code, "2 batches into epoch 2" in result.err, "starts again" in result.err) == (0, True, False), (
        result.err
    )
    assert [epoch["train_loss"] for epoch in events(run)] == pytest.approx(expected["train_losses"], rel=1e-3)
    for event, keys in expected["keys"].items():
        assert set(keys) <= events(run, event)[-1].keys()
