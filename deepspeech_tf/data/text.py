"""Transcripts: the cleaning that always applies, and the optional normalisation."""

import re
import shlex
import unicodedata
from collections.abc import Container, Iterable

# Terminal colours, byte-order mark, soft hyphen, word joiner and direction marks: never spoken,
# and invisible in an editor.
# The joiners U+200C and U+200D stay, since Persian and Indic spelling need them.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\ufeff\u00ad\u2060\u200b\u200e\u200f\u061c\u202a-\u202e\u2066-\u2069]")
_CONTROL = re.compile("[\x00-\x1f\x7f]")
_JOINERS = "\u200c\u200d"
# What people type for an apostrophe. The modifier letters U+02BB and U+02BC are letters, and stay.
_APOSTROPHES = "'\u2019\u2018`\u00b4\u055a"
_OPENING_QUOTES = _APOSTROPHES + "\u201a\u201b"
# Punctuation to Unicode, but spelling inside a word: Catalan's middle dot, Hebrew's gershayim, Tibetan's
# syllable mark.
_WORD_INTERNAL = "\u00b7\u05f4\u0f0b"
_GERESH = "\u05f3"  # changes the sound of the Hebrew letter before it, even a word's last
# Punctuation to Unicode, but read aloud as words. Dropping one would make the transcript wrong.
SPOKEN_SIGNS = "%&@#\u00a7\u2030\u066a"
# Ornament inside a word: Arabic's stretching stroke, variation selectors, and Armenian's stress, ! and ?
_ORNAMENT = re.compile("[\u0640\ufe00-\ufe0f\U000e0100-\U000e01ef\u055b\u055c\u055e]")
# Ligatures, positional Arabic forms, and full- and half-width forms: other shapes of ordinary characters.
_GLYPH_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefc\uff01-\uffee]+")
_TYPED_GERSHAYIM = re.compile('(?<=[\u05d0-\u05ea])"(?=[\u05d0-\u05ea]\\b)')
_DOTLESS_I_LANGUAGES = ("tr", "az", "crh", "gag")


def remove_invisible(text: str) -> str:
    return _INVISIBLE.sub("", text)


def clean(text: str) -> str:
    """The same words in one spelling: NFC, no invisible marks, single plain spaces."""
    if not text.isprintable():
        text = _CONTROL.sub(" ", remove_invisible(text))
    return " ".join(unicodedata.normalize("NFC", text).split())


def garbling_code_page(texts: Iterable[str]) -> str:
    """The code page that UTF-8 was mistaken for, if that explains most characters beyond ASCII. Else ""."""
    joined = " ".join(texts)
    foreign = sum(not character.isascii() for character in joined)
    for code_page in ("cp1252", "cp1251", "cp1250", "cp1256", "mac_roman"):
        restored = joined.encode(code_page, "replace").decode(errors="ignore")
        explained = sum(len(character.encode()) for character in restored if not character.isascii())
        if explained >= max(4, 0.7 * foreign):
            return code_page
    return ""


def is_letter(character: str) -> bool:
    return character != "" and unicodedata.category(character)[0] in "LM"


def is_unspaced(character: str) -> bool:
    """Is it from a script that puts no spaces between words (Chinese, Japanese)?"""
    return (
        character != ""
        and unicodedata.east_asian_width(character) in "WF"
        and not unicodedata.name(character, "").startswith("HANGUL")
    )


_is_unspaced = is_unspaced


def gap(before: str, after: str) -> str:
    """What takes the place of something that is removed between two characters."""
    return "" if is_unspaced(before) or is_unspaced(after) else " "


def _spells(character: str) -> bool:
    return is_letter(character) and not is_unspaced(character)


