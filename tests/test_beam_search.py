import json
import math
import tracemalloc

import numpy as np
import pytest

from deepspeech_tf import console
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.errors import UserError
from helpers import ORIGINAL, needs_shared
from lm_helpers import (
    SENTENCES,
    backed_off,
    decoder_for,
    histories,
    make_scorer,
    model_entries,
    searched,
    spoken,
    text_probabilities,
)


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return make_scorer(tmp_path_factory.mktemp("scorer"), default_alpha=0.5, default_beta=2.0)[0]


@needs_shared
@pytest.mark.parametrize("network", ["plain", "layer_norm"])
@pytest.mark.parametrize("model", ["", "en.scorer", "lm.arpa"])
def test_transcripts_and_confidences_are_deepspeechs(network, model):
    golden = json.loads((ORIGINAL / "golden" / f"{network}.json").read_text())
    logits = np.load(ORIGINAL / "golden" / f"{network}.npz")
    weights = {name: golden[name] for name in ("lm_alpha", "lm_beta") if model}
    decoder = decoder_for(model and ORIGINAL / "lm" / model, beam_width=golden["beam_width"], **weights)
    assert len(golden["clips"]) == 20
    for name, clip in golden["clips"].items():
        best, expected = searched(decoder, logits[f"{name}.logits"]), clip["beam_scorer" if model else "beam"][0]
        assert ENGLISH.decode(best.labels) == expected["text"]
        assert best.score == pytest.approx(expected["confidence"], abs=1e-3)


@needs_shared
@pytest.mark.parametrize("model", ["", "ru_bytes.scorer", "ru_bytes.arpa"])
def test_bytes_mode_results_are_deepspeechs(model):
    golden = json.loads((ORIGINAL / "golden" / "bytes.json").read_text(encoding="utf-8"))
    weights = {name: golden[name] for name in ("lm_alpha", "lm_beta") if model}
    decoder = decoder_for(model and ORIGINAL / "lm" / model, BYTES, beam_width=1024, **weights)
    best = searched(decoder, np.load(ORIGINAL / "golden" / "bytes.npz")["logits"])
    expected = golden["beam_scorer" if model else "beam"][0]
    assert decoder.text(best) == expected["text"]
    assert best.score == pytest.approx(expected["confidence"], abs=1e-3)


@pytest.mark.parametrize("with_scorer", [False, True])
def test_a_wide_beam_finds_what_trying_every_path_finds(tmp_path, with_scorer):
    alphabet = Alphabet(tuple(" ab"))
    path, model = make_scorer(tmp_path, ["a ab", "ab ba a", "aa", "ba ba"], alphabet, arpa_order=3)
    entries, weights = model_entries(model), {"lm_alpha": 0.7, "lm_beta": 1.5} if with_scorer else {}
    decoder = decoder_for(path if with_scorer else "", alphabet, beam_width=2000, **weights)

    def language_score(text):
        if not with_scorer:
            return 0
        if text and not all((word,) in entries for word in text.removesuffix(" ").split(" ")):
            return -math.inf
        return sum(0.7 * math.log(10) * backed_off(entries, words) + 1.5 for words in histories([text]))

    for seed in range(8):
        probs = np.random.default_rng(seed).dirichlet(np.ones(4), 6)
        totals = text_probabilities(probs, alphabet)
        score, text = max((math.log(total) + language_score(text), text) for text, total in totals.items())
        best = searched(decoder, np.log(probs))
        assert (alphabet.decode(best.labels), best.score) == (text, pytest.approx(score, abs=1e-5))


def test_a_scorer_corrects_a_misheard_letter(scorer):
    logits = spoken("the cat sat") + spoken("the cit sat", margin=13)
    assert GreedyDecoder(ENGLISH).decode(logits) == "the cit sat"
    assert decoder_for(scorer).decode(logits) == "the cat sat"


def test_labels_are_timed_at_the_frames_where_they_are_heard(scorer):
    transcript = " ".join(SENTENCES * 8)  # long enough for its start to be settled
    silence = np.tile(spoken("a")[1], (130, 1))
    for decoder in (decoder_for(scorer), decoder_for("", beam_width=64)):
        best = searched(decoder, np.concatenate([silence, spoken(transcript, margin=14, noise=1.0)]))
        assert decoder.text(best) == transcript
        assert best.frames == tuple(range(130, 130 + 2 * len(transcript), 2))


