"""Word and character error rates, as DeepSpeech counts and prints them."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein

from deepspeech_tf import files
from deepspeech_tf.checkpoints.runlog import finite_or_null


@dataclass(frozen=True, slots=True)
class ClipResult:
    """The fields are the keys of --test_output_file. `src` is the reference and `res` the result."""

    wav_filename: str
    src: str
    res: str
    loss: float
    char_distance: int
    char_length: int
    word_distance: int
    word_length: int
    cer: float
    wer: float


def score_clip(name: str, reference: str, result: str, loss: float) -> ClipResult:
    words = reference.split()
    char_distance = Levenshtein.distance(reference, result)
    word_distance = Levenshtein.distance(words, result.split())
    return ClipResult(
        *(name, reference, result, loss, char_distance, len(reference), word_distance, len(words)),
        cer=char_distance / max(1, len(reference)),
        wer=word_distance / max(1, len(words)),
    )


@dataclass(frozen=True)
class Evaluation:
    """The results on one file, the best clip first. Errors are pooled over the clips and capped at 1."""

    file: str
    clips: Sequence[ClipResult]

    @property
    def wer(self) -> float:
        return min(1.0, sum(c.word_distance for c in self.clips) / sum(c.word_length for c in self.clips))

    @property
    def cer(self) -> float:
        return min(1.0, sum(c.char_distance for c in self.clips) / sum(c.char_length for c in self.clips))

    @property
    def loss(self) -> float:
        """The mean over the clips whose loss is finite."""
        losses = [clip.loss for clip in self.clips if math.isfinite(clip.loss)]
        return math.fsum(losses) / len(losses) if losses else math.inf


def ranked(clips: Sequence[ClipResult], by_cer: bool) -> list[ClipResult]:
    return sorted(clips, key=lambda clip: (clip.cer if by_cer else clip.wer, -clip.loss))


def format_report(evaluation: Evaluation, count: int) -> str:
    """DeepSpeech's summary line, then `count` each of the best, the median and the worst clips."""
    rule, clips = "-" * 80, evaluation.clips
    lines = [f"Test on {evaluation.file} - WER: {evaluation.wer:f}, CER: {evaluation.cer:f}, loss: {evaluation.loss:f}"]
    middle = max(0, (len(clips) - count) // 2)
    groups = {"Best": clips[:count], "Median": clips[middle : middle + count], "Worst": clips[-count:]}
    for title, group in groups.items() if count else ():
        lines += [rule, f"{title} WER:"]
        for clip in group:
            lines += [rule, f"WER: {clip.wer:f}, CER: {clip.cer:f}, loss: {clip.loss:f}"]
            lines += [f" - wav: {clip.wav_filename}", f' - src: "{clip.src}"', f' - res: "{clip.res}"']
    return "\n".join([*lines, rule] if count else lines)


def write_results(path: str, evaluations: Sequence[Evaluation]) -> None:
    clips = [dataclasses.asdict(clip) for evaluation in evaluations for clip in evaluation.clips]
    files.write_text(path, json.dumps(finite_or_null(clips), ensure_ascii=False, indent=2) + "\n")
