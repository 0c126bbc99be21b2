"""Word and character error rates, and all that a reader must know to judge them."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from deepspeech_tf import files
from deepspeech_tf.checkpoints.runlog import finite_or_null
from deepspeech_tf.console import count
from deepspeech_tf.decoding.edits import count_edits
from deepspeech_tf.inference.details import Details, format_details

# Letters of the scripts that put no space between words. The first class is Thai, Lao, Khmer, Burmese and their kin.
_UNSPACED_LETTER = r"[\p{Line_Break=Complex_Context}\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Yi}]"
WHY_NOTHING_IS_WRITTEN = (
    "The likely cause is too little training: a network first learns to write nothing, and letters come only after "
    "hundreds of updates. Train for more --epochs, or start from a trained model with --load_checkpoint_dir."
)


@dataclass(frozen=True, slots=True)
class ClipResult:
    """The fields are keys of --test_output_file. `src` is the reference and `res` the result."""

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
    trained_on: bool = False
    speaker: str = ""
    audio_id: str = ""  # equal for copies of the same audio


def score_clip(name: str, reference: str, result: str, loss: float, trained_on: bool = False) -> ClipResult:
    edits = count_edits(reference, result)
    cer, wer = edits.char_distance / max(1, edits.char_length), edits.word_distance / max(1, edits.word_length)
    return ClipResult(name, reference, result, loss, **edits._asdict(), cer=cer, wer=wer, trained_on=trained_on)


@dataclass(frozen=True)
class Evaluation:
    """The results on one file, the best clip first. Errors are pooled over the clips, and a rate may exceed 1."""

    file: str
    clips: Sequence[ClipResult]
    left_out: int = 0  # clips of the file that were not scored, since the model was trained on them
    seen_by_scorer: int = 0  # transcripts that are in the scorer's text
    warnings: Sequence[str] = ()  # what makes the rates worse than they need be, each with its fix
    details: Details | None = None  # of a test. Validation does without

    @property
    def wer(self) -> float:
        return sum(c.word_distance for c in self.clips) / sum(c.word_length for c in self.clips)

    @property
    def cer(self) -> float:
        return sum(c.char_distance for c in self.clips) / sum(c.char_length for c in self.clips)

    @property
    def loss(self) -> float:
        """The mean over the clips whose loss is finite."""
        losses = [clip.loss for clip in self.clips if math.isfinite(clip.loss)]
        return math.fsum(losses) / len(losses) if losses else math.inf

    @property
    def trained_on(self) -> int:
        """How many of the clips the model was trained on."""
        return sum(clip.trained_on for clip in self.clips)

    @cached_property
    def has_words(self) -> bool:
        return has_words([clip.src for clip in self.clips])


def has_words(transcripts: Sequence[str]) -> bool:
    """False for text without spaces between its words. Clips of a single word, such as commands, do have words."""
    words = [word for transcript in transcripts for word in transcript.split()]
    letters = "".join(words)
    if 2 * len(regex.findall(_UNSPACED_LETTER, letters)) > len(letters):
        # Some corpora add spaces between the words, but Thai has them between phrases anyway.
        return len(words) >= 2 * len(transcripts) and len(letters) <= 8 * len(words)
    return len(words) > 1.1 * len(transcripts) or len(letters) <= 12 * len(words)


def facts(evaluation: Evaluation) -> dict[str, Any]:
    """About the set as a whole, as metrics.jsonl and --test_output_file hold it."""
    names = ("trained_on", "left_out", "seen_by_scorer", "has_words")
    return {"file": evaluation.file, "clips": len(evaluation.clips)} | {key: getattr(evaluation, key) for key in names}


def caveats(about: Mapping[str, Any]) -> Iterator[str]:
    """A set's `facts` in words."""
    clips = about["clips"]
    if trained_on := about["trained_on"]:
        yield f"The model was trained on {trained_on:,} of these {count(clips, 'clip')}, so the rates flatter it."
    if left_out := about["left_out"]:
        yield f"Left out: {count(left_out, 'clip')} whose audio is also training data."
    if seen := about.get("seen_by_scorer"):
        yield (
            f"The scorer has seen {seen:,} of these {count(clips, 'sentence')}, so the rates flatter the model. "
            "Build it from text without them."
        )
    if not about["has_words"]:
        yield "Text without spaces has no words to count, so go by the CER."


def ranked(clips: Sequence[ClipResult], by_cer: bool) -> list[ClipResult]:
    """The best first. Ties, of which there are many at 100% WER, go by the CER and then by the loss."""

    def badness(clip: ClipResult) -> tuple[float, float, float]:
        return (clip.cer if by_cer else clip.wer, clip.cer, math.inf if math.isnan(clip.loss) else clip.loss)

    return sorted(clips, key=badness)


def format_report(evaluation: Evaluation, shown: int) -> str:
    """DeepSpeech's summary line, our notes and details, then `shown` each of the best, median and worst clips."""
    rates = ("WER", "CER") if evaluation.has_words else ("CER", "WER")

    def figures(result: Evaluation | ClipResult) -> str:
        return ", ".join(f"{name}: {getattr(result, name.lower()):f}" for name in (*rates, "loss"))

    lines = [f"Test on {evaluation.file} - {figures(evaluation)}", *caveats(facts(evaluation))]
    if evaluation.details:
        lines += ["", format_details(evaluation.details)]
    if not shown:
        return "\n".join(lines)
    rule, clips = "-" * 80, evaluation.clips
    middle = max(0, (len(clips) - shown) // 2)
    for title, group in {"Best": clips[:shown], "Median": clips[middle:][:shown], "Worst": clips[-shown:]}.items():
        lines += [rule, f"{title} {rates[0]}:"]
        for clip in group:
            lines += [rule, figures(clip), f" - wav: {clip.wav_filename}"]
            lines += [f' - src: "{clip.src}"', f' - res: "{clip.res}"']
    return "\n".join([*lines, rule])


def write_results(path: str, evaluations: Sequence[Evaluation]) -> None:
    """One list of all clips, as DeepSpeech wrote it. So each clip carries the facts of its set.

    The details are too long to repeat, so only the first clip of a set has them.
    """
    clips = []
    for evaluation in evaluations:
        about = facts(evaluation)
        first, *rest = ({**dataclasses.asdict(clip), "set": about} for clip in evaluation.clips)
        clips += [{**first, "details": evaluation.details and dataclasses.asdict(evaluation.details)}, *rest]
    files.write_text(path, json.dumps(finite_or_null(clips), ensure_ascii=False, indent=2) + "\n", files.TEST_RESULTS)