@pytest.mark.parametrize("piece", [1, 16, 333])
def test_neither_pieces_nor_partial_results_change_the_result(scorer, piece):
    decoder = decoder_for(scorer, beam_width=32)
    logits = spoken(" ".join(SENTENCES * 8), margin=5, noise=1.5)
    search = decoder.start()
    assert search.best().labels == ()
    for start in range(0, len(logits), piece):
        search.feed(logits[start : start + piece])
        search.feed(logits[:0])
        assert all(frame < start + piece for frame in search.best().frames)
    assert search.best() == searched(decoder, logits)


def test_an_hour_takes_little_memory_and_ends_as_well_as_it_starts(scorer):
    decoder, sentence = decoder_for(scorer, beam_width=64), " ".join(SENTENCES) + " "
    pieces = [spoken(sentence, margin=6, noise=1.5, seed=seed) for seed in range(20)]
    right_alone = sum(decoder.decode(piece) == sentence.strip() for piece in pieces)
    search, rounds = decoder.start(), 180_000 // sum(map(len, pieces))
    tracemalloc.start()
    for piece in pieces * rounds:
        search.feed(piece)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6  # the result itself takes 4 MB
    assert decoder.text(search.best()).count(sentence.strip()) >= (right_alone - 2) * rounds > 10 * rounds


def test_unknown_words_are_counted_and_never_run_together(tmp_path):
    decoder = decoder_for(make_scorer(tmp_path, ["cat dog bird"])[0])
    assert decoder.decode(spoken("cot dig")) == "cat dog"
    assert decoder.unknown_words(["cot dig", "a cat", "cot é </s>"]) == {"cot": 2, "dig": 1, "a": 1, "é": 1, "</s>": 1}
    assert not decoder_for("", beam_width=4).unknown_words(["cot"])


@pytest.mark.parametrize("text", ["мама мыла 日本", "мамамыла日本"])
def test_bytes_mode_keeps_spaces_whether_or_not_the_scorer_has_them(tmp_path, text):
    decoder = decoder_for(make_scorer(tmp_path, [text], BYTES)[0], BYTES)
    logits = spoken("мама мыла 日本", BYTES) + spoken("мама мыжа 日本", BYTES, margin=13)
    assert decoder.decode(logits) == "мама мыла 日本"
    assert decoder.unknown_words(["лама жук"]) == {"жук": 1}


def test_cutoffs_rule_out_unlikely_labels(scorer):
    logits = spoken("the cat") + spoken("the cit", margin=13)
    assert decoder_for(scorer, cutoff_prob=0.99).decode(logits) == "the cat"
    assert decoder_for(scorer, cutoff_prob=0.5).decode(logits) != "the cat"
    assert decoder_for(scorer, cutoff_prob=0.99, cutoff_top_n=1).decode(logits) != "the cat"


def test_typed_options_beat_the_scorers_own(scorer):
    assert isinstance(build_decoder(DecodingOptions(), ENGLISH), GreedyDecoder)
    assert decoder_for(scorer).description == f"beam search of width 1024 with {scorer} (alpha 0.5, beta 2)"
    assert "(alpha 0, beta 2)" in decoder_for(scorer, lm_alpha=0.0).description
    assert "(alpha 0.5, beta -1)" in decoder_for(scorer, lm_beta=-1.0).description


@pytest.mark.parametrize(
    "options",
    [{"lm_alpha": 0.0}, {"lm_beta": 1.0, "beam_width": 8}, {"cutoff_prob": 0.9}, {"cutoff_top_n": 5, "beam_width": 8}],
)
def test_an_option_without_effect_is_named(capsys, options):
    console.configure(log_level=1)
    build_decoder(DecodingOptions(**options), ENGLISH)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"Warning: --{next(iter(options))} has no effect")


def test_logits_that_cannot_be_decoded_are_explained(scorer):
    decoder = decoder_for(scorer)
    with pytest.raises(UserError, match=r"30 outputs, .* calls for 29"):
        decoder.decode(np.zeros((3, 30)))
    with pytest.raises(UserError, match="diverged"):
        decoder.decode(np.full((3, 29), np.nan))
