import json
import math
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.config.load import Config
from deepspeech_tf.tools.report.differences import marked
from deepspeech_tf.tools.report.page import write_report

SCRIPT = '"><script>alert(1)</script><img src=x onerror=alert(1)>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.pieces = [], []
        self.feed(re.sub("<style>.*?</style>", "", path.read_text(encoding="utf-8"), flags=re.DOTALL))
        self.text = "|".join(self.pieces)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)

    def all(self, name):
        return [attributes for found, attributes in self.elements if found == name]


def record(folder, losses=(90.0, 40.0, 30.0), dev=(80.0, 50.0, 60.0), ended=True, words="открой окно", **options):
    """A run's record, written as training writes it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / runlog.CONFIG_FILE).write_text(Config.of(**options).to_yaml(), encoding="utf-8")
    start = {"last_epoch": 3, "devices": ["CPU:0"], "versions": {"keras": "3.16.0"}, "train_clips": 8}
    runlog.append(folder, "start", epoch=0, step=0, **start)
    for epoch, loss in enumerate(losses, 1):
        entry = {"train_seconds": 9.0, "input_wait_seconds": 2.0, "audio_seconds_per_second": 250.0}
        if dev:
            now = dev[epoch - 1]
            entry |= {"dev_loss": now, "dev_wer": now / 100, "dev_cer": now / 400, "validation_seconds": 1.0}
            entry["best"] = now == min(dev[:epoch])
        runlog.append(folder, "epoch", epoch=epoch, step=epoch * 4, train_loss=loss, **entry)
    if ended:
        runlog.append(folder, "stop", epoch=3, step=12, reason="reached --epochs", hint="Use --feature_cache.")
        clip = {"wav_filename": f"{words}.wav", "src": words, "res": "открой акно", "wer": 0.5, "cer": 0.09}
        runlog.append(folder, "test", file="test.csv", clips=1, wer=0.4321, cer=0.1, loss=9.0, worst=[clip])
    return folder


def page_of(*folders):
    write_report(folders, output := folders[0] / "page.html")
    return Page(output)


def test_a_run_shows_its_results_time_devices_and_options(cli, tmp_path):
    result = cli("report", record(tmp_path, n_hidden=64))
    assert result.out == f"{tmp_path / 'report.html'}\n"
    text = Page(tmp_path / "report.html").text
    assert "Test WER|43.2%" in text
    assert "Dev WER|50.0%|CER 12.5%, epoch 2" in text
    assert "computing |70.0%" in text
    assert "waiting for input |20.0%" in text
    assert "Use --feature_cache." in text
    assert "keras|3.16.0" in text
    assert "defaults.|n_hidden|64|All " in text


def test_curves_are_drawn_to_scale(tmp_path):
    page = page_of(record(tmp_path, losses=(100.0, 50.0, 0.0), dev=()))
    heights = [float(point.split(",")[1]) for point in page.all("polyline")[0]["points"].split()]
    labels = dict(zip(page.text.split("mean per clip|")[1].split("|"), page.all("text")[:6], strict=False))
    assert heights[0] == float(labels["100"]["y"]) - 4
    assert heights[2] == float(labels["0"]["y"]) - 4
    assert heights[1] == pytest.approx((heights[0] + heights[2]) / 2)


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    folder = record(tmp_path / "<img src=x>", words=SCRIPT, scorer_path=SCRIPT)
    runlog.append(folder, "start", warnings=[SCRIPT], devices=[SCRIPT], versions={SCRIPT: SCRIPT}, source=SCRIPT)
    runlog.append(folder, "test", file=SCRIPT, decoder=SCRIPT, checkpoint=SCRIPT)
    for page in (page_of(folder), page_of(folder, record(tmp_path / "other"))):
        assert SCRIPT in page.text
        assert not {"script", "img", "link", "iframe"} & {name for name, _ in page.elements}
        assert not {"src", "href", "onerror"} & {key for _, attributes in page.elements for key in attributes}
    assert not re.search(r"url\(|@import|https?:", (folder / "page.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("reference", "heard", "expected"),
    [
        ("открой окно", "открой акно", ("открой <del><b>о</b>кно</del>", "открой <ins><b>а</b>кно</ins>")),
        ("a big cat", "a cat", ("a <del><b>big</b></del> cat", "a cat")),
        ("no one", "noone", ("<del>no<b> </b>one</del>", "<ins>noone</ins>")),
        ("काम", "किम", ("<del><b>का</b>म</del>", "<ins><b>कि</b>म</ins>")),
        ("<b>", "", ("<del><b>&lt;b&gt;</b></del>", "")),
    ],
)
def test_wrong_words_and_their_letters_are_marked(reference, heard, expected):
    assert marked(reference, heard) == expected


@given(st.text("ab \u0301", max_size=20), st.text("ab \u0301", max_size=20))
def test_marking_changes_no_word(reference, heard):
    assert [re.sub("<.*?>", "", side).split() for side in marked(reference, heard)] == [
        reference.split(),
        heard.split(),
    ]


def test_runs_are_compared_under_names_that_differ(cli, tmp_path):
    one = record(tmp_path / "a/out", learning_rate=0.01, dev_files="a.csv")
    other = record(tmp_path / "b/out", ended=False, dev_files="b.csv")
    assert cli("report", one, other, "--output", tmp_path / "new/both.html").code == 0
    text = Page(tmp_path / "new/both.html").text
    assert "b/out|Unfinished" in text
    assert "a/out, dev, epoch 3: 60" in text
    differing = text.split("differ between the runs.")[1].split("All ")[0]
    assert "learning_rate|0.01|0.001" in differing
    assert "n_hidden" not in differing
    assert "different dev files" in text


def test_a_run_killed_while_writing_its_second_epoch(cli, tmp_path):
    with (record(tmp_path, losses=[90.0], dev=(), ended=False) / runlog.METRICS_FILE).open("a") as file:
        file.write('{"event": "epo')
    assert "line 3 is cut short" in cli("report", tmp_path).err
    page = Page(tmp_path / "report.html")
    for words in ("Unfinished", "1 of 3", "train, epoch 1: 90", "--dev_files adds", "train with --test_files"):
        assert words in page.text


def test_a_test_is_no_headline_once_training_has_gone_on(tmp_path):
    runlog.append(record(tmp_path), "start", epoch=3, step=12, last_epoch=6, devices=["GPU:0"])
    runlog.append(tmp_path, "epoch", epoch=4, step=16, train_loss=20.0)
    text = page_of(tmp_path).text
    assert "Test WER" not in text
    assert "Tested before the latest epochs" in text
    assert "CPU:0, then GPU:0" in text


def test_a_loss_that_is_not_finite_breaks_the_line_and_is_pointed_out(tmp_path):
    page = page_of(record(tmp_path, losses=(9.0, 8.0, math.nan, 7.0, 6.0), dev=()))
    assert [len(line["points"].split()) for line in page.all("polyline")] == [2, 2, 5]  # the last is speed
    assert "not finite in 1 epoch" in page.text


KEYS = [
    "epoch", "step", "last_epoch", "train_loss", "dev_loss", "dev_wer", "dev_cer", "best", "train_seconds", "seconds",
    "sets", "role", "file", "source", "notes", "warnings", "hint", "worst", "wav_filename", "src", "res", "wer", "cer",
    "trained_on", "has_words", "checkpoint", "versions", "train_clips",
]  # fmt: skip
SCALARS = st.none() | st.floats() | st.integers() | st.booleans() | st.sampled_from(["", "x", "\udc80"])
VALUES = SCALARS | st.lists(SCALARS | st.dictionaries(st.sampled_from(KEYS), SCALARS, max_size=3), max_size=2)
ENTRIES = st.fixed_dictionaries(
    {"event": st.sampled_from(["start", "epoch", "epoch", "phases", "stop", "test"])},
    optional=dict.fromkeys(KEYS, st.floats(0, 100) | VALUES),
)


@settings(max_examples=40)
@given(st.lists(ENTRIES, max_size=4), st.integers(1, 2))
def test_any_record_gives_a_page_with_finite_coordinates(tmp_path_factory, entries, copies):
    folder = tmp_path_factory.mktemp("run")
    (folder / runlog.METRICS_FILE).write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    for dot in page_of(*[folder] * copies).all("circle"):
        assert 0 <= float(dot["cx"]) <= 500
        assert 0 <= float(dot["cy"]) <= 230


@pytest.mark.parametrize("home", ["/home/mwangi", "/scratch/mwangi w, jr", "C:\\Users\\mwangi"])
def test_the_page_holds_no_folder_and_no_users_name(tmp_path, home):
    data = f"{home}/my corpus"
    options = {
        "train_files": [f"{data}/a.csv"],
        "checkpoint_dir": f"{data}/run",
        "augment": [f"overlay[source={data}/n]"],
    }
    (record(tmp_path) / runlog.CONFIG_FILE).write_text(json.dumps(options))
    runlog.append(tmp_path, "start", source=f"{data}/english", warnings=[f"See {data}/log.txt. And/or {data}/b.txt."])
    for name in ("one", "two"):
        test = {
            "file": f"{data}/{name}/test.csv",
            "checkpoint": f"{data}/run/best.npz (epoch 2)",
            "decoder": f"beam search with {data}/lm.scorer (alpha 1)",
            "notes": [f"Every result on {data}/{name}/test.csv is empty."],
            "worst": [{"wav_filename": f"{data}/7.wav", "src": "/a/b/ c", "res": ""}],
        }
        runlog.append(tmp_path, "test", **test)
    text = page_of(tmp_path).text
    assert not re.search("mwangi|corpus", (tmp_path / "page.html").read_text())
    for words in ("on two/test.csv is", "|7.wav|", "with lm.scorer (", "See log.txt. And/or b.txt.", "/a/b/ c", "=n]"):
        assert words in text


def test_rates_above_one_text_without_spaces_and_flattery_show_as_they_are(tmp_path):
    folder = record(tmp_path, dev=(250.0, 107.6, 120.0))
    runlog.append(folder, "test", file="zh.csv", wer=1.0, cer=0.044, has_words=False, seen_by_scorer=3)
    text = page_of(folder).text
    assert "Test CER, seen by the scorer|4.4%|WER 100.0%" in text
    assert ("Dev WER|107.6%" in text, "|250%|" in text) == (True, True)


def test_wrong_paths_get_advice_and_lose_nothing(cli, tmp_path):
    result = cli("report", tmp_path)
    assert (result.code, "holds no metrics.jsonl" in result.err) == (2, True)
    metrics = record(tmp_path) / runlog.METRICS_FILE
    before = metrics.read_bytes()
    result = cli("report", metrics, "--output", metrics)
    assert (result.code, "it is kept" in result.err) == (2, True)
    assert metrics.read_bytes() == before
