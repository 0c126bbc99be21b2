import base64
import csv
import dataclasses
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from corpora import TINY, make_csv
from deepspeech_tf.cli.main import main
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet
from deepspeech_tf.data.audio.reading import read_audio
from deepspeech_tf.data.manifests.csv import read_csv, write_csv
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.tools.audit import mismatch, output
from deepspeech_tf.tools.audit.suspects import Suspect
from helpers import DATA
from test_confidence import spoken

SAID = "the quick brown fox jumps over"
MARKUP = '=cmd|"<script>document.title=1</script>'


def judged(said, written, alphabet=ENGLISH, pause_after=20):
    silence = np.tile(spoken("", alphabet), (20, 1))
    logits = np.concatenate([silence, spoken(said, alphabet), silence[:pause_after]])
    return mismatch.judge(logits, written, alphabet, frame_s=0.02)


@pytest.mark.parametrize(
    ("said", "written", "pause_after", "reason", "quoted"),
    [
        (SAID, "the quick fox jumps over", 20, mismatch.MISSING, '"brown" is heard at 0.8 s'),
        (SAID, "brown fox jumps over", 20, mismatch.MISSING, '"the quick"'),
        (SAID, "the quick brown lazy dog fox jumps over", 20, mismatch.ADDED, '"lazy dog"'),
        ("the quick brown fox", SAID, 20, mismatch.ADDED, '"jumps over"'),
        ("the quick brown fox", SAID, 0, mismatch.CUT, '"jumps over"'),
        (SAID, "pack my bag with dozens", 20, mismatch.OTHER_TEXT, ""),
    ],
)
def test_each_kind_of_error_is_named_and_outweighs_misheard_letters(said, written, pause_after, reason, quoted):
    found = judged(said, written, pause_after=pause_after)
    assert (found.reason, found.heard) == (reason, said)
    assert quoted in found.detail
    assert found.score > judged("tha quik brawn fax jumbs ovr", SAID).score


def test_wrong_words_count_only_beyond_the_usual_misfit():
    found = judged(SAID, "the quack brawn fax jimps ovar")
    assert mismatch.against_usual(found, usual_misfit=0)[:2] == (found.misfit / 2, "words differ")
    assert mismatch.against_usual(found, usual_misfit=found.misfit) == found


def test_the_right_text_scores_nothing_wherever_its_spaces_are():
    assert judged(SAID, SAID)[:2] == judged(SAID, "thequick brown fox jump s over")[:2] == (0, "")


@pytest.mark.parametrize("alphabet", [BYTES, Alphabet(tuple("今天气很好我们去公园"))])
def test_text_without_spaces_is_judged_by_its_characters(alphabet):
    found = judged("今天气很好去公园", "今天气很好我们去公园", alphabet)
    assert (found.reason, found.detail) == (mismatch.ADDED, '"我们" is written, but not heard')


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    corpus = make_csv(folder / "corpus/train.csv", 6)
    words = ("train", "--train_files", corpus, "--checkpoint_dir", folder / "run", "--epochs", 1, *TINY)
    assert main([str(word) for word in (*words, "--alphabet_config_path", DATA / "alphabet.txt")]) == 0
    return folder / "run"


def test_every_row_is_listed_with_those_that_training_skips_first(run, cli, tmp_path):
    good = read_csv(str(run.parent / "corpus/train.csv"))
    (tmp_path / "broken.wav").write_text("no audio")
    bad = [
        dataclasses.replace(good[0], start=0.1, end=0.2, speaker="=Ann"),
        dataclasses.replace(good[1], path=str(tmp_path / "broken.wav")),
        dataclasses.replace(good[2], path=str(tmp_path / "gone.wav")),
        dataclasses.replace(good[3], transcript=MARKUP),
        dataclasses.replace(good[4], transcript=""),
        dataclasses.replace(good[5], transcript="[unintelligible]"),
    ]
    write_csv(tmp_path / "all.csv", [*good, *bad])
    before, table = contents(run), tmp_path / "suspects.csv"
    flags = ("--train_files", tmp_path / "all.csv", "--output", table, "--fold_epochs", 1)
    result = cli("audit", "--checkpoint_dir", run, *flags)
    assert result.code == 0, result.err
    assert "a copy of the model" in result.err
    assert "the ranking says little" in result.err
    assert contents(run) == before

    rows = rows_of(table)
    reasons = ["audio too short", "audio broken", "audio missing", "unknown characters", "without a transcript"]
    assert [row["reason"] for row in rows[:6]] == [*reasons, "no usable text"]
    assert [rows[0][name] for name in ("start", "end", "speaker", "line")] == ["0.1", "0.2", " =Ann", "8"]
    assert rows[3]["transcript"] == " " + MARKUP
    scores = [float(row["score"]) for row in rows[6:]]
    assert (len(scores), scores) == (6, sorted(scores, reverse=True))
    assert {Path(each.name) for each in read_csv(str(table))} == {Path(each.name) for each in [*good, *bad]}
    page = (tmp_path / "suspects.html").read_text()
    assert (page.count("<audio"), "<script" in page, str(tmp_path) in page) == (10, False, False)


