"""Check a whole corpus before step 1, and report all that is wrong with it together."""

import operator
import os
import re
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deepspeech_tf import console, files
from deepspeech_tf.config.data import DataOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.manifests.characters import UnknownCharacters
from deepspeech_tf.data.manifests.corpus import ClipSet, Corpus
from deepspeech_tf.data.manifests.csv import csv_line
from deepspeech_tf.data.manifests.index import Selection
from deepspeech_tf.data.manifests.listing import Listing, with_text_rules
from deepspeech_tf.data.manifests.probe import Fault, Probe, probe_clips
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.errors import UserError, explain_os_error
from deepspeech_tf.models.family import Family

SKIPPED_FILE = "skipped_clips.csv"
_EXAMPLES_OF_EACH_KIND = 5
_TOO_SHORT_FOR_STRIDE = "too short for the stride"


@dataclass(frozen=True, slots=True)
class Skip:
    sample: Sample
    fault: Fault


def frames_needed(labels: Sequence[object]) -> int:
    """CTC spends a frame on each label, and one on the blank between doubled labels."""
    return len(labels) + sum(map(operator.eq, labels, labels[1:]))


def check_corpus(
    listings: Sequence[Listing],
    alphabet: Alphabet,
    features: FeatureOptions,
    options: DataOptions,
    *,
    alphabet_is_fixed: bool = False,
    folder: Path = Path(),
    family: Family | None = None,
) -> Corpus:
    """The usable clips. Skipped ones are announced and listed in a file, by default in `folder`.

    `family` tells how many feature frames the model needs for so many labels.
    """
    listings = with_text_rules(listings, alphabet)
    unknown = UnknownCharacters(alphabet, alphabet_is_fixed)
    formats: Counter[tuple[int, int]] = Counter()
    sets, all_skips, errors = [], [], []
    for listing in listings:
        clips, skips = check_set(listing, alphabet, features, family or Family(), unknown, formats)
        all_skips += skips
        sets.append(_limited(clips, options))
        if skips:
            log.warning("%s", _describe_skips(listing, skips))
        errors += _too_many(listing, clips, len(skips), options.max_skipped_share)
    _list_skips(all_skips, Path(options.skipped_clips_file or folder / SKIPPED_FILE))
    if problems := [problem for problem in (unknown.report(), *errors) if problem]:
        raise UserError("\n".join(problems))
    _announce_formats(formats, features.audio_sample_rate)
    return Corpus(sets)


def describe_set(clips: ClipSet) -> str:
    return (
        f"{clips.role.capitalize()} set {clips.name}: {count(len(clips), 'clip')} of {clips.seconds.min():.1f} "
        f"to {clips.seconds.max():.1f} s, {console.duration(float(clips.seconds.sum()))} in all."
    )


def check_set(
    listing: Listing,
    alphabet: Alphabet,
    features: FeatureOptions,
    family: Family,
    unknown: UnknownCharacters,
    formats: Counter[tuple[int, int]],
) -> tuple[ClipSet, list[Skip]]:
    usable, lengths, frames, skips = array("i"), array("i"), array("i"), []
    content_ids, bandwidths = array("Q"), array("f")
    missing_ms = array("i")
    probes = probe_clips(listing.samples, features.audio_sample_rate)
    shown = console.progress(probes, f"Checking the {listing.role} clips", len(listing.samples))
    for index, (sample, probe) in enumerate(shown):
        labels, strangers = alphabet.spell(sample.transcript)
        if strangers:
            unknown.add(sample, strangers)
        result = _fitted(probe, sample, labels, features, family)
        if isinstance(result, Fault):
            skips.append(Skip(sample, result))
        else:
            usable.append(index)
            lengths.append(result.num_samples)
            frames.append(features.extractor.count_frames(result.num_samples))
            content_ids.append(result.content_id)
            bandwidths.append(result.bandwidth_hz)
            if result.missing_ms:
                missing_ms.append(result.missing_ms)
            formats[result.file_rate, result.file_channels] += 1
    if missing_ms:
        log.info(
            "Used as they are: %s in %s with a header that promises up to %d ms more than the file holds.",
            count(len(missing_ms), "clip"),
            listing.name,
            max(missing_ms),
        )
    samples, seconds = Selection(listing.samples, np.array(usable)), np.array(lengths) / features.audio_sample_rate
    clips = ClipSet(
        listing.role,
        listing.name,
        samples,
        np.array(frames, np.int32),
        seconds,
        np.array(content_ids),
        np.array(bandwidths),
    )
    return clips.select(np.argsort(lengths, kind="stable")), skips


def _fitted(
    probe: Probe | Fault, sample: Sample, labels: list[int], features: FeatureOptions, family: Family
) -> Probe | Fault:
    if isinstance(probe, Fault):
        return probe
    if not sample.transcript:
        return Fault("without a transcript", "its transcript is empty")
    frames = features.extractor.count_frames(probe.num_samples)
    if frames >= family.input_frames(
        2 * len(labels) + 1
    ):  # enough even if every label is doubled, which saves counting
        return probe
    needed = max(1, frames_needed(labels))
    strided = family.input_frames(needed)
    if frames >= strided:
        return probe
    cause = f"its {probe.num_samples / features.audio_sample_rate:.2f} s give {frames} frames, and its transcript needs"
    if frames < needed or "stride" not in family.flags():
        return Fault("too short", f"{cause} {strided}")
    return Fault(_TOO_SHORT_FOR_STRIDE, f"{cause} {strided} at --stride {family.output_stride}")


