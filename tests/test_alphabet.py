import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.data import text
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet, build_alphabet, read_alphabet
from deepspeech_tf.data.spelling import TextRules
from deepspeech_tf.errors import UserError
from helpers import DATA

LABELS = (" ", "a", "й", "#")
CLEAN = "# a comment\n \na\nй\n\\#\n"


def test_shipped_alphabet_is_deepspeechs():
    assert read_alphabet(DATA / "alphabet.txt") == ENGLISH
    assert (ENGLISH.encode(" az'"), ENGLISH.blank) == ([0, 1, 26, 27], 28)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.rstrip("\n").encode(),
        CLEAN.replace("\n \n", "\n\u00a0\n").encode(),
        CLEAN.replace("a\n", "a \n\n").encode(),
        (CLEAN + "a\n").encode(),
        ("\x1a\n\u200b\n" + CLEAN).encode(),
        unicodedata.normalize("NFD", CLEAN).encode(),
    ],
)
def test_alphabet_as_people_save_it(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    assert read_alphabet(tmp_path / "a.txt").labels == LABELS


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"a\nb c\n", 'line 2: "b c" looks like a header'),
        *((f"{header}\na\n".encode(), "line 1") for header in ("char", "IPA", "буквы", "字母", "a,12", "<unk>")),
        *((f"a\n{note}\n".encode(), "line 2") for note in ("vowels", "//b", "; b", "----", "b\t12", "[tones]")),
        (b"# none\n", "no labels"),
        (CLEAN.encode("cp1251"), "line 4: this is not UTF-8"),
        (rb"{\rtf1 a\par}", "rich text"),
    ],
)
def test_bad_alphabet_is_explained(tmp_path, content, advice):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=advice):
        read_alphabet(tmp_path / "a.txt")


def test_accent_as_a_label_of_its_own_spells_the_composed_letter():
    alphabet = Alphabet(("e", "\u0301"))
    assert alphabet.encode("é") == [0, 1]
    assert alphabet.decode([0, 1]) == "é"


PHONES = (" ", "t", "tɕ", "tɕʰ", "ts", "sʰ", "a", "ngw", "˧", "˧˥", "⁵⁵", "ɛ̃ː")


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_label_may_be_several_characters_and_the_longest_that_fits_is_taken(tmp_path, form):
    (tmp_path / "a.txt").write_text(unicodedata.normalize(form, "\n".join(PHONES)), encoding="utf-8")
    alphabet = read_alphabet(tmp_path / "a.txt")
    labels = alphabet.encode("tɕʰa˧˥ tɕɛ̃ː˧ tsʰa⁵⁵")
    assert [PHONES[label] for label in labels] == ["tɕʰ", "a", "˧˥", " ", "tɕ", "ɛ̃ː", "˧", " ", "t", "sʰ", "a", "⁵⁵"]
    assert alphabet.spell("tɕʰɕa") == ([3, 6], ["ɕ"])


@given(st.lists(st.text("ab#\\,ʰ", min_size=1, max_size=6), min_size=1, unique=True), st.randoms(use_true_random=False))
def test_any_labels_survive_their_file_and_spell_all_that_they_write(tmp_path_factory, labels, rng):
    alphabet, path = Alphabet(tuple(labels)), tmp_path_factory.getbasetemp() / "long.txt"
    path.write_text(alphabet.to_text(), encoding="utf-8")
    assert read_alphabet(path) == alphabet
    written = "".join(rng.choices(labels, k=6))
    assert alphabet.decode(alphabet.encode(written)) == written


def test_text_rules_leave_long_labels_whole():
    rules = TextRules(TextOptions(normalize_text=True), (*PHONES, "k'", "a:", "t_h", "tS", "s", "a55"))
    assert rules.apply("Tɕʰa˧˥, tak’ ta: t_ha (tSa55) tsʰa⁵⁵!") == "tɕʰa˧˥ tak' ta: t_ha tSa55 tsʰa⁵⁵"


def test_bytes_mode_labels_are_bytes_minus_one():
    assert (BYTES.encode("a я"), BYTES.space, BYTES.num_classes) == ([96, 31, 208, 142], 31, 256)


@given(st.text(min_size=1).map(text.clean).filter(lambda line: line and "\0" not in line))
def test_any_text_survives_its_own_alphabet_and_its_file(tmp_path_factory, line):
    alphabet = build_alphabet([line])
    path = tmp_path_factory.getbasetemp() / "alphabet.txt"
    path.write_text(alphabet.to_text(), encoding="utf-8")
    assert read_alphabet(path) == alphabet
    assert alphabet.decode(alphabet.encode(line)) == BYTES.decode(BYTES.encode(line)) == line


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize(
    "line", ["tiếng việt", "क़लम हिन्दी", "مَرحبا می\u200cخواهم", "שָׁלוֹם", "น้ำที่นี่", "がっこう", "한국어"]
)
def test_an_alphabet_in_either_normal_form_spells_its_script(tmp_path, line, form):
    (tmp_path / "a.txt").write_text("\n".join(sorted(set(unicodedata.normalize(form, line)))), encoding="utf-8")
    alphabet = read_alphabet(tmp_path / "a.txt")
    for typed in ("NFC", "NFD"):
        assert alphabet.decode(alphabet.encode(text.clean(unicodedata.normalize(typed, line)))) == text.clean(line)


@given(st.binary(max_size=20) | st.text("a#\\ \t\r\n\0\u0301\u200b\ufeff", max_size=20).map(str.encode))
def test_any_bytes_give_distinct_labels_or_a_user_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzz.txt"
    path.write_bytes(content)
    try:
        labels = read_alphabet(path).labels
    except UserError as error:
        assert path.name in str(error)
    else:
        assert all(labels)
        assert len(set(labels)) == len(labels)
