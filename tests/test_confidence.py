import json
import math

import numpy as np
import pytest

from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.inference import confidence
from helpers import DATA
from lm_helpers import decoder_for, make_scorer

GREEDY = GreedyDecoder(ENGLISH)
SPEC = ModelSpec(ModelOptions(), FeatureOptions(), ENGLISH)
WEIGHTS = {"output/bias": np.arange(29, dtype=np.float32)}


def spoken(text, alphabet=ENGLISH, margin=30.0):
    """Logits in which each label has one frame, between blanks."""
    path = np.full(2 * len(alphabet.encode(text)) + 1, alphabet.blank)
    path[1::2] = alphabet.encode(text)
    return margin * np.eye(alphabet.num_classes, dtype=np.float32)[path]


def rated(rater, logits):
    search = rater.decoder.start()
    search.feed(logits)
    hypothesis = search.best()
    words = confidence.word_spans(hypothesis.labels, rater.decoder.alphabet)
    values = rater.of_labels(logits, hypothesis)
    assert len(values) == len(hypothesis.labels)
    return words, [values[word.start] for word in words]


def overconfident_clips(number, seed):
    """A model that hears through noise, and whose logits are four times too large."""
    rng = np.random.default_rng(seed)
    words = ["the", "cat", "sat", "upon", "a", "yellow", "carpet"]
    texts = [" ".join(rng.choice(words, 6)) for _ in range(number)]
    clean = [spoken(text, margin=4.2) for text in texts]
    return [4 * 4.2 * (each + rng.normal(size=each.shape)) for each in clean], texts


def test_uncalibrated_confidence_is_the_posterior_of_the_word():
    logits = spoken("one two six")
    logits[2 * 5 + 1, ENGLISH.encode("o")] = 30 - math.log(3)  # "too", at odds of 1 to 3
    rater = confidence.Confidence(GREEDY)
    assert rated(rater, logits)[1] == [1, 0.75, 1]
    assert "not calibrated" in rater.description


def test_a_word_that_the_scorer_has_settled_is_sure(cli, tmp_path):
    (tmp_path / "text.txt").write_text("the cat sat\nthe cat ran\na cat sat\n" * 5)
    flags = ("--text", tmp_path / "text.txt", "--alphabet_config_path", DATA / "alphabet.txt")
    assert cli("build_scorer", *flags, "--output", tmp_path / "a.scorer").code == 0
    logits = spoken("the cat sat")
    logits[2 * 4 + 1, ENGLISH.encode("k")] = 30 + math.log(1.5)  # by its sound, more likely "kat"
    decoder = build_decoder(DecodingOptions(scorer_path=str(tmp_path / "a.scorer")), ENGLISH)
    words, values = rated(confidence.Confidence(decoder), logits)
    assert words[1].text == "cat"
    assert values[1] > 0.9


@pytest.mark.parametrize("closed", [False, True])
def test_each_word_of_a_long_clip_meets_its_own_rivals(tmp_path, closed):
    path, _ = make_scorer(tmp_path, ["the cat sat", "the bat sat"], closed_vocabulary=closed)
    text = " ".join(["the cat sat"] * 12)  # 4,096 equally good results, of which a beam holds few
    rater = confidence.Confidence(decoder_for(path, beam_width=16), {"among_rivals": 1})
    values = rated(rater, np.maximum(spoken(text), spoken(text.replace("c", "b"))))[1]
    assert values[1::3] == pytest.approx([0.5] * 12, abs=0.05)
    assert min(values[0::3] + values[2::3]) > 0.9


def test_a_doubtful_space_lowers_both_of_its_words():
    logits = spoken("in to it")
    logits[2 * 2 + 1, ENGLISH.blank] = 30 - math.log(1.5)
    assert rated(confidence.Confidence(GREEDY), logits)[1] == [0.6, 0.6, 1]


@pytest.mark.parametrize(
    ("alphabet", "text", "words"),
    [
        (BYTES, "да 你好 ok", ["да", "你", "好", "ok"]),
        (Alphabet(tuple("你好")), "你好你", ["你", "好", "你"]),
        (Alphabet(tuple(" ae\u0301")), "é aé", ["é", "aé"]),
        (ENGLISH, "", []),
    ],
)
def test_words_are_found_in_any_script(alphabet, text, words):
    found, values = rated(confidence.Confidence(GreedyDecoder(alphabet)), spoken(text, alphabet))
    assert [word.text for word in found] == words
    assert [alphabet.decode(alphabet.encode(text)[word.start : word.stop]) for word in found] == words
    assert values == [1] * len(words)


def test_calibration_holds_on_other_clips():
    def gap(rater):
        """The mean confidence, less the share of right words."""
        gaps = []
        for logits, text in zip(*overconfident_clips(150, seed=2), strict=True):
            words, values = rated(rater, logits)
            gaps += list(values - confidence.are_right(words, text, ENGLISH))
        return np.mean(gaps)

    assert gap(confidence.Confidence(GREEDY)) > 0.15
    assert abs(gap(confidence.fit(GREEDY, *overconfident_clips(150, seed=1)))) < 0.05


def test_a_calibration_serves_only_its_own_weights_and_decoder(tmp_path):
    logits, texts = overconfident_clips(20, seed=0)
    confidence.calibrate(tmp_path, SPEC, WEIGHTS, [GREEDY], logits, texts)
    assert confidence.load([tmp_path / "other", tmp_path], SPEC, WEIGHTS, GREEDY) == confidence.fit(
        GREEDY, logits, texts
    )
    assert not confidence.load([tmp_path], SPEC, {"output/bias": WEIGHTS["output/bias"] + 1}, GREEDY).calibrated
    other = GreedyDecoder(ENGLISH)
    other.description = "beam search"
    assert not confidence.load([tmp_path], SPEC, WEIGHTS, other).calibrated


def test_a_calibration_of_version_1_rates_as_it_did(tmp_path):
    stored = {GREEDY.identity: {"coefficients": {"bias": math.log(2), "posterior": 2}, "words": 70}}
    record = {"format_version": 1, "model": "abc", "decoders": stored}
    (tmp_path / confidence.FILE).write_text(json.dumps(record))
    logits = spoken("two")
    logits[2 * 1 + 1, ENGLISH.encode("o")] = 30 - math.log(3)
    assert rated(confidence.load_for([tmp_path], lambda: "abc", GREEDY), logits)[1] == [round(18 / 19, 3)]


def test_a_few_words_calibrate_nothing(tmp_path):
    confidence.calibrate(tmp_path, SPEC, WEIGHTS, [GREEDY], *overconfident_clips(3, seed=0))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 1}', json.dumps({"format_version": 3})])
def test_a_damaged_or_later_calibration_is_named_and_passed_over(tmp_path, caplog, content):
    (tmp_path / confidence.FILE).write_text(content)
    assert not confidence.load([tmp_path], SPEC, WEIGHTS, GREEDY).calibrated
    assert "so it is not used" in caplog.text
