"""Scorers that can spell, hot words, and the scorer that `train` keeps."""

import math
import shutil

import numpy as np
import pytest

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.scorer import Weights
from deepspeech_tf.config.tune import TuneOptions
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet
from deepspeech_tf.decoding import run, run_scorer, tuning
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.decoding.hot_words import read_hot_words
from deepspeech_tf.decoding.lm.load import load_scorer
from deepspeech_tf.decoding.lm.scorer import Tuning, read_scorer, store_weights
from deepspeech_tf.errors import UserError
from lm_helpers import (
    KENLM_FILES,
    SENTENCES,
    backed_off,
    decoder_for,
    looked_up,
    make_scorer,
    misheard,
    model_entries,
    random_sentences,
    searched,
    spoken,
    text_probabilities,
    write_alphabet,
)


def open_scorer(folder, sentences=SENTENCES, alphabet=ENGLISH, **options):
    return make_scorer(folder, sentences, alphabet, closed_vocabulary=False, **options)[0]


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return open_scorer(tmp_path_factory.mktemp("scorer"))


def test_a_clear_new_word_is_written_and_a_doubtful_one_is_mended(scorer):
    decoder = decoder_for(scorer)
    assert decoder.decode(misheard("the zebra saw the cat", "the zebra saw the cit")) == "the zebra saw the cat"
    assert not decoder.unknown_words(["the zebra"])
    assert decoder.lacking_words(["the zebra"]) == {"zebra": 1}


def test_a_new_word_is_spelt_as_the_known_ones_are(tmp_path):
    decoder = decoder_for(open_scorer(tmp_path, ["walking talking", "singing reading", "jump"]))
    assert decoder.decode(misheard("jumping", "jumpinq")) == "jumping"


def without_pairs(path):
    """Makes it a scorer as the earlier release wrote it."""
    path.write_bytes(path.read_bytes().partition(b"LETPAIR1")[0])


@pytest.mark.parametrize("has_pairs", [True, False])
def test_a_wide_beam_finds_what_trying_every_path_finds(tmp_path, has_pairs):
    alphabet = Alphabet(tuple(" ab"))
    path, model = make_scorer(tmp_path, ["a ab", "ab ba a", "aa"], alphabet, arpa_order=3, closed_vocabulary=False)
    if not has_pairs:
        without_pairs(path)
    weights = {"lm_alpha": 0.7, "lm_beta": 1.5, "lm_letter_alpha": 0.2, "lm_letter_beta": 0.4, "lm_unknown": -1.0}
    decoder = decoder_for(path, alphabet, beam_width=2000, hot_words="bb:2,b a:1.5,a:-0.5", **weights)
    entries, scorer, temperature = model_entries(model), decoder.scorer, 2 if has_pairs else 1

    def language_score(text):
        score, words, letters = 0.0, ("<s>",), ("<s>", " ")
        for word in text.split():
            spelt, corrected = 1.0, 0.0
            for letter in word + " ":
                letters += (letter,)
                probability = 10 ** looked_up(scorer.letters, letters)
                pair = 10 ** looked_up(scorer.pairs.ngrams, letters) if has_pairs else 1
                spelt, corrected = spelt * probability, corrected + min(math.log(probability / pair**0.5), 2)
            share = math.exp(-1) * 10 ** (backed_off(entries, (*words, "<unk>")) - entries["<unk>",][0])
            words += (word if (word,) in entries else "<unk>",)
            listed = 10 ** backed_off(entries, words) if (word,) in entries else 0
            score += 0.7 * math.log(listed / spelt + share) + 1.5 + (0.7 + 0.2) * corrected + 0.4 * (len(word) + 1)
        padded = " " + text + ("" if text.endswith(" ") else " ")
        for name, boost in {" bb ": 2, " b a ": 1.5, " a ": -0.5}.items():
            score += temperature * boost * sum(padded.startswith(name, start) for start in range(len(padded)))
        return score

    for seed in range(6):
        probs = np.random.default_rng(seed).dirichlet(np.ones(4), 5)
        totals = text_probabilities(probs ** (1 / temperature), alphabet)
        score, text = max(
            (temperature * math.log(total) + language_score(text), text) for text, total in totals.items()
        )
        best = searched(decoder, np.log(probs))
        assert (alphabet.decode(best.labels), best.score) == (text, pytest.approx(score, abs=1e-3))


def test_neither_pieces_nor_shortened_pauses_change_the_result(scorer):
    decoder, random = decoder_for(scorer, beam_width=16), np.random.default_rng(0)
    logits = spoken(" ".join([*SENTENCES, "zebra"] * 6), margin=16, noise=2)
    logits = np.repeat(logits, random.integers(1, 4, len(logits)), axis=0)
    search = decoder.start()
    for start in range(0, len(logits), 7):
        search.feed(logits[start : start + 7])
        search.best()
    assert search.best() == searched(decoder, logits)
    assert len(decoder.shortened(logits)) < 0.95 * len(logits)
    assert decoder.decode(decoder.shortened(logits)) == decoder.text(search.best())


