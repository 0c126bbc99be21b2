"""A test's details, and the comparison of two."""

import dataclasses
import json
import random
import re

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpora import TINY, demo_rows, events, make_csv
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet
from deepspeech_tf.data.tones import ToneMarks
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference.comparison import compare, paired_counts, read_results
from deepspeech_tf.inference.details import Confusion, detail, format_details
from deepspeech_tf.inference.scoring import Evaluation, score_clip, write_results
from helpers import ROOT
from test_report import SCRIPT, page_of


def scored(*rows, folder="corpus"):
    """Each row is a reference, a result and perhaps a speaker."""
    return [
        dataclasses.replace(score_clip(f"{folder}/{number}.wav", src, res, 1.0), speaker="".join(speaker))
        for number, (src, res, *speaker) in enumerate(rows)
    ]


def counts(rate):
    return rate.substitutions, rate.deletions, rate.insertions, rate.length


def test_counts_are_jiwers():
    rng, words = random.Random(0), ["a", "ab", "bá", "ёж", "tɕʰa˧˥", "ba"]
    references, results = (
        [" ".join(rng.choices(words, k=rng.randint(least, 12))) for _ in range(200)] for least in (1, 0)
    )
    clips = scored(*zip(references, results, strict=True))
    rates = detail(clips, BYTES, True, None).rates
    for key, process in (("wer", jiwer.process_words), ("cer", jiwer.process_characters)):
        theirs = process(references, results)
        length = theirs.hits + theirs.substitutions + theirs.deletions
        assert counts(rates[key]) == (theirs.substitutions, theirs.deletions, theirs.insertions, length)
        assert rates[key].value == getattr(Evaluation("", clips), key) == pytest.approx(getattr(theirs, key))
    assert detail(clips[::-1], BYTES, True, None).rates == rates


def test_speakers_unseen_words_confusions_and_greedy_rates():
    clips = scored(
        ("the cat sat", "the cut sat", "ana"), ("a cat", "a cut too", "bo"), ("dog ran far", "dog far", "ana")
    )
    details = detail(clips, ENGLISH, True, {"cat", "dog"}, greedy_texts=["", "a cat", "dog ran far"])
    assert [counts(details.rates[key]) for key in ("wer", "unseen_words", "greedy_wer")] == [
        (2, 1, 1, 8),
        (2, 0, 0, 3),
        (0, 3, 0, 8),
    ]
    assert [(each.speaker, each.clips, each.wer) for each in details.speakers] == [("bo", 1, 1), ("ana", 2, 2 / 6)]
    assert details.confusions["words"] == [
        Confusion("ran", "", 1),
        Confusion("cat", "cut", 1),
        Confusion("cat", "cut too", 1),
    ]
    assert Confusion("a", "u", 2) in details.confusions["characters"]
    assert "are 37.5% of this text" in format_details(details)
    assert not {"label", "wer_without_tones"} & details.rates.keys()


@pytest.mark.parametrize(
    ("speakers", "said"),
    [
        ("abcdea", "by speaker (5 of them)"),
        ("aaabbb", "by clip, since the set has only 2 speakers"),
        ([*"abcde", ""], "the speaker is missing for 1 clip"),
        ([""] * 6, "name no speakers"),
        ("abc", "at least 5 clips"),
    ],
)
def test_it_says_what_was_resampled(speakers, said):
    assert said in detail(scored(*(("a b", "a", each) for each in speakers)), ENGLISH, True, None).remarks[0]


@pytest.mark.parametrize(
    ("written", "bare", "named"),
    [
        ("ngá obvέ ώ", "nga obvε ω", "έ as ε"),
        ("ọ̀rọ̀ ɛ̃́ ń Á", "ọrọ ɛ̃ n A", "ọ̀ as ọ"),
        ("lǜ mā", "lü ma", "ǜ as ü"),
        ("tiếng việt hỏi mã", "tiêng viêt hoi ma", "ệ as ê"),
        ("tɕʰa˧˥ ꜜma ˥", "tɕʰa ma", "without tone marks leave out ˥ ˧ ꜜ."),
        ("ma⁵⁵ ni3hao3 7", "ma nihao 7", "leave out 3 ⁵."),
        ("น้ำ", "นำ", "◌้"),
        ("été noël ça", "ete noël ça", "accents, which mark tone only in some languages (é as e)"),
        ("ёж мой за́мок", "ёж мой замок", "(а́ as а)"),
    ],
)
def test_tone_marks_go_and_are_named(written, bare, named):
    marks = ToneMarks([written])
    assert marks.remove(written) == bare
    assert named in marks.describe()


