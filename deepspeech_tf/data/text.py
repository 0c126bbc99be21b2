"""Transcripts: the cleaning that always applies, and what kind each character is. `spelling` has the text rules."""

import re
import shlex
import unicodedata
from collections.abc import Container, Iterable

# Terminal colours, byte-order mark, soft hyphen, word joiner and direction marks: never spoken,
# and invisible in an editor.
# The joiners U+200C and U+200D stay, since Persian and Indic spelling need them.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\ufeff\u00ad\u2060\u200b\u200e\u200f\u061c\u202a-\u202e\u2066-\u2069]")
_CONTROL = re.compile("[\x00-\x1f\x7f]")
# Punctuation to Unicode, but read aloud as words. Dropping one would make the transcript wrong.
SPOKEN_SIGNS = "%&@#\u00a7\u2030\u066a"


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


def is_several_characters(label: str) -> bool:
    """As in tɕʰ or ng. A letter with its combining marks is one."""
    return any(unicodedata.category(point)[0] != "M" for point in label[1:])


def is_unspaced(character: str) -> bool:
    """Is it from a script that puts no spaces between words (Chinese, Japanese)?"""
    return (
        character != ""
        and unicodedata.east_asian_width(character) in "WF"
        and not unicodedata.name(character, "").startswith("HANGUL")
    )


def gap(before: str, after: str) -> str:
    """What takes the place of something that is removed between two characters."""
    return "" if is_unspaced(before) or is_unspaced(after) else " "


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
