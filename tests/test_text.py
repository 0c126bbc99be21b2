import csv
import shlex
import string
import unicodedata
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.data import lookalikes, text
from deepspeech_tf.data.spelling import TextRules, merge_pairs
from deepspeech_tf.errors import UserError
from helpers import SHARED, needs_shared

LATIN = " " + string.ascii_lowercase
RUSSIAN = " абвгдеёжзийклмнопрстуфхцчшщъыьэюя"


def rules_for(keep="", merge="", normalize=True, **settled_by):
    options = TextOptions(normalize_text=normalize, keep_characters=keep, merge_characters=merge)
    return TextRules(options, **settled_by)


def normalize(written, **options):
    return rules_for(sample=[written], **options).apply(written)


def suggested(flag, message):
    """The value of the last `--flag=value` in a message, as a shell would read it."""
    return shlex.split(message.rpartition(f"--{flag}=")[2].splitlines()[0])[0]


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
    assert normalize(written) == normal


@pytest.mark.parametrize(
    "spelt",
    [
        "ǃgâi ǀgui ǁgam ǂkhoa",  # clicks
        "|gui ||gam ≠khoa #hoan",  # their stand-ins that are not punctuation
        "ʼyan kʼaʼ ʻokina ʔaʔ ꞌaꞌ",  # glottal stops and ejectives
        "ma˥˩ ka³ʔa² ka³'a²' ni3hao3 tɔ̃̀ ˈaˌa aːˑ a꞉ ˗ba",  # tone, stress and length
        "wa·k pa·",  # a middle dot for length
        "ශ්\u200dරී അവന്\u200d",  # joiners, inside a word and at its end
        "ᏣᎳᎩ ᐃᓄᒃᑎᑐᑦ ქართული",
        "և այո",
        "σοφός ßſ",  # case folding would change these
    ],
)
def test_text_that_is_only_spelling_passes_unchanged_and_unremarked(spelt):
    rules = rules_for()
    assert (rules.apply(spelt), rules.notes()) == (spelt, [])


@pytest.mark.parametrize("written", ["coŀlegi", "col•legi", "COĿLEGI"])
def test_catalans_doubled_l_has_one_spelling(written):
    assert normalize(written) == "col·legi"


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        ("Don’t, don`t, don't", "don't don't don't"),
        ("Un po' di più", "un po' di più"),
        ("Dit is 'n boek", "dit is 'n boek"),
        ("'Ya'ya da ‘yar ’yanci", "'ya'ya da 'yar 'yanci"),
        ("He said 'don't go' twice", "he said don't go twice"),
        ("‘Go,’ she said", "go she said"),
        ("‘Ri ja' nim,’ xcha'", "ri ja' nim xcha'"),
        ("Er sagte ‚ja‘ dazu", "er sagte ja dazu"),
        ("Never opened.'", "never opened"),
    ],
)
def test_apostrophes_stay_and_quotation_marks_go(written, normal):
    assert normalize(written) == normal


def test_an_unclosed_quote_goes_where_no_word_could_begin_with_it():
    assert normalize("'Never closed, 'tis true", language="en") == "never closed 'tis true"
    assert normalize("'Never closed", labels=LATIN) == "never closed"


def test_two_glottal_stops_are_no_quotation_in_a_language_full_of_them():
    assert rules_for(sample=["'ala ma", "mo ha'", "'ala ha'"]).apply("'Ala ha'") == "'ala ha'"


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("Onkwehón:we, !Xóõ //ara ba-na.", "onkwehón:we !xóõ //ara ba-na"),
        ("t?a x.aan", "t?a x.aan"),
        ("'ala ha'", "'ala ha'"),
        ("taLa", "taLa"),
        ("Ինչպե՞ս", "ինչպե՞ս"),
        ("a [click] b", "a [click] b"),
    ],
)
def test_what_may_be_spelling_is_counted_and_the_named_flag_keeps_it(written, kept):
    rules = rules_for()
    assert rules.apply(written) != kept
    assert normalize(written, keep=suggested("keep_characters", "\n".join(rules.notes()))) == kept


