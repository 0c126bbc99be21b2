"""An alignment -> its files, and what the user is told about it."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from deepspeech_tf.console import count, duration, log
from deepspeech_tf.data import text
from deepspeech_tf.data.manifests.csv import csv_line, csv_text
from deepspeech_tf.data.manifests.sample import Sample, seconds_text
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference import formats
from deepspeech_tf.inference.alignment import DIFFERS, UNTRANSCRIBED, Alignment
from deepspeech_tf.inference.transcript import Word, subtitles

_LEAST_SHARE = 0.6  # of the text or of the speech. Chance alone matches some lines of any text
_MOST_SHOWN = 5


def paths(folder: Path, recording: str, output_format: str) -> tuple[Path, Path]:
    """Of the result, and of the list of problems."""
    stem = Path(recording).stem
    return folder / f"{stem}.{formats.EXTENSIONS.get(output_format, output_format)}", folder / f"{stem}.problems.csv"


def require_match(alignment: Alignment, text_file: str, recording: str) -> None:
    less, more = sorted([alignment.text_share, alignment.speech_share])
    match = f"{alignment.text_share:.0%} of the text matches, with {alignment.speech_share:.0%} of the speech"
    if alignment.is_solid or more >= _LEAST_SHARE:
        if less < _LEAST_SHARE:
            log.warning("%s and %s agree only in part: %s. Check a few lines by ear.", text_file, recording, match)
        return
    if not (heard := " ".join(each.heard for each in alignment.passages if each.heard)):
        raise UserError(f"The model hears next to no speech in {recording}. Listen to it, or try it with transcribe.")
    written = " ".join(each.text for each in alignment.passages[:100] if each.text)
    raise UserError(
        f"{text_file} does not seem to be the text of {recording}: {match}. Nothing was written.\n"
        f"  The text begins: {written[:100]}\n  The model hears: {heard[:100]}\n"
        "Pass the right text. If it is the right one, use a model that knows its language and script better."
    )


def announce(alignment: Alignment, problems: Path, for_training: bool) -> None:
    lines = [each for each in alignment.passages if each.text]
    seconds = sum(each.end_s - each.start_s for each in alignment.placed)
    log.info(
        "Placed %s of %s, on %s of audio.", f"{len(alignment.placed):,}", count(len(lines), "line"), duration(seconds)
    )
    for problem, number in Counter(each.problem for each in lines if each.problem).items():
        affected = [each for each in lines if each.problem == problem]
        is_written = bool(affected[0].words) and not for_training
        if is_written and problem != DIFFERS:
            continue
        numbers = [*dict.fromkeys(str(each.line) for each in affected)]
        shown = ", ".join(numbers[:_MOST_SHOWN]) + (", ..." if numbers[_MOST_SHOWN:] else "")
        log.warning(
            "%s %s (at line %s): %s.", "Check" if is_written else "Left out", count(number, "line"), shown, problem
        )
    if stretches := [each.end_s - each.start_s for each in alignment.passages if each.problem == UNTRANSCRIBED]:
        log.info("Speech without text: %s, in %s.", duration(sum(stretches)), count(len(stretches), "place"))
    if any(each.problem for each in alignment.passages):
        log.info("%s lists these, with their times and what the model heard.", problems)
    if not for_training:
        return
    for note in alignment.notes:
        log.info("%s", note)
    if alignment.unknown_letters:
        log.warning(
            "The transcripts keep letters that this model lacks: %s. A new model learns them. To train this one "
            "further, correct them, or map them with --merge_characters.",
            ", ".join(text.describe(letter) for letter, _ in alignment.unknown_letters.most_common(2 * _MOST_SHOWN)),
        )


def problems_text(alignment: Alignment) -> str:
    """A CSV, or "" if there are none. It names no audio, so that it cannot be trained on by mistake."""
    rows = []
    for each in alignment.passages:
        times = [seconds_text(each.start_s), seconds_text(each.end_s)] if each.heard else ["", ""]
        if each.problem:
            rows.append([str(each.line or ""), *times, each.problem, each.text, each.heard])
    return "".join(map(csv_line, [["line", "start", "end", "problem", "text", "heard"], *rows])) if rows else ""


def result_text(alignment: Alignment, output_format: str, recording: str, target: Path, duration_s: float) -> str:
    """The CSV has a model's spelling. The other formats are for people, and keep the user's own."""
    placed = alignment.placed
    if output_format == "csv":
        return _to_csv(alignment, recording, target)
    if output_format == "json":
        unplaced = [
            {"line": each.line, "text": each.text, "problem": each.problem}
            for each in alignment.passages
            if each.text and not each.words
        ]
        record = {"file": recording, "duration_s": duration_s, "utterances": [*map(asdict, placed)]}
        return json.dumps({**record, "unplaced": unplaced}, ensure_ascii=False) + "\n"
    if output_format in ("srt", "vtt"):
        return subtitles([Word(each.text, each.start_s, each.end_s) for each in placed], output_format)
    segments = [formats.Segment(each.text, each.start_s, each.end_s, each.words) for each in placed]
    return formats.annotation_text(output_format, segments, recording, target, duration_s, draft=False)


def _to_csv(alignment: Alignment, recording: str, target: Path) -> str:
    clips = [each for each in alignment.placed if not each.problem]
    if not clips:
        raise UserError("No line can be trained on; see above. Correct the text, or choose another --output_format.")
    samples = [
        Sample(recording, each.transcript, "", 0, start=each.start_s, end=each.end_s, speaker=each.speaker)
        for each in clips
    ]
    return csv_text(target, samples, {"line": [str(each.line) for each in clips]})
