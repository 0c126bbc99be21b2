"""The text rules: how written text becomes the labels that a model learns, with a count of all that they change."""

import functools
import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

import regex

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.console import count
from deepspeech_tf.data import annotations, lookalikes, text
from deepspeech_tf.errors import UserError

Row = TypeVar("Row")

_TYPED_APOSTROPHES = "'\u2019\u2018`\u00b4\u055a"
_APOSTROPHE_LETTERS = "\u02bc\u02bb\ua78c"  # letters to Unicode, so never taken for quotation marks
_SINGLE_QUOTE = regex.compile(f"[{_TYPED_APOSTROPHES}\u201a\u201b]")
_TONE_SIGNS = frozenset("⁰¹²³⁴⁵⁶⁷⁸⁹˥˦˧˨˩꞉꞊")
_JOINERS = "\u200c\u200d"
_MIDDLE_DOT, _GERESH, _GERSHAYIM, _TSHEG = "\u00b7", "\u05f3", "\u05f4", "\u0f0b"
_KNOWN_MARKS = f"'{_JOINERS}{_MIDDLE_DOT}{_GERESH}{_GERSHAYIM}{_TSHEG}"  # each has a rule of its own
_PROSE_MARK = regex.compile(r"(?![.:!?])\p{Terminal_Punctuation}")  # those four are letters in some languages
# Ornament inside a word: Arabic's stretching stroke, variation selectors, and Armenian's stress, ! and ?
_ORNAMENT = regex.compile("[\u0640\ufe00-\ufe0f\U000e0100-\U000e01ef\u055b\u055c\u055e]")
# Other shapes of ordinary characters: Catalan's ŀ, ligatures, positional Arabic forms, full- and half-width forms.
_GLYPH_FORMS = regex.compile("[\u013f\u0140\ufb00-\ufdff\ufe70-\ufefc\uff01-\uffee]")
_TYPED_GERSHAYIM = regex.compile('(?<=[\u05d0-\u05ea])"(?=[\u05d0-\u05ea]\\b)')
_TYPED_MIDDLE_DOT = regex.compile("(?<=[lL])[\u2022\u2027\u2219\u22c5](?=[lL])")
_NOT_ALPHANUMERIC = regex.compile(r"[^\p{L}\p{M}\p{N} ]")
_CAPITAL_IN_WORD = regex.compile(r"(?<=\p{Ll}\p{M}?)\p{Lu}")
_LATIN_BESIDE_CYRILLIC = regex.compile(r"\p{Latin}\p{M}*\p{Cyrillic}|\p{Cyrillic}\p{M}*\p{Latin}")
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_MERGE_PAIR = regex.compile(r"[, ]*(\S\p{M}*)=(\S\p{M}*)(?=[, ]|$)[, ]*")
_MOST_SHOWN = 8
SAMPLE_LINES = 5000  # enough of a text to show its habits

# What a language's code settles.
_DOTLESS_I = ("tr", "az", "crh", "gag")
_CYRILLIC = ("ru", "uk", "be", "bg", "mk", "kk", "ky", "tt", "ba", "cv", "os", "mn", "sah", "mhr", "mrj", "myv", "mdf")
_NO_INITIAL_GLOTTAL_STOP = ("en", "de", "fr", "es", "pt", "it", "ca", "nl", "sv", "da", "pl", "ru", "uk", "tr")
_ONE_LETTER = {
    "ro": {"ş": "ș", "ţ": "ț"},
    **{language: {"ș": "ş"} for language in (*_DOTLESS_I, "kmr", "tk")},
    **{language: {"ي": "ی", "ك": "ک"} for language in ("fa", "ur")},
    **{language: {"\u02bc": "'"} for language in ("en", "fr", "it", "ca", "uk", "be")},
}
# Each of these gives way to the other spelling of its letter, in an alphabet that has only that one.
_SECOND_SPELLINGS = {"ş": "ș", "ș": "ş", "ţ": "ț", "ț": "ţ", "ς": "σ", "\u02bc": "'"}

