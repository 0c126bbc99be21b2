"""The labels that a model predicts, and DeepSpeech's alphabet file."""

import contextlib
import functools
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import regex

from deepspeech_tf import files
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.console import log
from deepspeech_tf.data import text
from deepspeech_tf.errors import UserError

FILE_HEADER = "# One label a line, in order. A line of one space is the space."
_FULL_LETTER = regex.compile(r"[\p{Lu}\p{Ll}\p{Lo}]")  # not ʰ, ː or ˥, which only modify one
_SIGN_OF_A_NOTE = regex.compile(r"""[,;"<>\[\]]|^//|^[-=*]{2}|\p{Han}{2}|.{13}""")
_MOST_LETTERS, _MOST_LETTERS_IN_FIRST_LABEL = 4, 2  # "char" or "IPA" on the first line is a header


@dataclass(frozen=True)
class Alphabet:
    """Labels numbered from 0. The CTC blank comes after the last. A label may be several characters, such as tɕʰ.

    In bytes mode there are 255 labels, each a UTF-8 byte minus one, and `labels` is empty.
    """

    labels: tuple[str, ...] = ()
    bytes_mode: bool = False
    origin: str = field(default="the alphabet", compare=False)  # for messages

    @property
    def blank(self) -> int:
        return 255 if self.bytes_mode else len(self.labels)

    @property
    def num_classes(self) -> int:
        return self.blank + 1

    @property
    def space(self) -> int | None:
        return ord(" ") - 1 if self.bytes_mode else self._indices.get(" ")

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        pairs = reversed(list(enumerate(self.labels)))
        return {unicodedata.normalize("NFC", label): index for index, label in pairs}

    @functools.cached_property
    def _longest_label(self) -> int:
        return max(map(len, self._indices), default=1)

    @property
    def long_labels(self) -> list[str]:
        return [label for label in self.labels if text.is_several_characters(label)]

    def spell(self, transcript: str) -> tuple[list[int], list[str]]:
        """A cleaned transcript's labels, and the characters in it that the alphabet lacks.

        The longest label that matches is taken, unless only a shorter one lets the rest be spelt.
        """
        if self.bytes_mode:
            return [byte - 1 for byte in transcript.encode() if byte], ["\0"] * transcript.count("\0")
        indices = self._indices
        if self._longest_label == 1:
            with contextlib.suppress(KeyError):
                return list(map(indices.__getitem__, transcript)), []
        # From the end backwards: the best piece to begin with at each place, and how many characters then stay unknown.
        pieces, misses = [""] * len(transcript), [0] * (len(transcript) + 1)
        for start in reversed(range(len(transcript))):
            piece = transcript[start]
            pieces[start], misses[start] = piece, misses[start + 1] + (not self._labels_of(piece))
            for end in range(start + 2, min(start + self._longest_label, len(transcript)) + 1):
                if transcript[start:end] in indices and misses[end] <= misses[start]:
                    pieces[start], misses[start] = transcript[start:end], misses[end]
        labels, unknown, start = [], [], 0
        while start < len(transcript):
            if spelt := self._labels_of(pieces[start]):
                labels += spelt
            else:
                unknown.append(pieces[start])
            start += len(pieces[start])
        return labels, unknown

    def _labels_of(self, piece: str) -> list[int]:
        """Empty if it cannot be spelt. An alphabet may hold a letter and its accent as two labels."""
        if piece in self._indices:
            return [self._indices[piece]]
        parts = unicodedata.normalize("NFD", piece)
        return [self._indices[part] for part in parts] if all(part in self._indices for part in parts) else []

    def encode(self, transcript: str) -> list[int]:
        labels, unknown = self.spell(transcript)
        if unknown:
            raise UserError(f'{text.describe(unknown[0])} in "{transcript}" is not in {self.origin}.')
        return labels

    def decode(self, labels: Iterable[int]) -> str:
        if self.bytes_mode:
            spelt = bytes(label + 1 for label in labels).decode(errors="replace")
        else:
            spelt = "".join(self.labels[label] for label in labels)
        return unicodedata.normalize("NFC", spelt)

    def to_text(self) -> str:
        lines = [
            f"\\{label}" if label[0] == "#" or _is_escaped(label) or _looks_like_a_note(label, index == 0) else label
            for index, label in enumerate(self.labels)
        ]
        return "\n".join([FILE_HEADER, *lines, ""])

    def summary(self) -> str:
        return f"{self.blank} labels: {_listed(self.labels)}"

    def difference(self, other: "Alphabet") -> str:
        """How `other` differs from this alphabet, as indented lines."""
        if self.bytes_mode or other.bytes_mode:
            in_bytes, in_letters = (self, other) if self.bytes_mode else (other, self)
            return f"  {in_bytes.origin} is UTF-8 bytes; {in_letters.origin} has {in_letters.blank} labels"
        lines = [f"  {each.origin} has {each.summary()}" for each in (self, other)]
        for one, another in ((self, other), (other, self)):
            if only := [label for label in one.labels if label not in another.labels]:
                lines.append(f"  only in {one.origin}: {_listed(only)}")
        if set(self.labels) == set(other.labels):
            lines.append("  the labels are the same, but their order differs")
        return "\n".join(lines)


