"""Transcripts: the cleaning that always applies, and the optional normalisation."""

import re
import unicodedata

# Byte-order mark, soft hyphen, word joiner and direction marks: never spoken, and invisible in an editor.
# The joiners U+200C and U+200D stay, since Persian and Indic spelling need them.
_INVISIBLE = re.compile("[\ufeff\u00ad\u2060\u200b\u200e\u200f\u061c\u202a-\u202e\u2066-\u2069]")
_APOSTROPHES = "'\u2019"
# Punctuation to Unicode, but spelling inside a word: the apostrophe, Catalan's middle dot, Hebrew's
# geresh and gershayim, Tibetan's syllable mark.
_WORD_INTERNAL = _APOSTROPHES + "\u00b7\u05f3\u05f4\u0f0b"


def remove_invisible(text: str) -> str:
    return _INVISIBLE.sub("", text)


def clean(text: str) -> str:
    """The same words in one spelling: NFC, no invisible marks, single plain spaces."""
    return " ".join(unicodedata.normalize("NFC", remove_invisible(text)).split())


def _is_letter(character: str) -> bool:
    return character != "" and unicodedata.category(character)[0] in "LM"


def _is_unspaced(character: str) -> bool:
    """Is it from a script that puts no spaces between words (Chinese, Japanese)?"""
    return (
        character != ""
        and unicodedata.east_asian_width(character) in "WF"
        and not unicodedata.name(character, "").startswith("HANGUL")
    )


def normalize(text: str) -> str:
    """Lower case without punctuation. Letters, combining marks, digits and symbols stay."""
    # Python lowers the Turkish dotted capital to two code points.
    text = clean(text).replace("\u0130", "i").lower()
    kept = []
    for index, character in enumerate(text):
        if unicodedata.category(character)[0] != "P" and character != "`":
            kept.append(character)
            continue
        before, after = text[index - 1 : index], text[index + 1 : index + 2]
        if character in _WORD_INTERNAL and _is_letter(before) and _is_letter(after):
            kept.append("'" if character in _APOSTROPHES else character)
        elif character in "\u055b\u055c\u055e":  # Armenian writes ! and ? over a word's stressed vowel
            continue
        elif not (kept and _is_unspaced(kept[-1])) and not _is_unspaced(after):
            kept.append(" ")
    return clean("".join(kept))


def describe(character: str) -> str:
    """A label as an error message shows it: `"é" (U+00E9)`."""
    if character == " ":
        return "the space"
    codes = " ".join(f"U+{ord(point):04X}" for point in character)
    return f'"{character}" ({codes})' if character.isprintable() else codes
