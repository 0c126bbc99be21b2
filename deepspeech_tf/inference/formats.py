"""Utterances with their words -> files for ELAN, Praat and spreadsheets, which `import_corpus` reads back."""

import datetime
import mimetypes
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Protocol
from urllib.parse import quote

from deepspeech_tf.data import drafts, text
from deepspeech_tf.data.manifests.csv import csv_text
from deepspeech_tf.data.manifests.sample import Sample, seconds_text
from deepspeech_tf.inference import transcript
from deepspeech_tf.inference.transcript import Transcript

EXTENSIONS = {"eaf": "eaf", "textgrid": "TextGrid", "csv": "csv"}  # by format
DOUBTFUL_BELOW = 0.5


class TimedWord(Protocol):
    @property
    def text(self) -> str: ...
    @property
    def start_s(self) -> float: ...
    @property
    def end_s(self) -> float: ...
    @property
    def confidence(self) -> float: ...  # from 0 to 1


@dataclass(frozen=True)
class Segment:
    """An utterance. Its times become those of a training clip, so they should include a margin around its words."""

    text: str
    start_s: float
    end_s: float
    words: Sequence[TimedWord] = ()
    confidence: float | None = None
    speaker: str = ""  # only a CSV keeps it


class _Interval(NamedTuple):
    start_ms: int
    end_ms: int
    label: str


def annotation_text(
    output_format: str,
    segments: Iterable[Segment],
    media: str | Path,
    output: str | Path | None,
    duration_s: float,
    *,
    draft: bool,
    doubtful_below: float = DOUBTFUL_BELOW,
) -> str:
    """The content of the file `output`, or of standard output if that is None. `draft`: a model wrote the words."""
    spoken = [replace(each, text=text.clean(each.text)) for each in segments if text.clean(each.text)]
    spoken.sort(key=lambda each: each.start_s)
    if draft:  # for subtitles that an editor exports from this file
        drafts.remember(media, [(each.start_s, each.text) for each in spoken])
    if output_format == "csv":
        return _to_csv(spoken, media, output, draft, doubtful_below)
    tiers = _tiers(spoken, draft, doubtful_below)
    return _to_eaf(tiers, media, output) if output_format == "eaf" else _to_textgrid(tiers, duration_s)


def draft_text(result: Transcript, output_format: str, media: str, output: Path | None) -> str:
    """What `transcribe` writes. It is made known as a draft, so that it never passes for a person's transcript."""
    if output_format in EXTENSIONS:
        segments = [
            Segment(each.text, each.start_s, each.end_s, each.words, fmean(word.confidence for word in each.words))
            for each in result.utterances
        ]
        return annotation_text(output_format, segments, media, output, result.duration_s, draft=True)
    if output_format in ("srt", "vtt"):
        cues = list(transcript.cues(result))
        content = transcript.subtitles(cues, output_format)
        return as_draft(content, output_format, [(cue.start_s, cue.text) for cue in cues], media)
    if output or os.path.isfile("/dev/stdout"):  # as after "> talk.txt"
        drafts.remember(media, [(None, result.text), *((each.start_s, each.text) for each in result.utterances)])
    return transcript.to_json(result, media) if output_format == "json" else result.text + "\n"


def as_draft(content: str, output_format: str, cues: Sequence[drafts.Cue], media: str | Path) -> str:
    """Make a model's SRT or WebVTT known as a draft. Returns the content to write in its place."""
    drafts.remember(media, cues)
    if output_format != "vtt" or not cues:
        return content
    marks = " ".join(drafts.mark(words) for _, words in cues)
    return f"{content}NOTE A model wrote these cues. import_corpus knows the uncorrected ones by: {marks}\n\n"


def _intervals(spans: Sequence[Segment | TimedWord], start_ms: int = 0, end_ms: int | None = None) -> list[_Interval]:
    """As both editors need them: in order, within the bounds, never overlapping, and none without length."""
    intervals = []
    for index, span in enumerate(spans):
        start_ms = max(start_ms, round(span.start_s * 1000))
        stop_ms = max(start_ms + 1, round(span.end_s * 1000))
        if end_ms is not None:
            stop_ms = min(stop_ms, end_ms - (len(spans) - 1 - index))  # leaves 1 ms for each that follows
            start_ms = min(start_ms, stop_ms - 1)
        intervals.append(_Interval(start_ms, stop_ms, text.clean(span.text)))
        start_ms = stop_ms
    return intervals


def _tiers(segments: Sequence[Segment], draft: bool, doubtful_below: float) -> dict[str, list[_Interval]]:
    utterances, words, doubtful = _intervals(segments), [], []
    for segment, (start_ms, end_ms, _) in zip(segments, utterances, strict=True):
        fitting = segment.words[: end_ms - start_ms]
        for word, interval in zip(fitting, _intervals(fitting, start_ms, end_ms), strict=True):
            words.append(interval)
            if word.confidence < doubtful_below:
                doubtful.append(interval)
    tiers = {drafts.UTTERANCES: utterances, drafts.WORDS: words, drafts.DOUBTFUL: doubtful}
    if draft:
        tiers[drafts.UNCHECKED] = [each._replace(label=drafts.mark(each.label)) for each in utterances]
    return tiers


