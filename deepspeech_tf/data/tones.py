"""Text without what may mark tone. No text says whether its accents do, so what is ignored is always named."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

import regex

# These mark tone wherever they stand: Chao's and other tone letters, and the marks of Bopomofo, Thai, Lao and N'Ko.
_SIGN = "[\u02e5-\u02eb\ua700-\ua71f\u02c7\u02c9-\u02cb\u02d9\u0e48-\u0e4b\u0ec8-\u0ecb\u07eb-\u07f1]"
_SUPERSCRIPT_DIGIT = "[⁰¹²³⁴⁵⁶⁷⁸⁹]"
_DIGITS_AFTER_A_LETTER = r"(?<=[\p{Latin}\p{Greek}\p{Cyrillic}\p{Lm}]\p{M}*)[0-9]+"
# Acute, grave, circumflex, macron, caron and their compounds. Not the breve of й or the diaeresis of ё.
_ACCENTS = "\u0300\u0301\u0302\u0304\u030b\u030c\u030f\u1dc4-\u1dc9"
# Vietnamese, known by its hook above, also uses the tilde and the dot below. Its circumflex makes another vowel.
_HOOK_ABOVE = "\u0309"
_VIETNAMESE_ACCENTS = "\u0300\u0301\u0303\u0309\u0323"
# Only vowels and syllabic nasals bear a tone. On other letters an accent makes a new consonant, as in č and ś.
_BEARERS = "aeiouyæøœɐɑɒɔəǝɘɚɛɜɞɤɨɩɪɯɵɶʉʊʋʌʏɿʅıαεηιουωаеиоуыэюяәөүіmnŋɲ"
_MOST_SHOWN = 30


class ToneMarks:
    """Those of a set of transcripts."""

    def __init__(self, transcripts: Iterable[str]) -> None:
        written = unicodedata.normalize("NFD", " ".join(transcripts))
        accents = _VIETNAMESE_ACCENTS if _HOOK_ABOVE in written else _ACCENTS
        accent = rf"[{accents}](?<=(?i:[{_BEARERS}])\p{{M}}+)"
        sign = f"{_SIGN}|{_SUPERSCRIPT_DIGIT}|{_DIGITS_AFTER_A_LETTER}"
        self._mark = regex.compile(f"{accent}|{sign}")
        self._signs = sorted(set("".join(regex.findall(sign, written))))
        marked = Counter(regex.findall(r"\P{M}\p{M}+", written))
        self._accented = sorted(unicodedata.normalize("NFC", each) for each in marked if regex.search(accent, each))

    def __bool__(self) -> bool:
        return bool(self._signs or self._accented)

    @property
    def name(self) -> str:
        return "tone marks" if self._signs and not self._accented else "accents or tone marks"

    def remove(self, text: str) -> str:
        bare = self._mark.sub("", unicodedata.normalize("NFD", text))
        return " ".join(unicodedata.normalize("NFC", bare).split())

    def describe(self) -> str:
        parts = []
        if self._signs:  # a combining sign is shown on a dotted circle
            parts.append(" ".join(regex.sub(r"\p{M}", "\u25cc\\g<0>", each) for each in self._signs))
        if self._accented:
            changes = [f"{each} as {self.remove(each)}" for each in self._accented[:_MOST_SHOWN]]
            more = ", ..." if len(self._accented) > _MOST_SHOWN else ""
            parts.append(f"accents, which mark tone only in some languages ({', '.join(changes)}{more})")
        return f"The rates without {self.name} leave out {', and '.join(parts)}."