@pytest.mark.parametrize(
    "written", ["ёж мой їж ѓ", "čaša śc", "schön", "año", "हिन्दी", "がっこう", "한국어", "route 66"]
)
def test_other_marks_are_no_tones(written):
    assert not ToneMarks([written])


def test_rates_by_label_and_without_tones():
    alphabet = Alphabet((" ", "t", "tɕʰ", "a", "˧˥", "˩"))
    details = detail(scored(("tɕʰa˧˥ ta˩", "ta˧˥ ta˧˥")), alphabet, True, None)
    assert counts(details.rates["label"]) == (2, 0, 0, 6)
    assert Confusion("tɕʰ", "t", 1) in details.confusions["labels"]
    assert (details.rates["wer"].value, details.rates["wer_without_tones"].value) == (1, 0.5)


def model_results(wrong_share, clips=40, folder="corpus", text="one two three four five"):
    rng = random.Random(wrong_share)
    heard = (" ".join("x" if rng.random() < wrong_share else word for word in text.split()) for _ in range(clips))
    return scored(*((text, each, f"s{number % 8}") for number, each in enumerate(heard)), folder=folder)


def stored(path, clips, **facts):
    write_results(str(path), [Evaluation("test.csv", clips, **facts)])
    return path


def test_stored_results_are_compared_wherever_the_corpus_lay(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored("a.json", model_results(0.5))
    stored("b.out", model_results(0.2, folder="/moved")[::-1], seen_by_scorer=3)
    as_deepspeech_wrote = [
        {key: getattr(clip, key) for key in ("wav_filename", "src", "res")} for clip in model_results(0.51)
    ]
    (tmp_path / "c.json").write_text(json.dumps(as_deepspeech_wrote), encoding="utf-16")
    result = cli("evaluate", "--compare", "a.json", "b.out")
    assert (result.code, result.out.count("b.out is better")) == (0, 2)
    assert "b.out: The scorer has seen 3" in result.out
    result = cli("evaluate", "--compare", "c.json", "a.json")
    assert (result.out.count("could be chance"), "by speaker (8 of them)" in result.out) == (2, True)


def test_other_audio_under_the_same_names_is_pointed_out(tmp_path):
    sides = [[dataclasses.replace(clip, audio_id=each) for clip in model_results(0.5)] for each in ("01", "02")]
    results = [read_results(str(stored(tmp_path / f"{at}.json", side))) for at, side in enumerate(sides)]
    assert "The audio differs in 40 clips" in compare(*results)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("a.json fewer.json", "different clips, so they cannot be compared.\n  Only a.json has 2 clips of test.csv"),
        ("fewer.json a.json", "fewer.json left out 2 clips that it was trained on"),
        ("a.json text.json", 'different transcripts for 40 clips, so they cannot be compared. 0.wav is "one two'),
        ("tiny.json tiny.json", "at least 5 clips, and there are 3"),
        ("a.json cut.json", "cut.json, line 3 is cut short"),
        ("a.json", "takes two runs or stored results, and got 1"),
        ("a.json a.json --checkpoint_dir .", "got 3"),
        ("a.json b.json", "b.json does not exist"),
        ("a.json .", "with --test_files"),
        (". . --test_files t.csv --test_output_file r.json", "holds the results of one run"),
    ],
)
def test_what_cannot_be_compared_is_explained(cli, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cut.json").write_text(stored(tmp_path / "a.json", model_results(0.5)).read_text()[:20])
    stored("fewer.json", model_results(0.5, clips=38), left_out=2)
    stored("text.json", model_results(0.5, text="One, two"))
    stored("tiny.json", model_results(0.5, clips=3))
    result = cli("evaluate", "--compare", *words.split())
    assert (result.code, result.out) == (2, "")
    assert cause in result.err


JUNK = st.none() | st.floats() | st.text("a ", max_size=3) | st.just([]) | st.just({"left_out": "x"})
FIELDS = dict.fromkeys(("wav_filename", "src", "res"), st.just("a b") | JUNK)


@given(JUNK | st.lists(JUNK | st.fixed_dictionaries(FIELDS, optional={"set": JUNK, "speaker": JUNK}), max_size=2))
def test_any_json_gives_results_or_a_user_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzz.json"
    path.write_text(json.dumps(content))
    try:
        results = read_results(str(path))
    except UserError as error:
        assert path.name in str(error)
    else:
        assert all(each.wer >= 0 for each in results.sets)


def test_the_report_shows_details_as_text_and_compares_runs(tmp_path):
    def recorded(name, clips):
        (folder := tmp_path / name).mkdir()
        details = dataclasses.asdict(detail(clips, ENGLISH, True, {"two"}))
        test = {"file": "t.csv", "wer": Evaluation("", clips).wer, "paired": dataclasses.asdict(paired_counts(clips))}
        runlog.append(folder, "test", details=details, **test)
        return folder

    odd = recorded("odd", scored(*[("</td><script>", "b", SCRIPT)] * 5))
    page = page_of(recorded("old", model_results(0.5)), recorded("new", model_results(0.2)), odd)
    for expected in ("new is better", "odd and old have no paired test: they were tested on different clips"):
        assert expected in page.text
    for expected in ("95% interval", "Unseen words wrong", "|s7|5|", "Confused words", "|</td><script>|b|5|"):
        assert expected in page.text
    assert not page.all("script")


def test_evaluate_compares_a_run_of_an_earlier_release_with_stored_results(cli, tmp_path):
    run, results = ROOT / "tests/released/format-2/run", tmp_path / "greedy.json"
    flags = ("--checkpoint_dir", run, "--test_files", make_csv(tmp_path / "test.csv", 5, start=11))
    assert "unseen words is unknown" in cli("evaluate", *flags, "--test_output_file", results).out
    result = cli("evaluate", *flags, "--compare", results, "--scorer_path", run / "lm.scorer", "--beam_width", 2)
    assert (result.code, "Paired test on" in result.out) == (0, True), result.err
    greedy_cer = read_results(str(results)).sets[0].cer
    assert re.search(rf"CER, greedy decoding +{greedy_cer:.1%}", result.out)


def test_a_scorer_spells_with_phones(cli, tmp_path):
    alphabet = Alphabet((" ", "t", "tɕʰ", "a", "i", "˧˥", "˩"))
    (tmp_path / "phones.txt").write_text(alphabet.to_text(), encoding="utf-8")
    (tmp_path / "text.txt").write_text("tɕʰa˧˥ ta˩\nti˩ tɕʰa˧˥\nta˩ ti˩\n", encoding="utf-8")
    scorer, words = tmp_path / "lm.scorer", ("--text", tmp_path / "text.txt")
    built = cli("build_scorer", *words, "--alphabet_config_path", tmp_path / "phones.txt", "--output", scorer)
    assert built.code == 0, built.err
    logits = 20 * np.eye(alphabet.num_classes, dtype="float32")[alphabet.encode("ta˩ tɕʰa˧˥")]
    for options in (DecodingOptions(), DecodingOptions(scorer_path=str(scorer))):
        assert build_decoder(options, alphabet).decode(logits) == "ta˩ tɕʰa˧˥"


@pytest.mark.slow
def test_phones_are_trained_scored_recorded_and_exported(cli, tmp_path, monkeypatch):
    from deepspeech_tf import api

    monkeypatch.chdir(tmp_path)
    labels = [*ENGLISH.labels, "th", "ee", "tɕʰ"]
    (tmp_path / "phones.txt").write_text("\n".join(labels), encoding="utf-8")
    make_csv(tmp_path / "train.csv", 4)
    rows = demo_rows(6, start=4)
    lines = [f"{path},{text},s{number}" for number, (path, text) in enumerate(rows)]
    (tmp_path / "test.csv").write_text("\n".join(["wav_filename,transcript,speaker", *lines]))
    flags = ("--train_files", "train.csv", "--test_files", "test.csv", "--alphabet_config_path", "phones.txt")
    checked = cli("check_data", *flags)
    assert (checked.code, "tɕʰ. If one is a header" in checked.err) == (0, True)

    outputs = ("--checkpoint_dir", "run", "--test_output_file", "run.json", "--export_dir", "out", "--export_tflite")
    trained = cli("train", *flags, *TINY, "--epochs", 1, *outputs)
    assert trained.code == 0, trained.err
    assert ("Label error rate" in trained.out, "by speaker (6 of them)" in trained.out) == (True, True)
    assert "Label error rate" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    details = events(tmp_path / "run", "test")[0]["details"]
    assert json.loads((tmp_path / "run.json").read_text(encoding="utf-8"))[0]["details"] == details
    taught, said = " ".join(text for _, text in demo_rows(4)).split(), " ".join(text for _, text in rows)
    assert details["rates"]["unseen_words"]["length"] == sum(word not in taught for word in said.split())
    assert details["rates"]["label"]["length"] == len(said.replace("th", "T").replace("ee", "E").replace(" ", ""))

    (exported,) = api.evaluate("out/output_graph.tflite", "test.csv")
    assert exported.details.rates["label"].value == pytest.approx(details["rates"]["label"]["value"], rel=0.1)
