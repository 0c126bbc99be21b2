import contextlib
import gzip
import lzma
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf import console
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet, read_alphabet
from deepspeech_tf.decoding.beam import BeamDecoder
from deepspeech_tf.decoding.lm import fst
from deepspeech_tf.decoding.lm.kenlm import read_kenlm
from deepspeech_tf.decoding.lm.load import load_scorer
from deepspeech_tf.decoding.lm.scorer import read_scorer
from deepspeech_tf.errors import UserError
from helpers import ORIGINAL, needs_shared
from lm_helpers import (
    KENLM_FILES,
    SENTENCES,
    arpa_entries,
    backed_off,
    decoder_for,
    histories,
    looked_up,
    make_scorer,
    model_entries,
    random_sentences,
    spoken,
)

RUSSIAN = Alphabet(tuple(" абвгдеёжзийклмнопрстуфхцчшщъыьэюя"), origin="alphabet.ru")
ARPA = """\\data\\
ngram 1=5
ngram 2=2

\\1-grams:
-2\t<unk>
-99\t<s>\t-0.3
-0.6\t</s>
-0.5\tcat\t-0.2
-0.7\tdog\t-0.1

\\2-grams:
-0.2\t<s> cat
-0.1\tcat dog

\\end\\
"""


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return make_scorer(tmp_path_factory.mktemp("scorer"))[0]


@pytest.fixture
def notices(capsys):
    console.configure(log_level=1)
    return lambda: capsys.readouterr().err


def probes(entries):
    """N-grams that the model has, and others for which it must back off."""
    words = sorted(key[0] for key in entries if len(key) == 1 and key[0][0] != "<")
    random = np.random.default_rng(0)
    known = [key for key in entries if key[-1][0] != "<"]
    changed = [(*key[:-1], str(random.choice(words))) for key in known]
    return known + changed + [(*key, str(random.choice(words))) for key in known]


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("probing.binary", 1e-5), ("short_pointers.binary", 1e-5), ("quantised.binary", 0.1), ("model.arpa.gz", 1e-5)],
)
def test_every_layout_that_kenlm_writes_gives_the_models_probabilities(name, tolerance):
    path, entries = KENLM_FILES / name, arpa_entries(KENLM_FILES / "model.arpa.gz")
    if name.endswith(".binary"):
        binary = read_kenlm(np.frombuffer(path.read_bytes(), np.uint8))
        assert binary.end == path.stat().st_size
    else:
        binary = load_scorer(str(path), ENGLISH).ngrams
    for words in probes(entries):
        assert looked_up(binary, words) == pytest.approx(backed_off(entries, words), abs=tolerance), words


@pytest.mark.parametrize("options", [{"arpa_order": 2}, {}, {"arpa_order": 6, "prune_count": 1}])
def test_kenlm_itself_reads_the_same_probabilities_from_our_scorer(tmp_path, options):
    reference = pytest.importorskip("flashlight.lib.text.decoder.kenlm")
    from flashlight.lib.text.dictionary import Dictionary

    sentences = random_sentences(600)
    path, model = make_scorer(tmp_path, sentences[:400], **options)
    entries, kenlm = model_entries(model), reference.KenLM(str(path), Dictionary(model.words))
    for words in histories(sentences[300:]):
        state = kenlm.start(False)
        for word in words[1:]:
            state, score = kenlm.score(state, model.words.index(word))
        assert score == pytest.approx(backed_off(entries, words), abs=1e-5)


@given(st.sets(st.lists(st.integers(1, 4), max_size=6).map(tuple), min_size=1), st.integers(0, 40))
def test_any_word_list_survives_writing_and_reading(words, at):
    spellings = [[*word, 0] for word in words]
    tree = fst.read_fst(np.frombuffer(bytes(at) + fst.write_fst(spellings, at), np.uint8), at, 10_000)
    prefixes = [[]]
    for source, label in zip(tree.sources, tree.labels, strict=True):
        prefixes.append([*prefixes[source], label])
    assert sorted(prefixes[arc + 1] for arc in np.flatnonzero(tree.ends_word)) == sorted(spellings)