@pytest.mark.parametrize(
    ("name", "taken", "message"),
    [("a.csv", "a.csv", "it is kept"), ("a.csv", "a.html", "it is kept"), ("a.html", "b", "names the CSV")],
)
def test_no_file_of_the_user_is_replaced(run, cli, tmp_path, name, taken, message):
    (tmp_path / taken).write_text("mine")
    corpus = run.parent / "corpus/train.csv"
    result = cli("audit", "--checkpoint_dir", run, "--train_files", corpus, "--output", tmp_path / name)
    assert (result.code, message in result.err) == (2, True), result.err
    assert contents(tmp_path) == {tmp_path / taken: b"mine"}


@pytest.mark.parametrize(
    ("change", "message"), [({"transcript": "Hello!"}, "--normalize_text"), ({"path": "gone.wav"}, "no usable clip")]
)
def test_a_corpus_that_is_wrong_throughout_is_refused_with_the_cause(run, cli, tmp_path, change, message):
    samples = read_csv(str(run.parent / "corpus/train.csv"))
    write_csv(tmp_path / "a.csv", [dataclasses.replace(each, **change) for each in samples])
    result = cli("audit", "--checkpoint_dir", run, "--train_files", tmp_path / "a.csv", "--output", tmp_path / "s.csv")
    assert (result.code, message in result.err) == (2, True), result.err


def tones(text):
    """A language that a tiny network learns in seconds: each letter is a pitch."""
    time = np.arange(1280) / 16000
    sounds = [np.sin(2 * np.pi * 300 * 1.8 ** " abcde".index(each) * time) * np.hanning(1280) for each in text]
    return np.pad(np.concatenate(sounds), 4800) / 4 + np.random.default_rng(0).normal(0, 0.003, 1280 * len(text) + 9600)


@pytest.mark.slow
def test_errors_that_the_model_was_trained_on_head_the_list(cli, tmp_path):
    rng = np.random.default_rng(0)
    said = [[("".join(rng.permutation(list("abcde"))[:4])) for _ in range(3)] for _ in range(48)]
    written = [said[9], said[1][1:], [*said[2], "dabe"], *said[3:]]
    for number, words in enumerate(said):
        soundfile.write(tmp_path / f"{number}.wav", tones(" ".join(words))[: 14000 if number == 3 else None], 16000)
    write_csv(tmp_path / "a.csv", [(tmp_path / f"{number}.wav", " ".join(each)) for number, each in enumerate(written)])
    common = ("--checkpoint_dir", tmp_path / "run", "--train_files", tmp_path / "a.csv")
    model = (
        "--model",
        "quartznet",
        "--blocks",
        1,
        "--sub_blocks",
        1,
        "--channels",
        32,
        "--kernel_size",
        5,
        "--epochs",
        6,
    )
    assert (
        cli("train", *common, *model, "--train_batch_seconds", 7, "--optimizer", "muon", "--learning_rate", 0.02).code
        == 0
    )

    result = cli("audit", *common, "--output", tmp_path / "suspects.csv", "--page_clips", 0, "--fold_epochs", 12)
    assert result.code == 0, result.err
    worst = {row["wav_filename"]: row["reason"] for row in rows_of(tmp_path / "suspects.csv")[:4]}
    assert sorted(worst) == ["./0.wav", "./1.wav", "./2.wav", "./3.wav"], result.err
    assert [worst[f"./{number}.wav"] for number in (1, 2, 3)] == [mismatch.MISSING, mismatch.ADDED, mismatch.CUT]
    assert not (tmp_path / "suspects.html").exists()