def _url(path: str) -> str:
    """ELAN writes and expects spaces and letters as they are. Only what the schema's URIs forbid is escaped."""
    return re.sub(r"[%#\[\]\x00-\x1f\udc80-\udcff]", lambda match: quote(os.fsencode(match[0])), path)


def _link(media: str | Path, output: str | Path | None) -> dict[str, str]:
    full, folder = Path(os.path.abspath(media)), Path(os.path.abspath(output)).parent if output else Path.cwd()
    kind = mimetypes.guess_type(full.name)[0] or ""
    link = {
        "MEDIA_URL": _url(f"file:///{full.as_posix().lstrip('/')}"),
        "MIME_TYPE": "audio/x-wav" if "wav" in kind else kind if kind.startswith("video") else "audio/*",
    }
    if full.drive == folder.drive:
        relative = Path(os.path.relpath(full, folder)).as_posix()
        link["RELATIVE_MEDIA_URL"] = _url(relative if relative.startswith("../") else f"./{relative}")
    return link


def _to_eaf(tiers: dict[str, list[_Interval]], media: str | Path, output: str | Path | None) -> str:
    from pympi import Elan

    eaf = Elan.Eaf(author="deepspeech-tf")
    eaf.adocument["DATE"] = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    eaf.header["TIME_UNITS"] = "milliseconds"
    eaf.media_descriptors.append(_link(media, output))
    eaf.remove_tier("default")
    eaf.add_linguistic_type("word", "Included_In")
    eaf.add_linguistic_type("mark", "Symbolic_Association", timealignable=False)
    # Filled in directly, since pympi's methods leave the time slots out of order, and take quadratic time.
    timed = (drafts.UTTERANCES, drafts.WORDS, drafts.DOUBTFUL)
    bounds = sorted((ms, name, index) for name in timed for index, each in enumerate(tiers[name]) for ms in each[:2])
    slots = {bound: eaf.generate_ts_id(bound[0]) for bound in bounds}
    eaf.add_tier(drafts.UTTERANCES)
    for name in timed[1:]:
        eaf.add_tier(name, "word", parent=drafts.UTTERANCES)
    for name in timed:
        for index, (start_ms, end_ms, label) in enumerate(tiers[name]):
            annotation = (slots[start_ms, name, index], slots[end_ms, name, index], label, None)
            eaf.tiers[name][0][eaf.generate_annotation_id()] = annotation
    if drafts.UNCHECKED in tiers:
        eaf.add_tier(drafts.UNCHECKED, "mark", parent=drafts.UTTERANCES)
        for utterance_id, each in zip(eaf.tiers[drafts.UTTERANCES][0], tiers[drafts.UNCHECKED], strict=True):
            eaf.tiers[drafts.UNCHECKED][1][eaf.generate_annotation_id()] = (utterance_id, each.label, None, None)
    eaf.properties = [("lastUsedAnnotationId", eaf.maxaid)]
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{Elan.to_string(eaf).rstrip()}\n'


def _to_textgrid(tiers: dict[str, list[_Interval]], duration_s: float) -> str:
    from praatio.utilities.textgrid_io import getTextgridAsStr

    span = {"xmin": 0, "xmax": max([duration_s, 0.001, *(each.end_ms / 1000 for each in tiers[drafts.UTTERANCES])])}
    entries = {name: [(start / 1000, end / 1000, label) for start, end, label in tier] for name, tier in tiers.items()}
    grid = {
        **span,
        "tiers": [{**span, "class": "IntervalTier", "name": name, "entries": entries[name]} for name in tiers],
    }
    return getTextgridAsStr(grid, "long_textgrid", includeBlankSpaces=True)


def _to_csv(
    segments: Sequence[Segment], media: str | Path, output: str | Path | None, draft: bool, doubtful_below: float
) -> str:
    def times(word: TimedWord) -> str:
        return f"{seconds_text(word.start_s)}..{seconds_text(word.end_s)}"  # a spreadsheet takes 1-2 for a date

    samples = [
        Sample(str(media), each.text, "", 0, start=each.start_s, end=each.end_s, speaker=each.speaker)
        for each in segments
    ]
    more = {
        "confidence": ["" if each.confidence is None else f"{each.confidence:.3f}" for each in segments],
        "doubtful_words": [" ".join(w.text for w in each.words if w.confidence < doubtful_below) for each in segments],
        "word_times": [" ".join(map(times, each.words)) for each in segments],
    }
    if draft:
        more[drafts.UNCHECKED] = [drafts.mark(each.text) for each in segments]
    return csv_text(output, samples, more, ("start", "end"))
