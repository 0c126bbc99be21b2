"""The labels that a model predicts, and DeepSpeech's alphabet file."""

import contextlib
import functools
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.console import log
from deepspeech_tf.data import text
from deepspeech_tf.errors import UserError

FILE_HEADER = "# One label a line, in order. A line of one space is the space."


@dataclass(frozen=True)
class Alphabet:
    """Labels numbered from 0. The CTC blank comes after the last.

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

    def spell(self, transcript: str) -> tuple[list[int], list[str]]:
        """A cleaned transcript's labels, and the characters in it that the alphabet lacks."""
        if self.bytes_mode:
            return [byte - 1 for byte in transcript.encode() if byte], ["\0"] * transcript.count("\0")
        indices = self._indices
        if self._longest_label == 1:
            with contextlib.suppress(KeyError):
                return list(map(indices.__getitem__, transcript)), []
        labels, unknown, start = [], [], 0
        while start < len(transcript):
            pieces = (transcript[start : start + size] for size in range(self._longest_label, 0, -1))
            piece = next((piece for piece in pieces if piece in indices), transcript[start])
            # An alphabet may hold a letter and its accent as two labels.
            parts = [piece] if piece in indices else list(unicodedata.normalize("NFD", piece))
            if all(part in indices for part in parts):
                labels += [indices[part] for part in parts]
            else:
                unknown.append(piece)
            start += len(piece)
        return labels, unknown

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
        lines = ["\\#" if label == "#" else label for label in self.labels]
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


def read_alphabet(path: str | Path) -> Alphabet:
    """One label a line. Empty lines and lines that start with # are skipped; `\\#` is the label #."""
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
        label = {"": " ", "\\#": "#"}.get(text.clean(line), text.clean(line))
        if any(unicodedata.category(point)[0] != "M" for point in label[1:]):
            raise UserError(
                f'{path}, line {number}: "{label[:40]}" is more than one character. '
                "Put each character on a line of its own, and start comments with #."
            )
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


def typed_alphabet(options: TextOptions) -> Alphabet | None:
    """The alphabet that the user asked for, if any."""
    if options.bytes_output_mode:
        if options.alphabet_config_path:
            log.warning("--alphabet_config_path has no effect with --bytes_output_mode, which needs none.")
        return BYTES
    return read_alphabet(options.alphabet_config_path) if options.alphabet_config_path else None
