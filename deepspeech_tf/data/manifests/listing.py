"""The rows of each set that a command names, before their audio is checked."""

import dataclasses
import itertools
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from deepspeech_tf.config.data import DataOptions
from deepspeech_tf.console import log
from deepspeech_tf.data import text
from deepspeech_tf.data.alphabet import Alphabet, build_alphabet
from deepspeech_tf.data.manifests.index import SampleIndex
from deepspeech_tf.data.manifests.read import iterate_manifest
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.errors import UserError

ROLES = ("train", "dev", "metrics", "test")
_ROWS_TRIED_FOR_GARBLING = 1000


@dataclass(frozen=True)
class Listing:
    """The rows of one set, not yet checked. All training files make one set; any other file is its own."""

    role: str
    name: str
    samples: Sequence[Sample]


def read_listings(options: DataOptions, normalize_text: bool) -> list[Listing]:
    """Read every file that the options name, and report all the unreadable ones together."""
    listings, faults = [], []
    for role in ROLES:
        paths = getattr(options, f"{role}_files")
        sets: dict[str, SampleIndex] = {}
        for path in paths:
            try:
                if not os.path.exists(path) and "://" not in path:
                    raise UserError(f"--{role}_files: {path} does not exist. Check the path.")
                if path in sets and role != "train":
                    raise UserError(f"--{role}_files names {path} twice. Name it once.")
                name = ", ".join(dict.fromkeys(paths)) if role == "train" else path
                _read_into(sets.setdefault(name, SampleIndex()), path, normalize_text)
            except UserError as error:
                faults.append(str(error))
        listings += [Listing(role, name, samples) for name, samples in sets.items()]
    if faults:
        raise UserError("\n".join(dict.fromkeys(faults)))
    return listings


def _read_into(index: SampleIndex, path: str, normalize_text: bool) -> None:
    before, samples = len(index), _unless_garbled(iterate_manifest(path))
    if normalize_text:
        samples = (dataclasses.replace(each, transcript=text.normalize(each.transcript)) for each in samples)
    index.extend(samples)
    if len(index) == before:
        raise UserError(f"{path} lists no clips. Add rows below its header, or leave the file out.")


def _unless_garbled(samples: Iterator[Sample]) -> Iterator[Sample]:
    first = list(itertools.islice(samples, _ROWS_TRIED_FOR_GARBLING))
    if code_page := text.garbling_code_page(each.transcript for each in first):
        example = next(each for each in first if not each.transcript.isascii())
        raise UserError(
            f"{example.place}: the transcripts are garbled, as in {example.transcript[:40]!r}. A program opened UTF-8 "
            f"text as {code_page} and saved it so. Go back to the original file. In Excel, open it with Data > From "
            "Text/CSV, and choose UTF-8."
        )
    return itertools.chain(iter(first), samples)  # a list's iterator lets go of it when done


def transcripts(listings: Sequence[Listing]) -> Iterator[str]:
    return (sample.transcript for listing in listings for sample in listing.samples)


def _is_punctuation(label: str) -> bool:
    return unicodedata.category(label)[0] == "P" and label not in text.normalize(f"a{label}a")


def alphabet_from_data(listings: Sequence[Listing]) -> Alphabet:
    alphabet = build_alphabet(transcripts(listings))
    log.info("No alphabet was given, so one is built from the data, with %s.", alphabet.summary())
    if any(label.isupper() for label in alphabet.labels):
        log.warning("That alphabet has capitals, which make the model's task harder. See --normalize_text.")
    elif marks := [label for label in alphabet.labels if _is_punctuation(label)]:
        shown = ", ".join(map(text.describe, marks[:8]))
        log.warning("That alphabet has %s, which the model must learn to write. See --normalize_text.", shown)
    if "\ufffd" in alphabet.labels:
        log.warning("The transcripts hold U+FFFD: a wrong encoding has lost letters. Export the text again.")
    return alphabet