def _limited(clips: ClipSet, options: DataOptions) -> ClipSet:
    role = "dev" if clips.role == "metrics" else clips.role
    limit = getattr(options, f"limit_{role}") or len(clips)
    order = np.arange(len(clips))[:: -1 if getattr(options, f"reverse_{role}") else 1][:limit]
    if limit < len(clips):
        log.info("--limit_%s keeps %d of the %s of %s.", role, limit, count(len(clips), "clip"), clips.name)
    return clips.select(order)


def _describe_skips(listing: Listing, skips: list[Skip]) -> str:
    kinds = Counter(skip.fault.kind for skip in skips)
    tally = ", ".join(f"{number:,} {kind}" for kind, number in kinds.items())
    lines = [f"Skipped {len(skips):,} of {count(len(listing.samples), 'clip')} in {listing.name}: {tally}."]
    for kind in kinds:
        examples = [skip for skip in skips if skip.fault.kind == kind][:_EXAMPLES_OF_EACH_KIND]
        lines += [f"  {skip.sample.place}: {skip.sample.name}: {skip.fault.cause}" for skip in examples]
    if "missing" in kinds:
        lines.append("  " + _advice_on_missing(next(skip.sample for skip in skips if skip.fault.kind == "missing")))
    if _TOO_SHORT_FOR_STRIDE in kinds:
        lines.append("  The model's stride leaves too few frames for speech this fast. A lower --stride keeps them.")
    return "\n".join(lines)


def _advice_on_missing(sample: Sample) -> str:
    """Where the clip may really be. It is only advice, since a guess could pair text with the wrong audio."""
    rule = "Relative paths start at the CSV's folder."
    parts = [part for part in re.split(r"[\\/]", sample.path) if part]
    # A path from another computer, or one that starts at the current folder, still ends the right way.
    tails = [os.path.join(*parts[start:]) for start in range(max(0, len(parts) - 20), len(parts))]
    places = [os.path.join(folder, tail) for tail in tails for folder in (os.path.dirname(sample.manifest), "")]
    if found := next(filter(None, map(_namesake, [sample.path, *places])), None):
        return f"{rule} There is a file {found}: if {sample.place} means that one, correct the paths."
    return rule


def _namesake(path: str) -> str | None:
    """A file with that name, but for letter case and the extension."""
    folder, name = os.path.split(path)
    try:
        present = sorted(os.listdir(folder or "."))
    except (OSError, ValueError):
        return None
    stems = {name.casefold(), os.path.splitext(name)[0].casefold()}
    alike = (os.path.join(folder, other) for other in present if os.path.splitext(other)[0].casefold() in stems)
    return next((other for other in alike if os.path.isfile(other) and not other.endswith((".txt", ".csv"))), None)


def _too_many(listing: Listing, clips: ClipSet, skipped: int, allowed_share: float) -> list[str]:
    if not skipped:
        return []
    share = skipped / len(listing.samples)
    emptied = {sample.manifest for sample in listing.samples} - {sample.manifest for sample in clips.samples}
    if emptied:
        return [f"{path} has no usable clip. Mend its clips, or leave it out." for path in sorted(emptied)]
    if share > allowed_share:
        return [
            f"{share:.1%} of the clips in {listing.name} are unusable, more than --max_skipped_share "
            f"({allowed_share:.1%}). Mend or remove those rows, or go on without them: "
            f"--max_skipped_share {np.ceil(share * 100) / 100:g}"
        ]
    return []


def _list_skips(skips: list[Skip], path: Path) -> None:
    rows = [(skip.sample.manifest, str(skip.sample.line), skip.sample.name, *skip.fault) for skip in skips]
    content = "".join(map(csv_line, [("manifest", "line", "clip", "kind", "cause"), *rows]))
    try:
        if skips:
            if files.write_or_keep(path, content, files.SKIPPED_CLIPS):
                log.warning("Every skipped clip is listed in %s.", path)
        elif path.is_file() and os.access(path, os.W_OK) and not files.why_protected(path, files.SKIPPED_CLIPS):
            files.write_text(path, content, files.SKIPPED_CLIPS)  # an earlier list names clips that are mended now
    except OSError as error:
        log.warning("Skipped clips cannot be listed. %s See --skipped_clips_file.", explain_os_error(error))


def _announce_formats(formats: Counter[tuple[int, int]], rate: int) -> None:
    rates: Counter[int] = Counter()
    for (file_rate, _), number in formats.items():
        rates[file_rate] += number
    del rates[rate]
    if rates:
        mix = ", ".join(f"{number:,} at {file_rate} Hz" for file_rate, number in rates.most_common())
        log.info("Of %s, these are resampled to %d Hz: %s.", count(formats.total(), "clip"), rate, mix)
    if mixed := sum(number for (_, channels), number in formats.items() if channels > 1):
        log.info("%s with several channels will be mixed to mono.", count(mixed, "clip"))