def _listed(labels: Sequence[str], most: int = 80) -> str:
    shown = " ".join("(space)" if label == " " else label for label in labels[:most])
    return shown + (" ..." if len(labels) > most else "")


BYTES = Alphabet(bytes_mode=True, origin="--bytes_output_mode")
ENGLISH = Alphabet(tuple(" abcdefghijklmnopqrstuvwxyz'"), origin="DeepSpeech's English alphabet")


def build_alphabet(transcripts: Iterable[str]) -> Alphabet:
    """The sorted characters of cleaned transcripts."""
    characters: set[str] = set()
    for transcript in transcripts:
        characters.update(transcript)
    return Alphabet(tuple(sorted(characters)), origin="the alphabet built from the data")


def _is_escaped(line: str) -> bool:
    return line.startswith("\\") and text.is_several_characters(line)


def _looks_like_a_note(line: str, is_first: bool) -> bool:
    """Is it a header, a comment or a list, more likely than one phone?"""
    most = _MOST_LETTERS_IN_FIRST_LABEL if is_first else _MOST_LETTERS
    return text.is_several_characters(line) and (
        len(_FULL_LETTER.findall(line)) > most or bool(_SIGN_OF_A_NOTE.search(line))
    )


def _label(line: str, is_first: bool, place: str) -> str:
    """Takes a cleaned line, so the space is empty."""
    if " " not in line and (_is_escaped(line) or not _looks_like_a_note(line, is_first)):
        return line[1:] if _is_escaped(line) else line or " "
    way_out = "" if " " in line else f" If it really is one label, write \\{line[:40]}"
    raise UserError(
        f'{place}: "{line[:40]}" looks like a header, a comment or several labels. '
        f"Put each label on a line of its own, and start comments with #.{way_out}"
    )


def read_alphabet(path: str | Path) -> Alphabet:
    """One label a line. Empty lines and lines that start with # are skipped. What follows a \\ is always a label."""
    lines: dict[str, int] = {}
    for number, written in enumerate(files.read_text(path).split("\n"), 1):
        line = text.remove_invisible(written)
        if not written or line.startswith("#"):
            continue
        if not line.isspace() and not text.clean(line):
            log.warning(
                "%s, line %d: %s is invisible and is removed from transcripts, so this line is left out.",
                path,
                number,
                text.describe(written[0]),
            )
            continue
        label = _label(text.clean(line), not lines, f"{path}, line {number}")
        if label in lines:
            log.warning(
                "%s, line %d: %s is already on line %d, so this line is left out.",
                path,
                number,
                text.describe(label),
                lines[label],
            )
        lines.setdefault(label, number)
    if not lines:
        raise UserError(f"{path} holds no labels. Put each character of the transcripts on a line.")
    return Alphabet(tuple(lines), origin=str(path))


def warn_of_unused_labels(alphabet: Alphabet, transcripts: Iterable[str]) -> None:
    """A short word that strayed into the alphabet's file passes for a label, until no transcript has it."""
    unused = alphabet.long_labels
    for transcript in transcripts:
        if not (unused := [label for label in unused if label not in transcript]):
            return
    log.warning(
        "No training transcript has these labels of %s: %s. If one is a header or a comment, start its line with #.",
        alphabet.origin,
        _listed(unused),
    )


def typed_alphabet(options: TextOptions) -> Alphabet | None:
    """The alphabet that the user asked for, if any."""
    if options.bytes_output_mode:
        if options.alphabet_config_path:
            log.warning("--alphabet_config_path has no effect with --bytes_output_mode, which needs none.")
        return BYTES
    return read_alphabet(options.alphabet_config_path) if options.alphabet_config_path else None
