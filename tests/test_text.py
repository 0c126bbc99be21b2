import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf.data import text


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        ('He said: "Nerve-racking!"', "he said nerve racking"),
        ("Мы по-прежнему — «ёжики», Йорк…", "мы по прежнему ёжики йорк"),
        ("¿Dónde está el NIÑO?", "dónde está el niño"),
        ("Große Straße", "große straße"),
        ("ΟΔΟΣ;", "οδος"),
        ("Col·lecció · d’Àngel", "col·lecció d'àngel"),
        ("O‘zbek tog‘", "o'zbek tog'"),
        ("Hawaiʻi", "hawaiʻi"),
        ("Ọ̀rẹ́ mi.", "ọ̀rẹ́ mi"),
        ("यह हिन्दी है।", "यह हिन्दी है"),
        ("น้ำที่นี่", "น้ำที่นี่"),
        ("می\u200cخواهم \u200cبروم؟", "می\u200cخواهم بروم"),
        ("مَرحـــبا، ﻻ", "مَرحبا لا"),
        ('צה"ל, ג׳ורג׳.', "צה״ל ג׳ורג׳"),
        ("Ինչպե՞ս ես։", "ինչպես ես"),
        ("ሰላም፡ነው።", "ሰላም ነው"),
        ("བོད་སྐད།", "བོད་སྐད"),
        ("他说：“你好，‘世界’。”", "他说你好世界"),
        ("ｺｰﾋｰ、ＯＫ？", "コーヒーok"),
        ("안녕,하세요.", "안녕 하세요"),
        ("ﬁne\x00day", "fine day"),
    ],
)
def test_a_language_keeps_its_letters_and_marks(written, normal):
    assert text.normalize(written) == normal


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        ("Don’t, don`t, don't", "don't don't don't"),
        ("Un po' di più", "un po' di più"),
        ("Dit is 'n boek", "dit is 'n boek"),
        ("He said 'don't go' twice", "he said don't go twice"),
        ("‘Go,’ she said", "go she said"),
        ("Er sagte ‚ja‘ dazu", "er sagte ja dazu"),
        ("'Never closed", "never closed"),
        ("Never opened.'", "never opened"),
    ],
)
def test_apostrophes_stay_and_quotation_marks_go(written, normal):
    assert text.normalize(written) == normal


def test_capital_i_follows_the_language():
    assert text.normalize("IRMAK İzmir", "tr") == "ırmak izmir"
    assert text.normalize("Işık") == "ışık"
    assert text.normalize("I saw Diyarbakır", "en") == "i saw diyarbakır"


def test_what_is_read_aloud_is_never_dropped_unseen():
    normal = text.normalize("50% of R&D, $ ٣.")
    assert normal == "50% of r&d $ ٣"
    assert text.unspelt(normal) == ["5", "0", "%", "&", "$", "٣"]
    assert text.unspelt("二〇二〇 ma˥ don't") == []


def test_accents_come_off_latin_letters_only():
    assert text.without_accents("crème ọ̀rẹ́ ñ й が", keep="ñ") == "creme ore ñ й が"


@given(st.text(st.sampled_from("aIıİЖя日ก\u0301\u200d '’‘`-.,·׳\"א%5\t")) | st.text())
def test_normalised_text_is_clean_and_stays_as_it_is(written):
    normal = text.normalize(written)
    assert text.clean(normal) == normal
    assert text.normalize(normal) == normal