@pytest.mark.slow
def test_a_clip_is_heard_by_a_fresh_head_that_never_saw_its_text(cli, tmp_path):
    corpus = make_csv(tmp_path / "corpus/train.csv", 6)
    common = ("--checkpoint_dir", tmp_path / "run", "--train_files", corpus)
    encoder = ("--config", "pretrained", "--load_checkpoint_dir", Path(__file__).with_name("encoders") / "w2v-bert")
    small = ("--head_width", 8, "--head_layers", 1, "--speed_factors", 1, "--precision", "float32")

    def scores():
        assert cli("train", *common, *encoder, *small, "--epochs", 1).code == 0
        result = cli("audit", *common, "--output", tmp_path / "suspects.csv", "--fold_epochs", 10)
        assert (result.code, "a fresh head" in result.err, "Encoding" in result.err) == (0, True, False), result.err
        return {row["line"]: row["score"] for row in rows_of(tmp_path / "suspects.csv")}

    before, (first, *others) = scores(), read_csv(str(corpus))
    write_csv(corpus, [dataclasses.replace(first, transcript=" ".join([first.transcript[:3]] * 9)), *others])
    after = scores()  # the run has now trained on that text too
    # The two clips that share its fold are heard exactly as before. The other three are not.
    assert sum(before[line] == after[line] for line in "34567") == 2


def page_of_three():
    audio = str(DATA / "en/audio/dev-003.opus")
    samples = [
        Sample(audio, "مرحبا بكم في البيت", "a.csv", 2),
        Sample(audio, MARKUP, "a.csv", 3, start=0.3, end=1.3, speaker="<img src=x>"),
        Sample("gone.wav", "hello", "a.csv", 4),
    ]
    judged = [Suspect(each, mismatch.ADDED, "", 20.0, "مرحبا في البيت") for each in samples[:2]]
    return samples, output.page([Suspect(samples[2], "audio missing", "there is no such file")], judged, 10, "")


def test_the_page_holds_just_the_segment():
    samples, page = page_of_three()
    heard = read_audio(base64.b64decode(re.findall(r'base64,([^"]+)', page)[1]), 16000).samples
    heard = heard[1105:]  # MP3's delay
    segment = samples[1].read(16000).samples
    assert len(heard) == pytest.approx(len(segment), abs=600)
    assert np.corrcoef(heard[:15000], segment[:15000])[0, 1] > 0.9


_PLAY = """async audio => {
    await audio.play();
    await new Promise((ended, failed) => { audio.onended = ended; audio.onerror = failed; });
    const bytes = Uint8Array.from(atob(audio.src.split(",")[1]), each => each.charCodeAt(0));
    const sound = await new OfflineAudioContext(1, 1, 16000).decodeAudioData(bytes.buffer);
    return [audio.currentTime, sound.getChannelData(0).reduce((peak, each) => Math.max(peak, Math.abs(each)))];
}"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_browser_plays_the_clips_and_shows_text_as_text(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    samples, html = page_of_three()
    (tmp_path / "page.html").write_text(html, "utf-8")
    with playwright.sync_playwright() as driver:
        page, requests = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        for player, sample in zip(page.locator("audio").all(), samples[:2], strict=True):
            (played_s, peak), original = player.evaluate(_PLAY), sample.read(16000).samples
            assert played_s == pytest.approx(len(original) / 16000, abs=0.15)
            assert peak == pytest.approx(np.abs(original).max(), rel=0.2)
        texts = page.locator("dd")
        assert texts.all_inner_texts()[::2] == [sample.transcript for sample in samples]
        assert texts.evaluate_all("all => all.map(each => getComputedStyle(each).direction)")[::2] == [
            *("rtl", "ltr", "ltr")
        ]
        assert page.locator("del").first.inner_text() == "بكم"
        assert page.locator("script, img").count() == 0
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