@needs_shared
def test_our_word_list_is_as_small_as_openfsts(tmp_path):
    def states_and_arcs(path):
        data = path.read_bytes()
        return struct.unpack_from("<2q", data, data.index(b"standard") + 32)

    ours, _ = make_scorer(tmp_path, (ORIGINAL / "lm" / "corpus.txt").read_text().splitlines())
    assert states_and_arcs(ours) == states_and_arcs(ORIGINAL / "lm" / "en.scorer")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (RUSSIAN.labels, "not in its own n-grams"),
        (" abcdefghijklmnopxrstuvwqyz'", "not in its own n-grams"),  # spoils two words of twelve
        ("abcdefghijklmnopqrstuvwxyz' ", "not in its own n-grams"),
        (" abcdefghijklmnopqrstuvwxyz", "needs 28 labels or more, and the alphabet has 27"),
        ("_abcdefghijklmnopqrstuvwxyz'", "needs the space"),
    ],
)
def test_a_scorer_for_another_alphabet_is_refused(scorer, labels, message):
    with pytest.raises(UserError, match=message):
        decoder_for(scorer, Alphabet(tuple(labels)))


@needs_shared
def test_deepspeechs_english_scorer_is_refused_for_russian():
    with pytest.raises(UserError, match=r"en.scorer does not fit .*alphabet_ru.txt"):
        decoder_for(ORIGINAL / "lm" / "en.scorer", read_alphabet(ORIGINAL / "alphabet_ru.txt"))


def test_a_scorer_fits_an_alphabet_with_letters_added_at_the_end(scorer):
    longer = Alphabet((*ENGLISH.labels, "é"))
    assert decoder_for(scorer, longer).decode(spoken("it's a cat", longer)) == "it's a cat"


def test_word_and_bytes_mode_are_not_mixed(scorer, tmp_path):
    with pytest.raises(UserError, match="scorer of words, but the model predicts bytes"):
        decoder_for(scorer, BYTES)
    with pytest.raises(UserError, match="is a bytes-mode scorer"):
        decoder_for(make_scorer(tmp_path, alphabet=BYTES)[0])
    (tmp_path / "lm.arpa").write_text(ARPA)
    with pytest.raises(UserError, match="model of words"):
        decoder_for(tmp_path / "lm.arpa", BYTES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:300], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[: data.index(b"EIRT")], "bare KenLM binary"),
        (lambda data: data.replace(b"EIRT\6", b"EIRT\5"), "format version 5"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"the cat sat\n", "use build_scorer"),
        (lambda data: data[100:], "neither a .scorer nor an ARPA"),
        (lambda data: ARPA.encode()[:-20], "not a whole ARPA file"),
        (lambda data: gzip.compress(ARPA.encode() + b"\n" * 9)[:-30], "unfinished compressed"),
        (lambda data: b"iARPA\n\n" + ARPA.encode(), "compile-lm --text=yes"),
        (lambda data: ARPA.replace("-0.", "0.").encode(), "holds probabilities"),
        (lambda data: ARPA.replace("cat dog", "cat cow").encode(), 'line 14: "cow" is not among'),
        (lambda data: ARPA.replace("-0.7", "-0,7").encode(), "line 10: expected a log probability"),
        (lambda data: ARPA.replace("cat", "кот").replace("dog", "пёс").encode(), "2 of 2 words cannot be spelt"),
    ],
)
def test_a_file_that_cannot_serve_is_explained(scorer, tmp_path, change, message):
    path = tmp_path / "bad.scorer"
    path.write_bytes(change(scorer.read_bytes()))
    with pytest.raises(UserError, match=f"(?s)bad.scorer.*{message}"):
        decoder_for(path)


def test_a_missing_scorer_is_named(tmp_path):
    with pytest.raises(UserError, match=r"gone.scorer: No such file"):
        decoder_for(tmp_path / "gone.scorer")


