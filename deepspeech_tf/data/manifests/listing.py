"""The rows of each set that a command names, before their audio is checked."""

import dataclasses
import itertools
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deepspeech_tf import console
from deepspeech_tf.config.data import DataOptions, TextOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data import annotations, lookalikes, text
from deepspeech_tf.data.alphabet import Alphabet, build_alphabet, warn_of_unused_labels
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.index import SampleIndex, Selection
from deepspeech_tf.data.manifests.probe import Probe, probe_clips
from deepspeech_tf.data.manifests.read import iterate_manifest
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.data.spelling import TextRules, evenly_sampled, merge_pairs
from deepspeech_tf.errors import UserError

ROLES = ("train", "dev", "metrics", "test")
_ROWS_TRIED_FOR_GARBLING = 1000


@dataclass(frozen=True)
class Listing:
    """The rows of one set, not yet checked. All training files make one set; any other file is its own."""

    role: str
    name: str
    samples: Sequence[Sample]
    # The text rules that are still to be applied. They depend on the alphabet, which a checkpoint may bring.
    text_options: TextOptions | None = None


def read_listings(options: DataOptions, text_options: TextOptions | None = None) -> list[Listing]:
    """Read every file that the options name, and report all the unreadable ones together.

    The transcripts are as written. `with_text_rules` applies `text_options` to them.
    """
    text_options = text_options or TextOptions()
    merge_pairs(text_options.merge_characters)  # a malformed flag fails before any file is read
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
                _read_into(sets.setdefault(name, SampleIndex()), path)
            except UserError as error:
                faults.append(str(error))
        listings += [Listing(role, name, samples, text_options) for name, samples in sets.items()]
    if faults:
        raise UserError("\n".join(dict.fromkeys(faults)))
    return listings


def _read_into(index: SampleIndex, path: str) -> None:
    before = len(index)
    index.extend(_unless_garbled(iterate_manifest(path)))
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


def _rules(listings: Sequence[Listing], labels: Sequence[str] = ()) -> TextRules:
    options = listings[0].text_options or TextOptions()
    rows = [evenly_sampled(each.samples) for each in listings if options.normalize_text]
    return TextRules(options, labels, sample=(sample.transcript for samples in rows for sample in samples))


def _spoken(samples: Iterable[Sample], rules: TextRules, left_out: list[Sample]) -> Iterator[Sample]:
    """The clips under the text rules. Those whose speech the transcript does not give are added to `left_out`."""
    for sample in samples:
        if rules.is_unintelligible(sample.transcript):
            left_out.append(sample)
        elif (transcript := rules.apply(sample.transcript)) == sample.transcript:
            yield sample
        elif transcript:
            yield dataclasses.replace(sample, transcript=transcript)
        else:
            left_out.append(sample)


def transcripts(listings: Sequence[Listing], labels: Sequence[str] = ()) -> Iterator[str]:
    """Every transcript, under the text rules for an alphabet of these labels, or for one that is yet to be built."""
    for listing in listings:
        rules = _rules(listings, labels)
        yield from (sample.transcript for sample in _spoken(listing.samples, rules, []))


def _rewritten(listing: Listing, rules: TextRules) -> SampleIndex:
    left_out: list[Sample] = []
    samples = SampleIndex(_spoken(listing.samples, rules, left_out))
    if left_out:
        why = "hold no words, or mark speech as unintelligible"
        example = f"{left_out[0].place}: {left_out[0].transcript[:60]}"
        if not samples:
            raise UserError(f"All transcripts of {listing.name} {why}, as in {example}\nWrite down what is said.")
        share = f"{len(left_out):,} of {count(len(listing.samples), 'clip')}"
        log.warning("Left out %s in %s, whose transcripts %s, as in %s", share, listing.name, why, example)
    return samples


def with_text_rules(listings: Sequence[Listing], alphabet: Alphabet) -> list[Listing]:
    """The sets as a model of this alphabet trains on them or is scored on them. Says what that changed."""
    if not listings or (options := listings[0].text_options) is None:
        return list(listings)
    rules, results = _rules(listings, alphabet.labels), []
    characters: Counter[str] = Counter()
    for listing in listings:
        samples = listing.samples
        is_rewritten = options.normalize_text or options.merge_characters
        if is_rewritten or any(annotations.may_hold_one(sample.transcript) for sample in samples):
            samples = _rewritten(listing, rules)
        for sample in samples:
            characters.update(sample.transcript)
        results.append(Listing(listing.role, listing.name, samples))
        if listing.role == "train":
            warn_of_unused_labels(alphabet, (sample.transcript for sample in samples))
    if options.keep_characters and not options.normalize_text and not set(options.keep_characters) & set("[<{("):
        log.info("Without --normalize_text no mark is removed, so --keep_characters is not needed.")
    for note in rules.notes():
        log.info("%s", note)
    if not alphabet.bytes_mode:  # characters outside the alphabet have a message of their own
        characters = Counter({each: characters[each] for each in "".join(alphabet.labels) if each in characters})
    if alike := lookalikes.warning(characters, merge_pairs(options.merge_characters)):
        log.warning("%s", alike)
    return results


def alphabet_from_data(listings: Sequence[Listing]) -> Alphabet:
    alphabet = build_alphabet(transcripts(listings))
    log.info("No alphabet was given, so one is built from the data, with %s.", alphabet.summary())
    options = listings[0].text_options or TextOptions()
    rules = TextRules(dataclasses.replace(options, normalize_text=True))
    if any(label.isupper() and label != rules.match_case(label) for label in alphabet.labels):
        log.warning("That alphabet has capitals, which make the model's task harder. See --normalize_text.")
    elif marks := [
        each
        for each in alphabet.labels
        if unicodedata.category(each)[0] == "P" and each not in rules.apply(f"n{each}n")
    ]:
        shown = ", ".join(map(text.describe, marks[:8]))
        log.warning("That alphabet has %s, which the model must learn to write. See --normalize_text.", shown)
    if "\ufffd" in alphabet.labels:
        log.warning("The transcripts hold U+FFFD: a wrong encoding has lost letters. Export the text again.")
    return alphabet


def probed_set(role: str, samples: Sequence[Sample], rate: int) -> ClipSet:
    """The clips that can be read, in their order. No model has a part in it, so `frames` counts samples."""
    results = console.progress(probe_clips(samples, rate), f"Checking the {role} clips", len(samples))
    probes = {index: probe for index, (_, probe) in enumerate(results) if isinstance(probe, Probe)}
    lengths = np.array([probe.num_samples for probe in probes.values()], np.int32)
    return ClipSet(
        role=role,
        name=f"the {role} clips",
        samples=Selection(samples, np.array(list(probes))),
        frames=lengths,
        seconds=lengths / rate,
        content_ids=np.array([probe.content_id for probe in probes.values()], np.uint64),
        bandwidth_hz=np.array([probe.bandwidth_hz for probe in probes.values()]),
    )