# The kinds of change that are counted.
_ANNOTATIONS = "Removed annotations, which are not speech"
_KEPT_ANNOTATIONS = "Annotations count as words, since the alphabet has their brackets"
_ASIDES = "Took the words in round brackets for speech"
_PUNCTUATION = "Removed punctuation"
_IN_WORDS = "Removed marks from inside words"
_QUOTES = "Took apostrophes around words for quotation marks"
_CAPITALS = "Lower-cased capitals inside words"
_MERGED = "Wrote one character as another"
_FOR_ALPHABET = "Kept marks that the alphabet has"
_FIXED_ADVICE = {
    _KEPT_ANNOTATIONS: " --normalize_text removes them, and so does an alphabet without brackets.",
    _ASIDES: " If they were not spoken, put them in square brackets.",
    _PUNCTUATION: " --keep_characters keeps any that are letters.",
    _MERGED: " --keep_characters keeps any of them as it is.",
    _FOR_ALPHABET: "",
}


class TextRules:
    """Text as people wrote it -> text as a model spells it.

    Annotations always go, and --merge_characters always applies. --normalize_text also folds case and strips
    punctuation. Where that leaves a choice, it is settled by --keep_characters, by the `labels` of the alphabet
    that must spell the result, by a `language` code such as "tr", and by a `sample` of the text.
    """

    def __init__(
        self, options: TextOptions, labels: Collection[str] = (), language: str = "", sample: Iterable[str] = ()
    ) -> None:
        self._normalize = options.normalize_text
        whole = {unicodedata.normalize("NFC", label) for label in labels}
        self._long_labels = set(filter(text.is_several_characters, whole))
        short = whole - self._long_labels
        self._labels = short | set("".join(self._long_labels))  # the rules go by character, so k' counts as k and '
        self._language = language.replace("_", "-").split("-")[0].lower()
        self._changes: dict[str, Counter[str]] = defaultdict(Counter)
        self._examples: dict[str, str] = {}
        sample = list(sample)
        self._sample_letters = Counter("".join(sample))

        capitals, small = (sum(map(test, self._labels)) for test in (str.isupper, str.islower))
        self._upper_case = capitals > 4 * small
        self._dotless_i = self._has_dotless_i(self._sample_letters)
        self._apostrophe = next((each for each in f"'{_APOSTROPHE_LETTERS}\u2019" if each in self._labels), "'")
        self._quotes_are_letters = _apostrophes_outnumber_quotes(sample)

        self._typed_keep = unicodedata.normalize("NFC", options.keep_characters)
        self._merges = self._settled_merges()
        for old, new in merge_pairs(options.merge_characters):
            if len(old.upper()) == len(old) and old.upper() != old.lower():  # not ß, whose capitals are SS
                self._merges |= {old.upper(): new.upper(), old.lower(): new.lower()}
            self._merges[old] = new
            if not old.isalpha() and old != "'":
                self._typed_keep += old  # a stand-in, such as ! for a click, must survive to be merged
        marks = {label for label in self._labels if _is_strippable(label[0])} - {self._apostrophe, *_KNOWN_MARKS}
        # An alphabet with commas, or with both cases, was made from prose, and its punctuation spells nothing.
        has_both_cases = any(map(str.isupper, short)) and small > 0 and not self._upper_case
        is_prose = any(map(_PROSE_MARK.match, marks)) or has_both_cases
        self._alphabet_marks = marks & {"-", ":"} if is_prose else marks - set("()")
        self._kept_at_edges = set() if is_prose else self._alphabet_marks - {"."}
        brackets = [pair for pair in ("[]", "<>", "{}") if set(pair) <= self._labels and not self._normalize]
        self._alphabet_brackets = "".join(brackets)

    def apply(self, written: str) -> str:
        result, removed = annotations.remove(text.clean(written), self._typed_keep + self._alphabet_brackets)
        for annotation in removed:
            self._count(_ANNOTATIONS, annotation)
        if self._alphabet_brackets:
            for annotation in annotations.remove(result, self._typed_keep)[1]:
                self._count(_KEPT_ANNOTATIONS, annotation)
        if self._normalize:
            result = self._normalized(result)
        for old, new in self._merges.items():
            if old in result and old != new:
                self._changes[_MERGED][f"{old} {new}"] += result.count(old)
                result = unicodedata.normalize("NFC", result.replace(old, new))
        return result

    def is_unintelligible(self, written: str) -> bool:
        return annotations.is_unintelligible(written, self._typed_keep + self._alphabet_brackets)

    def match_case(self, written: str) -> str:
        """In lower case, or in capitals for an alphabet of capitals."""
        if self._own_case.isdisjoint(written):
            return self._folded(written)
        runs = itertools.groupby(written, self._own_case.__contains__)
        return "".join("".join(run) if is_kept else self._folded("".join(run)) for is_kept, run in runs)

    def notes(self) -> list[str]:
        """A line for each kind of change so far, with its counts and the flag that prevents it."""
        lines = []
        for kind, changes in self._changes.items():
            shown = [f"{_shown(kind, what)} {count(times, 'time')}" for what, times in changes.most_common(_MOST_SHOWN)]
            if rest := len(changes) - len(shown):
                shown.append(f"and {rest:,} more")
            example = f', as in "{self._examples[kind]}"' if kind in self._examples else ""
            lines.append(f"{kind}: {', '.join(shown)}{example}.{self._advice(kind, changes)}")
        return lines

    def _advice(self, kind: str, changes: Counter[str]) -> str:
        if kind in _FIXED_ADVICE:
            return _FIXED_ADVICE[kind]
        marks = (what[0] + what[-1] for what, _ in changes.most_common(_MOST_SHOWN))  # an annotation's two brackets
        keep = "".join(dict.fromkeys(self._typed_keep + "".join(marks)))
        return f" To keep them: --keep_characters={text.quoted(keep)}"

    def _count(self, kind: str, what: str, example: str = "") -> None:
        self._changes[kind][what] += 1
        if example:
            self._examples.setdefault(kind, example[:40])

    def _can_spell(self, character: str) -> bool:
        return not self._labels or character in self._labels

    def _has_dotless_i(self, letters: Counter[str]) -> bool:
        """Is I the capital of ı, as in Turkish? A few Turkish names in another language's text do not make it so."""
        if self._language:
            return self._language in _DOTLESS_I
        signs = letters["ı"] + letters["İ"]
        is_stray = letters["i"] >= 30 and signs < 0.05 * letters["i"]
        return (bool(self._labels & {"ı", "İ"}) if self._labels else signs > 0) and not is_stray

    def _settled_merges(self) -> dict[str, str]:
        if not self._normalize:
            return {}
        merges = {old: new for old, new in _ONE_LETTER.get(self._language, {}).items() if self._can_spell(new)}
        for old, new in _SECOND_SPELLINGS.items():
            if new in self._labels and old not in self._labels:
                merges[old] = new
        return {old: new for old, new in merges.items() if old not in self._typed_keep}

    @functools.cached_property
    def _cyrillic_for(self) -> dict[str, str]:
        """For a language that is written in Cyrillic alone, its letter for each Latin one that looks the same."""
        scripts = set(map(lookalikes.script, self._labels))
        if not (self._language in _CYRILLIC or ("CYRILLIC" in scripts and "LATIN" not in scripts)):
            return {}
        known = [each.lower() for each, _ in self._sample_letters.most_common() if self._can_spell(each.lower())]
        cyrillic = [
            each for each in dict.fromkeys(known + sorted(self._labels)) if lookalikes.script(each) == "CYRILLIC"
        ]
        cyrillic += [each.upper() for each in cyrillic]
        latin = (chr(point) for point in range(0x41, 0x260) if lookalikes.script(chr(point)) == "LATIN")
        pairs = {each: lookalikes.nearest(each, cyrillic) for each in latin if each not in self._typed_keep}
        return {old: new for old, new in pairs.items() if new}

    @functools.cached_property
    def _own_case(self) -> set[str]:
        """The letters whose case stays: the user's own, labels that lack their other case, and the S of a label tS."""
        kept = {*self._typed_keep, *(each for each in self._labels if self._folded(each) not in self._labels)}
        kept.update(each for label in self._long_labels for each in label[1:])
        if not self._labels:  # Cherokee is written in what Unicode calls its capitals
            kept.update(map(chr, range(0x13A0, 0x13F6)))
        return {each for each in kept if self._folded(each) != each}

    def _folded(self, written: str) -> str:
        if self._upper_case:
            return (written.replace("i", "İ") if self._dotless_i else written).upper()
        # Python would lower İ to two code points.
        return (written.replace("I", "ı") if self._dotless_i else written).replace("İ", "i").lower()

    def _normalized(self, written: str) -> str:
        if not written.isascii():
            written = text.clean(_ORNAMENT.sub(self._without_ornament, _GLYPH_FORMS.sub(self._plain_form, written)))
            written = _TYPED_MIDDLE_DOT.sub(_MIDDLE_DOT, written) if self._can_spell(_MIDDLE_DOT) else written
            written = _TYPED_GERSHAYIM.sub(_GERSHAYIM, written) if self._can_spell(_GERSHAYIM) else written
        if _LATIN_BESIDE_CYRILLIC.search(written) and self._cyrillic_for:
            written = _WORD.sub(self._in_cyrillic, written)
        if _NOT_ALPHANUMERIC.search(written):
            if "(" in written and "(" not in self._typed_keep:
                for aside in regex.findall(r"\([^()]{1,80}\)", written):
                    self._count(_ASIDES, aside)
            written = " ".join(map(self._without_punctuation, self._without_quotes(written).split()))
        if not self._upper_case:
            for capital in _CAPITAL_IN_WORD.findall(written):
                if capital not in self._own_case:
                    self._count(_CAPITALS, capital)
        return text.clean(self.match_case(written))

    def _plain_form(self, match: regex.Match[str]) -> str:
        is_kept = match[0] in self._typed_keep or (match[0].isalpha() and match[0].lower() in self._labels)
        return match[0] if is_kept else unicodedata.normalize("NFKC", match[0])

    def _without_ornament(self, match: regex.Match[str]) -> str:
        if match[0] in self._typed_keep or match[0] in self._labels:
            return match[0]
        self._count(_IN_WORDS, match[0])
        return ""

    def _in_cyrillic(self, match: regex.Match[str]) -> str:
        """A Cyrillic word loses its Latin look-alikes. A Latin word, even with a Cyrillic ending, stays."""
        word = match[0]
        latin = regex.findall(r"\p{Latin}", word)
        if not regex.search(r"\p{Cyrillic}", word) or not all(each in self._cyrillic_for for each in latin):
            return word
        for each in latin:
            self._count(_MERGED, f"{each} {self._cyrillic_for[each]}")
        return "".join(self._cyrillic_for.get(each, each) for each in word)

    def _without_quotes(self, written: str) -> str:
        """Single quotation marks go. What is left of that shape is spelling."""
        if not _SINGLE_QUOTE.search(written) or "'" in self._typed_keep:
            return written
        pairs, initial, _ = _edge_apostrophes(written)
        quotes = [at for pair in pairs for at in pair if not self._quotes_are_letters]
        if self._language in _NO_INITIAL_GLOTTAL_STOP:  # there 'n and 'tis are spelling, but 'Go opens a quotation
            quotes += [at for at in initial if written[at + 1].isupper() or written[at] not in "'\u2019"]
        characters = list(written)
        for at in quotes:
            if written[at] not in self._typed_keep and written[at] not in self._kept_at_edges:
                self._count(_QUOTES, "'", written)
                characters[at] = text.gap(written[at - 1 : at], written[at + 1 : at + 2])
        return "".join(characters)

    def _without_punctuation(self, word: str) -> str:
        if not _NOT_ALPHANUMERIC.search(word):
            return word
        has_letters = any(map(str.isalnum, word))
        kept: list[str] = []
        for at, mark in enumerate(word):
            before, after = kept[-1] if kept else "", word[at + 1 : at + 2]
            if not _is_strippable(mark) or (has_letters and mark in self._typed_keep):
                kept.append(mark)
            elif spelt := has_letters and self._as_spelling(mark, before, after):
                kept.append(spelt)
            else:
                # Quotes, brackets and Spanish ¿ ¡ open a word as punctuation. Anything else there may be a click.
                opens = not before.strip() and unicodedata.category(mark) in ("Po", "Pd") and mark not in '"¿¡…—–'
                following = word[at + 1 : at + 3].removeprefix(mark)[:1]  # it may be doubled, as in //ara and a::
                if _spells(following) and (_spells(before) or opens):
                    self._count(_IN_WORDS, mark, word)
                else:
                    self._count(_PUNCTUATION, mark)
                if mark not in _JOINERS and self._can_spell(" ") and (gap := text.gap(before, after)):
                    kept.append(gap)
        return "".join(kept)

    def _as_spelling(self, mark: str, before: str, after: str) -> str:
        """The label for a punctuation mark that is part of its word here. Else ""."""
        if mark in self._kept_at_edges or (mark in self._alphabet_marks and _spells(before) and _spells(after)):
            self._count(_FOR_ALPHABET, mark)
            return mark
        inside = all(text.is_letter(each) and _spells(each) for each in (before, after))
        if mark in _TYPED_APOSTROPHES:
            at_edge = (_spells(before) or _spells(after)) and self._can_spell(self._apostrophe)
            if not (inside or at_edge):
                return ""
            if mark != self._apostrophe:
                self._count(_MERGED, f"{mark} {self._apostrophe}")
            return self._apostrophe
        if mark in _JOINERS:
            spells = text.is_letter(before)
        elif mark == _MIDDLE_DOT and not inside:  # a length mark after a Latin letter, a semicolon after a Greek one
            spells = _spells(before) and lookalikes.script(before) != "GREEK" and self._can_spell(mark)
        else:
            spells = (mark == _GERESH and _spells(before)) or (inside and mark in (_MIDDLE_DOT, _GERSHAYIM, _TSHEG))
        return mark if spells else ""