@pytest.mark.parametrize(
    "content",
    [
        ARPA.replace("\n", "\r\n").encode("utf-8-sig"),
        ARPA.encode("utf-16"),
        ("Made by another toolkit\n\n" + ARPA.replace("\t", "  ").replace("=", " = ")).encode(),
        ARPA.replace("cat", "CAT").replace("dog", "DOG").replace("<unk>", "<UNK>").encode(),
        ARPA.replace("-2\t<unk>\n", "").replace("1=5", "1=4").encode(),
        gzip.compress(ARPA.encode()),
        lzma.compress(ARPA.encode()),
        (
            "The layout:\n\\data\\\nngram 1=N\n\\1-grams:\np word b\n\\end\\\n\n" + ARPA.replace("</s>", "</s> 99.9990")
        ).encode(),
        ARPA.replace("1=5", "1=6")
        .replace("-2\t<unk>", "-99\t-pau-\n-2\t<unk>")
        .replace("2=2", "2=2\nngram 3=0")
        .replace("\\end", "\\3-grams:\n\n\\end")
        .encode(),
        ("\n" + ARPA.replace("ngram ", "ngram  ").replace("=", "=      ").replace("-0.1\tcat", "0.02\tcat")).encode(),
        ARPA.upper()
        .replace("GRAM", "gram")
        .replace("mS", "ms")
        .replace("Ngram", "ngram")
        .replace("DATA", "data")
        .replace("END", "end")
        .encode(),
    ],
    ids=[
        "windows",
        "utf-16",
        "preamble and spaces",
        "capitals",
        "no unk",
        "gzip",
        "xz",
        "cmu",
        "srilm",
        "irstlm",
        "markers",
    ],
)
def test_arpa_files_load_as_toolkits_write_them(tmp_path, notices, content):
    (tmp_path / "lm").write_bytes(content)
    decoder = decoder_for(tmp_path / "lm")
    assert decoder.decode(spoken("cot dog")) == "cat dog"
    assert looked_up(decoder.scorer.ngrams, ("<s>", "dog")) == pytest.approx(-1.0)
    said = notices()
    assert "0.93 and 1.18" in said and "Warning" not in said


def test_a_lower_case_arpa_file_serves_an_alphabet_of_capitals(tmp_path, notices):
    capitals = Alphabet(tuple(label.upper() for label in ENGLISH.labels))
    (tmp_path / "lm").write_text(ARPA)
    assert decoder_for(tmp_path / "lm", capitals).decode(spoken("COT DOG", capitals)) == "CAT DOG"
    assert '"cat" as "CAT"' in notices()


def test_an_arpa_file_of_prose_keeps_the_likeliest_spelling_of_each_ngram(tmp_path):
    more = ARPA.replace("1=5", "1=7").replace("2=2", "2=4").replace("-0.7\t", "-3\tCat\t-1\n-4\tdog.\n-0.7\t")
    (tmp_path / "lm").write_text(more.replace("-0.2\t<s> cat", "-0.05\t<s> Cat\n-2\t<s> cat\n-0.01\tCat dog."))
    ngrams = decoder_for(tmp_path / "lm").scorer.ngrams
    found = [looked_up(ngrams, words) for words in (("cat",), ("<s>", "cat"), ("cat", "dog"), ("cat", "cat"))]
    assert found == pytest.approx([-0.5, -0.05, -0.1, -0.7])


def test_arpa_words_outside_the_alphabet_are_reported(tmp_path, notices):
    (tmp_path / "lm").write_text(ARPA.replace("dog", "café"), encoding="utf-8")
    assert decoder_for(tmp_path / "lm").unknown_words(["cat café"]) == {"café": 1}
    assert 'such as "café". It lacks "é" (U+00E9)' in notices()