def test_counts_add_up_over_a_corpus():
    rules = rules_for()
    for written in ("o:ya o:ni", "Wa:k, ne: [cough]"):
        rules.apply(written)
    notes = "\n".join(rules.notes())
    assert 'inside words: ":" (U+003A) 3 times' in notes
    assert 'punctuation: "," (U+002C) 1 time, ":" (U+003A) 1 time' in notes
    assert "[cough] 1 time" in notes


def test_a_kept_mark_that_stands_alone_is_no_word():
    assert normalize("ba-na - -ko", keep="-") == "ba-na -ko"


@pytest.mark.parametrize(
    ("labels", "written", "normal"),
    [
        (LATIN + ":!", "O:ya, !ab a:", "o:ya !ab a:"),
        (LATIN + "ABC.,!-", "Well-known, yes!", "well-known yes"),
        ("你好吗，。", "你好，你好吗。", "你好你好吗"),
        (LATIN + "ʼ", "K'an k’an", "kʼan kʼan"),
        (LATIN + "’", "L'eau", "l’eau"),
        (LATIN + "'", "Donʼt", "don't"),
        (LATIN + "șț", "Ţară ş", "țară ș"),
        (LATIN + "ı", "KIZ ILIK SU İÇTİ.", "kız ılık su içti"),
        (LATIN, "I AM", "i am"),
        (LATIN.upper() + "'", "It's Fine.", "IT'S FINE"),
        (LATIN.upper() + "İ", "kız bir", "KIZ BİR"),
        (" οδσ", "ΟΔΟΣ", "οδοσ"),
        (RUSSIAN, "Bода и мoлoкo, iPhoneом", "вода и молоко iphoneом"),
        ("นำ้ที่", "น้ำ,ที่", "น้ำที่"),
    ],
)
def test_the_alphabet_settles_what_the_rules_leave_open(labels, written, normal):
    assert normalize(written, labels=labels) == normal


@pytest.mark.parametrize(
    ("language", "written", "normal"),
    [
        ("tr", "IRMAK İzmir ș", "ırmak izmir ş"),
        ("en", "I saw Diyarbakır", "i saw diyarbakır"),
        ("ro", "Ştiinţă", "știință"),
        ("fa", "يك", "یک"),
        ("uk", "Мʼясо м’ясо i сiль її і", "м'ясо м'ясо i сіль її і"),
        ("cv", "Çавă ӑҫта", "ҫавӑ ӑҫта"),
    ],
)
def test_the_language_settles_it_too(language, written, normal):
    assert normalize(written, language=language) == normal


def test_a_stray_dotless_i_does_not_make_a_text_turkish():
    sample = ["I live in this big city"] * 10 + ["Diyarbakır"]
    assert rules_for(labels=LATIN + "ı", sample=sample).apply("I DID") == "i did"
    assert normalize("Işık") == "ışık"


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("open [door slams] the <breath> gate{cough}", "open the gate"),
        ("so (Laughs) ++um++ yes (really)", "so yes (really)"),
        ("[T]he cat[s] <<ran off>>", "The cats <<ran off>>"),
        ("食飽未（tsia̍h-pá--buē (bē)）", "食飽未"),
        ("東京（とうきょう）へ[咳]行く", "東京へ行く"),
        ("買 CD（bé CD）", "買 CD"),
        ("買菜 (bé-tshài)", "買菜"),
        ("你好（朋友）", "你好（朋友）"),
        ("한자(漢字)는", "한자는"),
    ],
)
def test_annotations_go_even_without_normalising(written, spoken):
    assert normalize(written, normalize=False) == spoken


@pytest.mark.parametrize("mark", ["(xxx)", "xxx", "[Unclear]", "<unk>", "[inaudible 0:12]", "(( ))", "[?]"])
def test_marks_of_unintelligible_speech_are_known(mark):
    assert rules_for().is_unintelligible(f"and {mark} then")
    assert not rules_for().is_unintelligible("[noise] chapter XXX (unclear to me)")


def test_a_model_that_writes_annotations_is_scored_on_them_and_that_is_said():
    rules = rules_for(normalize=False, labels=LATIN + "[]")
    assert rules.apply("a [noise]") == "a [noise]"
    assert "count as words" in rules.notes()[0]


