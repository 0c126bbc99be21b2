"""Which clips can be trained on, and why the others cannot."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from deepspeech_tf import console
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.importing import ImportOptions
from deepspeech_tf.data import text
from deepspeech_tf.data.alphabet import read_alphabet
from deepspeech_tf.data.manifests.check import frames_needed
from deepspeech_tf.data.manifests.probe import Fault, probe_clips
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.data.spelling import TextRules, evenly_sampled

_FEATURES = FeatureOptions()
_AUDIO_REASONS = {
    "missing": "audio file is missing",
    "empty": "audio is empty",
    "broken": "audio is unreadable",
    "too long": "too long (--max_duration_s)",
}
_BEYOND_THE_END = "it lies beyond the end of its recording (is that the right one?)"


@dataclass(frozen=True, slots=True)
class Utterance:
    audio_path: str
    transcript: str
    speaker: str
    part: str  # the publisher's set that lists it
    place: str  # file and line, for messages
    duration_s: float = 0.0
    start: float | None = None  # seconds into the file, as in `Sample`
    end: float | None = None

    @property
    def sample(self) -> Sample:
        return Sample(self.audio_path, self.transcript, "", 0, start=self.start, end=self.end, speaker=self.speaker)


@dataclass(frozen=True, slots=True)
class LeftOut:
    place: str
    audio_path: str
    reason: str  # the same words for every clip of a kind
    detail: str = ""


def character_clips(utterances: Iterable[Utterance]) -> Counter[str]:
    """In how many clips each character but the space occurs."""
    return Counter(character for each in utterances for character in set(each.transcript) - {" "})


def _described(characters: Iterable[str]) -> str:
    return ", ".join(map(text.describe, list(dict.fromkeys(characters))[:5]))


class Screen:
    """Passes the utterances that can be trained on, and records the rest in `left_out`."""

    def __init__(
        self,
        options: ImportOptions,
        language: str = "",
        sentences: Sequence[str] = (),
        usual_max_duration_s: float = math.inf,
    ) -> None:
        """`language` and the corpus's `sentences` settle the choices that the text rules have."""
        self.options = options
        self.max_duration_s = options.max_duration_s or usual_max_duration_s
        self.alphabet = read_alphabet(options.filter_alphabet) if options.filter_alphabet else None
        self._labels = self.alphabet.labels if self.alphabet else ()
        text_options = TextOptions(
            normalize_text=True, keep_characters=options.keep_characters, merge_characters=options.merge_characters
        )
        self.rules = TextRules(text_options, self._labels, language, evenly_sampled(sentences))
        self.left_out: list[LeftOut] = []

    def leave_out(self, utterance: Utterance, reason: str, detail: str = "") -> None:
        self.left_out.append(LeftOut(utterance.place, utterance.audio_path, reason, detail))

    def usable(self, utterances: Sequence[Utterance], normalize: Callable[[str], str] | None = None) -> list[Utterance]:
        """The utterances to keep, normalised and with their durations. A clip's first listing counts."""
        shown = console.progress(utterances, "Reading transcripts", len(utterances), "rows")
        spelt = list(self._spelt(self._distinct(shown), normalize or self.rules.apply))
        return self._without_rare_characters(list(self._audible(spelt)))

    def _distinct(self, utterances: Iterable[Utterance]) -> Iterator[Utterance]:
        places: dict[str, str] = {}
        for each in utterances:
            if (name := each.sample.name) in places:
                self.leave_out(each, "listed twice", f"first in {places[name]}")
            else:
                places[name] = each.place
                yield each

    def _spelt(self, utterances: Iterable[Utterance], normalize: Callable[[str], str]) -> Iterator[Utterance]:
        keep = self.options.keep_characters
        for each in utterances:
            if self.rules.is_unintelligible(text.clean(each.transcript)):
                self.leave_out(each, "part of the speech is marked as unintelligible")
                continue
            transcript = normalize(each.transcript)
            if self.options.normalize:
                transcript = text.without_accents(transcript, {*self._labels, *keep})
            if self.alphabet:
                reason, unfit = "characters outside --filter_alphabet", self.alphabet.spell(transcript)[1]
            else:
                reason = "digits or symbols, whose spoken words are unknown (if they are letters: --keep_characters)"
                unfit = [sign for sign in text.unspelt(transcript) if sign not in keep]
            if not transcript:
                self.leave_out(each, "no words in the transcript")
            elif "\ufffd" in transcript:
                self.leave_out(each, "text damaged by a wrong encoding")
            elif unfit:
                self.leave_out(each, reason, _described(unfit))
            else:
                yield dataclasses.replace(each, transcript=transcript)

    def _audible(self, utterances: Sequence[Utterance]) -> Iterator[Utterance]:
        probes = probe_clips((each.sample for each in utterances), _FEATURES.audio_sample_rate)
        shown = console.progress(probes, "Checking audio", len(utterances))
        for each, (_, probe) in zip(utterances, shown, strict=True):
            if isinstance(probe, Fault):
                reason = _AUDIO_REASONS.get(probe.kind, f"audio is {probe.kind}")
                self.leave_out(each, _BEYOND_THE_END if "before this segment" in probe.cause else reason, probe.cause)
                continue
            duration_s = probe.num_samples / _FEATURES.audio_sample_rate
            labels: Sequence[object] = self.alphabet.encode(each.transcript) if self.alphabet else each.transcript
            needed = frames_needed(labels)
            frames = _FEATURES.extractor.count_frames(probe.num_samples)
            if duration_s > self.max_duration_s:
                self.leave_out(each, _AUDIO_REASONS["too long"], f"{duration_s:.1f} s")
            elif frames < needed:
                self.leave_out(each, "too short for the transcript", f"{frames} frames, and it needs {needed}")
            else:
                yield dataclasses.replace(each, duration_s=duration_s)

    def _without_rare_characters(self, utterances: list[Utterance]) -> list[Utterance]:
        counts = character_clips(utterances)
        rare = {character for character, clips in counts.items() if clips < self.options.min_character_clips}
        kept = []
        for each in utterances:
            if found := rare.intersection(each.transcript):
                self.leave_out(each, "rare characters (--min_character_clips)", _described(sorted(found)))
            else:
                kept.append(each)
        return kept