HANZI = "今天气很好我们去公园猫"


@pytest.mark.parametrize("alphabet", [Alphabet(tuple(HANZI)), Alphabet((" ", *HANZI)), BYTES])
def test_a_script_without_spaces_gets_new_characters_and_corrections(tmp_path, alphabet):
    decoder = decoder_for(open_scorer(tmp_path, ["今天天气很好", "我们去公园"] * 3, alphabet), alphabet)
    assert decoder.decode(misheard("猫很好我们去公园", "猫很好我们去公今", alphabet)) == "猫很好我们去公园"
    assert decoder.decode(spoken("我们", alphabet)[:-2]) == "我"  # in bytes: no half of a character is written
    if alphabet.space is not None:
        assert decoder.decode(spoken("我们 去 公园", alphabet)) == "我们 去 公园"


@pytest.mark.parametrize("space", [" ", ""])
def test_a_label_may_be_several_characters(tmp_path, space):
    alphabet = Alphabet((*space, "t", "tɕ", "tɕʰ", "a", "i", "˧˥"))
    path = tmp_path / "lm"
    path.write_bytes(run_scorer.build([f"tɕʰa˧˥{space}ti"] * 3, (), [], alphabet, TextOptions()))
    said = f"tɕʰa˧˥{space}ti{space}tɕi"
    assert decoder_for(path, alphabet).decode(misheard(said, said.replace("tɕʰ", "t"), alphabet)) == said


def test_old_clients_find_a_closed_scorer_in_the_same_file(scorer, tmp_path):
    loaded = load_scorer(str(scorer), ENGLISH)
    closed, _ = make_scorer(tmp_path, default_alpha=loaded.weights.alpha, default_beta=loaded.weights.beta)
    assert scorer.read_bytes()[: loaded.letters_at] == closed.read_bytes()
    assert decoder_for(closed).decode(spoken("the dig")) == "the dog"


def test_a_packaged_arpa_file_can_spell(cli, tmp_path):
    flags = ("--arpa", KENLM_FILES / "model.arpa.gz", "--alphabet_config_path", write_alphabet(tmp_path))
    assert cli("build_scorer", *flags, "--output", tmp_path / "lm").code == 0
    assert decoder_for(tmp_path / "lm").decode(spoken("zoo", margin=20)) == "zoo"


def test_damaged_letters_are_refused_or_decoded_without_a_crash(scorer, tmp_path):
    content, start = scorer.read_bytes(), load_scorer(str(scorer), ENGLISH).letters_at
    pairs = content.index(b"LETPAIR1")
    for cut in (start + 8, start + 120, pairs - 1, pairs + 3, pairs + 20, len(content) - 1):
        with pytest.raises(UserError, match="cannot be read as a scorer"):
            read_scorer(content[:cut], "lm")
    random, decoded = np.random.default_rng(0), 0
    for number in range(40):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(start + 100, len(content), 5)] = random.integers(0, 256, 5)
        damaged.tofile(path := tmp_path / str(number))
        try:
            decoded += isinstance(decoder_for(path).decode(spoken("the cat sat")), str)
        except UserError as error:
            assert str(path) in str(error)
    assert decoded > 10


@pytest.mark.parametrize("with_scorer", [False, True])
def test_a_hot_word_wins_a_close_call_and_only_as_a_whole_word(scorer, with_scorer):
    path = scorer if with_scorer else ""
    logits = misheard("the kat sat", "the cat sat")
    assert decoder_for(path).decode(logits) == "the cat sat"
    assert decoder_for(path, hot_words="Anna, Kat:9").decode(logits) == "the kat sat"
    assert decoder_for(path, hot_words="ka:12,katy:12").decode(misheard("the kat", "the cat") * 2) == "the cat"
    assert decoder_for(path, hot_words="kat").decode(spoken("the dog sat")) == "the dog sat"


@pytest.mark.parametrize("separator", [", ", ";", "\r\n", "\t", "\uff0c", "\u3001", "\u060c"])
def test_hot_words_may_be_parted_as_any_list_is(separator):
    typed = separator.join(["Anna", "Lake Tele\uff1a8", "cat:\u22122.5"])
    assert read_hot_words(typed, ENGLISH) == {"anna": 6, "lake tele": 8, "cat": -2.5}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("names.txt", "not a file"),
        ("cat:7,5", "with a point"),
        ("кот", "lacks"),
        ("cat:much", "must be a number"),
        ("cat:1e9", "must be a number"),
        ("zebra", "closed vocab"),
    ],
)
def test_hot_words_that_cannot_work_are_refused(tmp_path, typed, message):
    with pytest.raises(UserError, match=message):
        decoder_for(make_scorer(tmp_path)[0], hot_words=typed)