def evenly_sampled(rows: Sequence[Row]) -> Sequence[Row]:
    return rows[:: 1 + len(rows) // SAMPLE_LINES]


def merge_pairs(flag: str) -> list[tuple[str, str]]:
    """The (old, new) pairs of --merge_characters."""
    flag = unicodedata.normalize("NFC", flag)
    if _MERGE_PAIR.sub("", flag):
        raise UserError(f'--merge_characters takes pairs of characters, as in "ş=ș,ţ=ț", and not "{flag}".')
    return _MERGE_PAIR.findall(flag)


def _shown(kind: str, what: str) -> str:
    if kind == _MERGED:
        old, new = what.split(" ")
        return f"{text.describe(old)} as {text.describe(new)}"
    return what[:40] if kind in (_ANNOTATIONS, _KEPT_ANNOTATIONS, _ASIDES) else text.describe(what)


def _is_strippable(character: str) -> bool:
    is_punctuation = unicodedata.category(character)[0] == "P" and character not in text.SPOKEN_SIGNS
    return is_punctuation or character in _TYPED_APOSTROPHES or character in _JOINERS or character < " "


def _spells(character: str) -> bool:
    """Is it a letter or a tone sign, of a script in which a mark next to it could belong to the word?"""
    return (text.is_letter(character) or character in _TONE_SIGNS) and not text.is_unspaced(character)


def _edge_apostrophes(written: str) -> tuple[list[tuple[int, int]], list[int], list[int]]:
    """Where single quotes stand at the edges of words: the pairs, then the unpaired initial and final ones."""
    runs: list[list[int]] = [[-1]]  # each holds an initial mark, and the final ones before the next initial one
    for match in _SINGLE_QUOTE.finditer(written):
        at = match.start()
        before, after = written[at - 1 : at], written[at + 1 : at + 2]
        if after.isalnum() and not (before.isalnum() or text.is_letter(before)):
            runs.append([at])
        elif not (_spells(before) and _spells(after)):
            runs[-1].append(at)
    pairs, initial, final = [], [], runs[0][1:]
    for opening, *ends in runs[1:]:
        if not ends:
            initial.append(opening)
            continue
        # A mark after punctuation can only close the quotation. Else the last one does, as in 'the dogs' bowls'.
        closing = next((at for at in ends if not _spells(written[at - 1])), ends[-1])
        pairs.append((opening, closing))
        final += [at for at in ends if at != closing]
    return pairs, initial, [at for at in final if _spells(written[at - 1 : at])]


def _apostrophes_outnumber_quotes(sample: Iterable[str]) -> bool:
    """Do words so often begin and end with an apostrophe that a pair is two glottal stops, and not a quotation?"""
    pairs = initial = final = 0
    for written in sample:
        found = _edge_apostrophes(written)
        pairs, initial, final = pairs + len(found[0]), initial + len(found[1]), final + len(found[2])
    return min(initial, final) > pairs / 2