def _apostrophes(text: str) -> set[int]:
    """The positions of the single quotes that are spelling (don't, po', 'n) and not quotation marks."""
    kept, unclosed = set(), []
    for match in re.finditer(f"[{_OPENING_QUOTES}]", text):
        index = match.start()
        before, after = text[index - 1 : index], text[index + 1 : index + 2]
        if _spells(before) and _spells(after):
            kept.add(index)
        elif after.isalnum() and not before.isalnum():
            unclosed.append(index)
            if match[0] in "'\u2019" and _spells(after) and not after.isupper():
                kept.add(index)
        elif unclosed:
            kept.discard(unclosed.pop())
        elif _spells(before):
            kept.add(index)
    return {index for index in kept if text[index] in _APOSTROPHES}


def normalize(text: str, language: str = "") -> str:
    """Lower case without punctuation. Letters, combining marks, digits and symbols stay.

    `language`, a code such as "tr", settles whether I is the capital of i or of the dotless ı.
    Without it, I is dotless in a text that holds an ı.
    """
    text = _GLYPH_FORMS.sub(lambda forms: unicodedata.normalize("NFKC", forms[0]), text)
    text = _TYPED_GERSHAYIM.sub("\u05f4", clean(_ORNAMENT.sub("", text)))
    dotless = language.split("-")[0].lower() in _DOTLESS_I_LANGUAGES if language else "\u0131" in text
    # Python lowers the dotted capital to two code points.
    text = (text.replace("I", "\u0131") if dotless else text).replace("\u0130", "i")
    if text.replace(" ", "").isalnum():
        return clean(text.lower())
    apostrophes = _apostrophes(text)
    kept: list[str] = []
    for index, character in enumerate(text):
        category = unicodedata.category(character)
        if category[0] in "LMN" or character == " ":
            kept.append(character)
            continue
        before, after = kept[-1] if kept else "", text[index + 1 : index + 2]
        if index in apostrophes:
            kept.append("'")
        elif character in _JOINERS:
            kept += [character] * is_letter(before)
        elif (
            (category[0] != "P" and category != "Cc" and character not in _APOSTROPHES)
            or character in SPOKEN_SIGNS
            or (_spells(before) and (character == _GERESH or (character in _WORD_INTERNAL and _spells(after))))
        ):
            kept.append(character)
        elif not is_unspaced(before) and not is_unspaced(after):
            kept.append(" ")
    return clean("".join(kept).lower())


def unspelt(text: str) -> list[str]:
    """The digits and symbols of a normalised text: what is read aloud in words that the text lacks."""
    return [character for character in dict.fromkeys(text) if _is_unspelt(character)]


def _is_unspelt(character: str) -> bool:
    category = unicodedata.category(character)
    if category == "Sk":  # beyond Latin-1 these are tone marks
        return ord(character) < 0x100 or is_unspaced(character)
    # U+3007 is the zero of Chinese numerals, and read like any other character.
    return character in SPOKEN_SIGNS or (category[0] in "NS" and character != "\u3007")


def without_accents(text: str, keep: Container[str] = ()) -> str:
    """Latin letters lose their accents. In other scripts a mark often makes another letter (й, が)."""

    def bare(letter: re.Match[str]) -> str:
        base = unicodedata.normalize("NFD", letter[0])[0]
        return base if letter[0] not in keep and unicodedata.name(base, "").startswith("LATIN") else letter[0]

    return re.sub("[^\u0300-\u036f][\u0300-\u036f]*", bare, text)


def quoted(characters: str) -> str:
    """For a shell. Unlike `shlex.quote`, it leaves an apostrophe readable where it can."""
    is_safe_in_double_quotes = not set(characters) & set('"$`\\!')
    return f'"{characters}"' if "'" in characters and is_safe_in_double_quotes else shlex.quote(characters)


def describe(character: str) -> str:
    """A label as an error message shows it: `"é" (U+00E9)`."""
    if character == " ":
        return "the space"
    codes = " ".join(f"U+{ord(point):04X}" for point in character)
    return f'"{character}" ({codes})' if character.isprintable() else codes