def test_hot_words_work_with_a_closed_vocabulary(tmp_path):
    path, logits = make_scorer(tmp_path)[0], misheard("the mat sat", "the cat sat")
    assert decoder_for(path, beam_width=16).decode(logits) == "the cat sat"
    assert decoder_for(path, beam_width=16, hot_words="mat").decode(logits) == "the mat sat"


TEXT = random_sentences(230, vocabulary=300)
DEV = [(text, spoken(text, margin=7, noise=2, seed=seed) * 2) for seed, text in enumerate(TEXT[200:])]


def test_tuning_moves_every_weight_and_stores_what_it_measured(tmp_path):
    path = open_scorer(tmp_path, TEXT[:200])
    choice = tuning.choose(DEV, decoder_for(path, beam_width=16), TuneOptions(n_trials=24))
    assert choice.helps and choice.after.wer < choice.before.wer
    assert all(new != old for new, old in zip(choice.new, choice.old, strict=True))
    store_weights(str(path), choice.new, str(path))
    assert tuning.error_rates(DEV, decoder_for(path, beam_width=16)) == choice.after


def test_the_descent_finds_a_minimum_within_its_bounds():
    target, low, high = np.array([0.8, -1, 0.3, 1.5, -3]), np.array([0, 0, 0, -9, -9]), np.full(5, 9)
    scales = np.array([0.2, 1, 0.15, 0.5, 1.5])
    start = np.array(Weights(0.5, 1, 0.1, 0.8, -1))
    found = tuning.descend(lambda *point: (((point - target) / scales) ** 2).sum(), start, low, high, 80)
    assert found[1] >= 0
    assert (abs(found - target.clip(low, high)) < 0.8 * scales).all()


def test_weights_move_only_as_far_as_the_evidence_for_them():
    steady, lucky = np.tile([1, 0, 1, -1], 250), np.r_[4, np.zeros(29)]
    assert tuning.trust(steady) > 0.9
    assert 0 < tuning.trust(lucky) < 0.15
    assert tuning.trust(-steady) == tuning.trust(np.zeros(5)) == 0


def test_a_runs_scorer_is_kept_only_while_it_helps(tmp_path):
    content, path = run_scorer.build(TEXT[:200], (), [], ENGLISH, TextOptions()), tmp_path / run.FILE
    run_scorer.keep_if_it_helps(content, path, "a" * 64, DEV[:15], ENGLISH)
    assert run_scorer.tuned_for(path) == "a" * 64
    greedy = tuning.error_rates(DEV[15:], GreedyDecoder(ENGLISH))
    assert tuning.error_rates(DEV[15:], decoder_for(path)).wer < greedy.wer
    hopeless = [("xyz zyx", spoken("xyz zyy", margin=30))]
    run_scorer.keep_if_it_helps(content, path, "b" * 64, hopeless, ENGLISH)
    assert not path.exists()

    mine = shutil.copy(open_scorer(tmp_path), path).read_bytes()
    for dev in (DEV[:3], hopeless):
        run_scorer.keep_if_it_helps(content, path, "a" * 64, dev, ENGLISH)
        assert (path.read_bytes(), run.tuning_of(path)) == (mine, Tuning())


def test_fewer_word_errors_do_not_excuse_more_character_errors():
    assert tuning.improves(tuning.Rates(0.3, 0.1), tuning.Rates(0.4, 0.1), "")
    assert not tuning.improves(tuning.Rates(0.3, 0.11), tuning.Rates(0.4, 0.1), "")


def test_a_runs_scorer_has_no_dev_sentence_from_any_of_its_texts(tmp_path):
    (tmp_path / "book").write_text("Zebras run very fast. Owls hunt at night. Yes.")
    held_out = ["zebras run very fast", "the dog sat", "yes"]
    content = run_scorer.build(SENTENCES, (str(tmp_path / "book"),), held_out, ENGLISH, TextOptions())
    (tmp_path / "lm").write_bytes(content)
    decoder = decoder_for(tmp_path / "lm")
    assert decoder.lacking_words(["zebras owls yes cat"]) == {"zebras": 1}
    assert decoder.seen_sentences(held_out) == 0


def test_what_a_web_page_left_in_the_text_makes_no_words(tmp_path):
    built = []
    for text in ("the cat's mat\n", "<b>the&nbsp;cat&#39;s</b> mat&nbsp;\n"):
        (tmp_path / "book").write_text(text)
        built.append(run_scorer.build(SENTENCES, (str(tmp_path / "book"),), [], ENGLISH, TextOptions()))
    assert built[0] == built[1]


def test_a_text_with_nothing_in_the_alphabet_is_named(tmp_path):
    (tmp_path / "book").write_text("мама мыла раму", encoding="utf-8")
    with pytest.raises(UserError, match=r"book: 3 of 3 words cannot be spelt"):
        run_scorer.build(TEXT, (str(tmp_path / "book"),), [], ENGLISH, TextOptions())