@given(st.data())
def test_a_damaged_scorer_is_refused_or_decodes(scorer, data):
    damaged = bytearray(scorer.read_bytes())
    for _ in range(data.draw(st.integers(1, 4))):
        damaged[data.draw(st.integers(88, len(damaged) - 1))] = data.draw(st.sampled_from([0, 1, 127, 255]))
    with contextlib.suppress(UserError):
        decoder = BeamDecoder(ENGLISH, 8, read_scorer(np.frombuffer(bytes(damaged), np.uint8), "damaged"))
        assert set(decoder.decode(spoken("the cat sat on a dog"))) <= set(ENGLISH.labels)


@given(st.integers(0, len(ARPA)), st.integers(0, 12), st.sampled_from(["", "\n", " ", "nan", "1e99", "-1e99", "\\"]))
def test_a_damaged_arpa_file_is_refused_or_decodes(scorer, at, cut, put):
    path = scorer.with_name("damaged.arpa")
    path.write_text(ARPA[:at] + put + ARPA[at + cut :])
    with contextlib.suppress(UserError):
        assert "cat" in decoder_for(path, beam_width=8).decode(spoken("cat dog"))


def made_up_sentences(number, seed):
    random = np.random.default_rng(seed)
    words = [f"{a}o{b}ing" for a in "bcdfghjklmnprstvwz" for b in "bcdfghjklmnprstvwz"]
    return [" ".join(random.choice(words, random.integers(2, 12))) for _ in range(number)]


@pytest.mark.parametrize(
    ("alphabet", "options"), [(ENGLISH, {}), (ENGLISH, {"arpa_order": 2}), (ENGLISH, {"prune_count": 1}), (BYTES, {})]
)
def test_a_copy_of_a_scorer_knows_which_sentences_it_has_seen(tmp_path, alphabet, options):
    text, others = made_up_sentences(300, seed=0), made_up_sentences(60, seed=1)
    path, _ = make_scorer(
        tmp_path, [f"{sentence.capitalize()}." for sentence in text] if alphabet.labels else text, alphabet, **options
    )
    (tmp_path / "copy").write_bytes(path.read_bytes())
    decoder = decoder_for(tmp_path / "copy", alphabet)
    assert decoder.seen_sentences(text[:60]) == 60
    assert decoder.seen_sentences(text[:30] + others) == 30
    assert decoder.seen_sentences(others) == 0


@pytest.mark.parametrize("order", [2, 3, 5])
def test_an_arpa_file_shows_which_sentences_it_has_seen(tmp_path, order):
    text = made_up_sentences(100, seed=0)
    entries = model_entries(make_scorer(tmp_path, text, arpa_order=order)[1])
    levels = [[key for key in entries if len(key) == length] for length in range(1, order + 1)]
    lines = ["\\data\\", *(f"ngram {len(level[0])}={len(level)}" for level in levels)]
    for level in levels:
        lines += [f"\\{len(level[0])}-grams:", *(f"{entries[key][0]} {' '.join(key)}" for key in level)]
    (tmp_path / "lm").write_text("\n".join([*lines, "\\end\\"]))
    decoder = decoder_for(tmp_path / "lm")
    assert decoder.seen_sentences(text[:50]) == 50
    assert decoder.seen_sentences(made_up_sentences(50, seed=1)) == 0


def test_short_common_sentences_raise_no_alarm(tmp_path):
    common = ["yes", "no", "thank you", "thank you very much", "i don't know"]
    decoder = decoder_for(make_scorer(tmp_path, common + SENTENCES + made_up_sentences(100, seed=0))[0])
    assert decoder.seen_sentences(common * 3 + made_up_sentences(40, seed=1)) == 0
    assert decoder.seen_sentences(["yes", "no"] * 20) == 0


def test_a_model_that_lists_every_ngram_raises_no_alarm(tmp_path):
    random, digits = np.random.default_rng(0), ["zero", "three", "seven", "eight"]
    numbers = list(dict.fromkeys(" ".join(random.choice(digits, 8)) for _ in range(400)))
    assert decoder_for(make_scorer(tmp_path, numbers[40:], arpa_order=3)[0]).seen_sentences(numbers[:40]) == 0
