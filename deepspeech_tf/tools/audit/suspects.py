"""Every row of a corpus, the most doubtful first."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.data import text
from deepspeech_tf.data.manifests.characters import UnknownCharacters
from deepspeech_tf.data.manifests.check import check_set
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.index import Selection
from deepspeech_tf.data.manifests.listing import Listing, with_text_rules
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.errors import UserError
from deepspeech_tf.tools.audit.mismatch import against_usual, judge

_NOTABLE_SCORE = 10.0  # a misheard letter or two give less


class Suspect(NamedTuple):
    sample: Sample
    reason: str  # empty if the transcript fits
    detail: str
    score: float | None = None  # None if training would skip the clip
    heard: str = ""


def usable_clips(listing: Listing, spec: ModelSpec) -> tuple[ClipSet, list[Suspect]]:
    """The clips that the model can judge, and the others, which training would skip or stop at."""
    [ruled] = with_text_rules([listing], spec.alphabet)
    kept = {sample.place for sample in ruled.samples}
    why = "it holds no words, or marks speech as unintelligible"
    unusable = [Suspect(each, "no usable text", why) for each in listing.samples if each.place not in kept]
    unknown, spellable = UnknownCharacters(spec.alphabet, alphabet_is_fixed=True), []
    for index, sample in enumerate(ruled.samples):
        if strangers := spec.alphabet.spell(sample.transcript)[1]:
            unknown.add(sample, strangers)
            lacking = ", ".join(map(text.describe, dict.fromkeys(strangers)))
            unusable.append(Suspect(sample, "unknown characters", f"the model's alphabet lacks {lacking}"))
        else:
            spellable.append(index)
    if 2 * len(spellable) < len(ruled.samples):  # the wrong model or flags, rather than wrong transcripts
        raise UserError(unknown.report())
    ruled = dataclasses.replace(ruled, samples=Selection(ruled.samples, np.array(spellable)))
    clips, skips = check_set(ruled, spec.alphabet, spec.features, spec.family, unknown, Counter())
    if not len(clips):
        sample, cause = skips[0].sample, skips[0].fault.cause
        raise UserError(f"{listing.name} has no usable clip. {sample.place}: {sample.name}: {cause}. See `check_data`.")
    for skip in skips:
        kind = skip.fault.kind
        unusable.append(Suspect(skip.sample, kind if kind.startswith("without") else f"audio {kind}", skip.fault.cause))
    return clips, sorted(unusable, key=lambda each: (each.sample.manifest, each.sample.line))


def ranked(clips: ClipSet, logits: Iterable[tuple[int, np.ndarray]], spec: ModelSpec) -> list[Suspect]:
    """`logits` gives each clip's index and its logits."""
    results = []
    for index, clip_logits in logits:
        sample = clips.samples[index]
        if not np.isfinite(clip_logits).all():
            raise UserError(
                "The model's outputs are not numbers. Use --precision float32, or else an earlier checkpoint, "
                "from before its weights diverged."
            )
        results.append((sample, judge(clip_logits, sample.transcript, spec.alphabet, spec.frame_step_ms / 1000)))
    misfit_a_letter = float(np.median([found.misfit / len(sample.transcript) for sample, found in results]))
    suspects = []
    for sample, alone in results:
        found = against_usual(alone, misfit_a_letter * len(sample.transcript))
        suspects.append(Suspect(sample, found.reason, found.detail, found.score, found.heard))
    suspects.sort(key=lambda each: (-(each.score or 0), each.sample.manifest, each.sample.line))
    # A reason is named only in the top tenth, and for any other clip with a high score.
    notable = min(_NOTABLE_SCORE, suspects[len(suspects) // 10].score or 0)
    return [each if (each.score or 0) >= notable else each._replace(reason="", detail="") for each in suspects]


def error_rate(judged: Sequence[Suspect]) -> float:
    """The CER of what was heard, which tells how far the ranking can be trusted."""
    errors = sum(Levenshtein.distance(each.sample.transcript, each.heard) for each in judged)
    return errors / sum(len(each.sample.transcript) for each in judged)