@pytest.mark.parametrize(
    ("corpus", "merged"),
    [
        ("știu știi ştim", "știu știi știm"),
        ("молоко и вoда", "молоко и вода"),
        ("ɛɛ tεɣ ɣ γ yyy", "ɛɛ tɛɣ ɣ ɣ yyy"),
        ("kʼaʼ k'a kꞌa", "kʼaʼ kʼa kʼa"),
        ("ǀa ǀo |a", "ǀa ǀo ǀa"),
        ("کک ك", "کک ک"),
    ],
)
def test_lookalikes_are_named_with_the_flag_that_merges_them(corpus, merged):
    warning = lookalikes.warning(Counter(corpus))
    old, new = next(pair for pair in zip(corpus, merged, strict=True) if pair[0] != pair[1])
    line = f"{text.describe(old)}, 1 time, and {text.describe(new)}, {corpus.count(new)} times: --merge_characters"
    assert line in warning
    assert normalize(corpus, merge=suggested("merge_characters", warning)) == merged


@pytest.mark.parametrize(
    "letters",
    [
        LATIN + "ıçğöşü'",  # Turkish
        LATIN + "ɖɛƒɣŋɔʋɩɑ",  # West African
        LATIN + "áéíóúέεωώ",  # Latin with two Greek vowels
        LATIN + "ǀǁǂǃ0123456789",
        RUSSIAN + "әғқңөұүһі",  # Kazakh
        "αβγδεζηθικλμνξοπρςστυφχψωάέήίόύώ",
        LATIN + "אבגדהוזחטיךכלםמןנסעףפץצקרשת\u05b9\u05c1\u05c2",
        "കാിീുൂ",  # Malayalam
        LATIN + "ー一口ロカ力ばぱ",
        "".join(map(chr, range(0x621, 0x653))),  # Arabic
    ],
)
def test_distinct_letters_raise_no_alarm(letters):
    assert lookalikes.warning(Counter(letters)) == ""


def test_a_merge_covers_both_cases_and_stand_ins():
    assert normalize("Ştim", merge="ş=ș", normalize=False) == "Știm"
    assert normalize("!Ab ka:", merge="!=ǃ, :=ː") == "ǃab kaː"


@pytest.mark.parametrize("flag", ["ab", "a=", "ab=c", "a=b=c", "a=bc"])
def test_a_malformed_merge_is_refused(flag):
    with pytest.raises(UserError, match="takes pairs"):
        merge_pairs(flag)


@needs_shared
def test_mboshi_passes_unchanged_and_raises_no_alarm():
    with open(SHARED / "corpora/mdw_mboshi/train.csv", encoding="utf-8") as table:
        transcripts = [row["transcript"] for row in csv.DictReader(table)]
    letters = Counter("".join(transcripts))
    for labels in ((), letters):
        rules = rules_for(labels=labels, sample=transcripts)
        assert [*map(rules.apply, transcripts)] == transcripts
        assert rules.notes() == []
    assert lookalikes.warning(letters) == ""


def test_what_is_read_aloud_is_never_dropped_unseen():
    normal = normalize("50% of R&D, $ ٣.")
    assert normal == "50% of r&d $ ٣"
    assert text.unspelt(normal) == ["5", "0", "%", "&", "$", "٣"]
    assert text.unspelt("二〇二〇 ma˥ don't") == []


def test_accents_come_off_latin_letters_only():
    assert text.without_accents("crème ọ̀rẹ́ ñ й が", keep="ñ") == "creme ore ñ й が"


TRICKY = st.text(st.sampled_from("aIıİЖя日ก\u0301\u200d '’‘`-.,·་׳\"א%5\t[]()")) | st.text()


@given(TRICKY)
def test_an_alphabet_built_from_normalised_text_can_spell_it(written):
    normal = normalize(written)
    assert text.clean(normal) == normal
    assert set(normalize(written, labels=set(normal))) <= set(normal)


@given(TRICKY)
def test_no_letter_is_lost_without_a_note(written):
    def letters(each):
        return sum(unicodedata.category(point) in ("Lu", "Ll", "Lo") for point in unicodedata.normalize("NFKD", each))

    rules = rules_for()
    assert letters(rules.apply(written)) >= letters(written) or rules.notes()
