"""Files that are named after their recording: TextGrids, subtitles, Audacity's labels and plain text."""

import html
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pysubs2
import regex
from praatio.utilities import errors, textgrid_io

from deepspeech_tf import files
from deepspeech_tf.data import annotations, drafts
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.importers.folder import Recordings, is_media, read_text
from deepspeech_tf.data.importers.screening import LeftOut, Utterance
from deepspeech_tf.data.importers.tiers import Document, Role, Tier, annotated
from deepspeech_tf.data.manifests.csv import seconds
from deepspeech_tf.errors import UserError

# What may follow the recording's name. Nothing else does: talk_2.srt need not be of talk.wav.
_SUFFIX = re.compile(r"\.[^\W\d][\w-]*$")
_REMARK = re.compile(
    r"([ ._-]+(words?|phones?|elan|praat|transcri\w+|corrected|labels?|checked|edited|final|draft|copy)| \(\d+\))$",
    re.IGNORECASE,
)

_NUMBER = r"[^\d\"]*+\d[\d.e+-]*+"  # with its label, which a short TextGrid lacks
_CLOSED_STRINGS = re.compile(r'(?:[^"]*+"(?:[^"]|""){0,20000}+"\n)*+[^"]*+')
_NUMBER_OF_TIERS = re.compile(r"<exists>\D*+(\d{1,9})")
_TIER_SIZE = re.compile(rf'"(?:Interval|Text)Tier"[^"]*+"(?:[^"]|"")*+"{_NUMBER}{_NUMBER}\D*+(\d{{1,9}})')

_AUDACITY_LABEL = re.compile(r"(\d{1,6}[.,]\d+)\t(\d{1,6}[.,]\d+)(?:\t([^\t]*))?", re.ASCII)

_WITHOUT_HOURS = re.compile(r"(?<![\d:])(?=\d\d?:\d\d[.,])")  # as WebVTT allows
_MOST_CUE_CHARACTERS = 5000
_LIKE_A_TIMING = re.compile(r"-->|\d:\d\d[.,]\d+\W+\d+:\d")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]{1,200})>")
_MARKUP = regex.compile(
    r"""
      <r[tp]>[^<]*+                                  # a guide to pronunciation
    | </?(?:[ibuscv]|font|lang|ruby|r[tp]|span|em|strong)(?:[.\s][^<>]{0,200})?>
    | <[\d:.]+>                                      # a word's time
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_TURN = regex.compile(r"^[ \t]*(?:>>+|[-–—] )?[ \t]*(?:\p{Lu}[\p{Lu}\d .'-]{1,30}:\s(?=.*\p{Ll}))?", regex.MULTILINE)


def _recording(path: Path, recordings: Recordings) -> tuple[str, str]:
    """The recording, and what the file's name adds to that of the recording: "en" for talk.en.srt."""
    stem, suffix = path.stem, ""
    while not (found := recordings.named(stem, path)):
        if added := _REMARK.search(stem):
            stem = stem[: added.start()]
        elif added := _SUFFIX.search(stem):
            stem, suffix = stem[: added.start()], suffix if is_media(Path(stem)) else added[0] + suffix
        else:
            break
    return found, suffix[1:] if found else ""


def read_textgrid(path: Path, recordings: Recordings) -> Document:
    with path.open("rb") as file:
        if file.read(12) == b"ooBinaryFile":
            raise UserError(f'{path} is a binary TextGrid. In Praat, use "Save as text file".')
    content = read_text(path)
    if '"TextGrid"' not in content[:200]:
        raise UserError(f'{path} is not a TextGrid in the form of Praat\'s "Save as text file".')
    # praatio counts lines in the header, and needs the last line to end.
    lines = [line.strip() for line in content.splitlines() if line.strip()]
    content = "\n".join([*lines[:2], "", *lines[2:], ""])
    damaged = UserError(f"{path} is damaged or cut short. If Praat opens it, save it again as a text file.")
    if not _CLOSED_STRINGS.fullmatch(content):  # or praatio would take quadratic time to find that out
        raise damaged
    try:
        grid = textgrid_io.parseTextgridStr(content, includeEmptyIntervals=True)
        intervals = [
            (tier["name"], [(float(start), float(end), label) for start, end, label in tier["entries"] if label])
            for tier in grid["tiers"]
            if tier["class"] == "IntervalTier"
        ]
    except (errors.PraatioException, ValueError, IndexError):
        raise damaged from None
    # It also stops at a fault without a word, and drops the sign of a negative time.
    sizes = [len(tier["entries"]) for tier in grid["tiers"]]
    if [len(sizes), *sizes] != [*map(int, _NUMBER_OF_TIERS.findall(content)[:1] + _TIER_SIZE.findall(content))]:
        raise damaged
    if grid["xmin"] < 0:
        raise UserError(f'{path} starts before 0 s. In Praat, use "Modify times" and "Shift times to".')
    recording, _ = _recording(path, recordings)
    # An excerpt that Praat extracted with "preserve times" keeps those of the whole, while its sound file starts at 0.
    duration_s = reading.duration_s(recording) if recording and grid["xmin"] else None
    shift_s = grid["xmin"] if duration_s and abs(grid["xmax"] - grid["xmin"] - duration_s) < 0.01 else 0.0
    tiers = []
    for name, entries in intervals:
        utterances = [
            Utterance(recording, label, "", "", f"{path}, {name} at {start:.2f} s", 0, start - shift_s, end - shift_s)
            for start, end, label in entries
        ]
        tiers.append(Tier(name, utterances))
    return annotated(path, tiers, recording, content, path.stem)


def _untiered(path: Path, kind: str, found: tuple[str, str], utterances: list[Utterance], content: str) -> Document:
    """The document of a file that is one tier, and may be a draft although it has no marks."""
    recording, suffix = found
    marks = drafts.marks_in(content)
    if files.recorded_kind(path) == "transcript":
        marks |= {drafts.mark(each.transcript) for each in utterances}
    elif not marks:
        marks = drafts.remembered(recording, [(each.start, each.transcript) for each in utterances], path)
    tier = Tier(suffix, utterances, Role.NAMED) if suffix else Tier(kind, utterances, Role.PLAIN)
    return Document(path, [tier], recording, marks, wanted=path.stem, name_suffix=suffix)


def read_plain_text(path: Path, recordings: Recordings) -> Document:
    found = _recording(path, recordings)
    content = files.read_text(path) if found[0] else ""
    # Audacity gives a label's frequencies on a line of their own, after a backslash.
    rows = {number: line for number, line in enumerate(content.split("\n"), 1) if line.strip() and line[0] != "\\"}
    labels = {number: match for number, row in rows.items() if (match := _AUDACITY_LABEL.fullmatch(row))}
    if not labels or len(labels) < len(rows):
        return _untiered(path, "text", found, [Utterance(found[0], content, "", "", str(path))], "")
    utterances = [
        Utterance(found[0], label[3] or "", "", "", f"{path}, line {number}", 0, seconds(label[1]), seconds(label[2]))
        for number, label in labels.items()
    ]
    return _untiered(path, "labels", found, utterances, "")


def _cue_lines(lines: Sequence[str], is_vtt: bool, is_last: bool) -> list[str]:
    """The text among the lines that follow a cue's times. The next cue's number or name is among them too."""
    if is_vtt and any(lines[:1]):  # the first may be a space. After it, an editor shows such a line as an empty one
        lines = [lines[0], *itertools.takewhile(str.strip, lines[1:])]
    elif is_vtt:
        return []
    if lines and not is_last and lines[-1].strip().isdecimal():
        lines = lines[:-1]
    return [line.strip() for line in lines if line.strip()]


def _event(timing: str, cue: str) -> pysubs2.SSAEvent | None:
    """pysubs2 gets one cue at a time: in a file, it adds a damaged cue, a name or a note to the previous text."""
    if len(timing + cue) > _MOST_CUE_CHARACTERS or not timing.lstrip()[:1].isdigit():
        return None
    words = _MARKUP.sub("", re.sub(r"<br ?/?>", "\n", cue))
    block = f"{_WITHOUT_HOURS.sub('00:', timing)}\n{words}\n\n0\n"  # it drops the last number, as the next cue's
    return next(iter(pysubs2.SSAFile.from_string(block, "srt", keep_html_tags=True)), None)


class Cue(NamedTuple):
    line: int
    start_s: float = 0.0
    end_s: float = 0.0
    text: str = ""
    speaker: str = ""
    fault: str = ""  # why it cannot be trained on


def subtitle_cues(path: Path, content: str) -> list[Cue]:
    """Of SRT or WebVTT. Empty if no line looks like a cue's times."""
    lines = content.split("\n")
    starts = [index for index, line in enumerate(lines) if _LIKE_A_TIMING.search(line[:200])]
    cues, blocks = [], []
    for index, following in itertools.pairwise([*starts, len(lines)]):
        blocks.append(_cue_lines(lines[index + 1 : following], "WEBVTT" in content[:20], following == len(lines)))
        block = "\n".join(blocks[-1])
        if not (event := _event(lines[index], block)):
            cues.append(Cue(index + 1, fault="a subtitle that cannot be read"))
            continue
        voices = {html.unescape(voice).strip() for voice in _VOICE.findall(block)}
        speaker, fault = ("", "several speakers in one subtitle") if len(voices) > 1 else ("".join(voices), "")
        words = _TURN.sub("", html.unescape(event.plaintext))
        cues.append(Cue(index + 1, event.start / 1000, event.end / 1000, words, speaker, fault))
    repeats = sum(len(block) > 1 and block[:1] == before[-1:] for before, block in itertools.pairwise(blocks))
    if repeats > len(cues) / 5:
        raise UserError(f"{path} repeats each line in the next subtitle, as a video site's automatic captions do.")
    turns = annotations.named_turns([cue.text for cue in cues])
    return [
        cue._replace(text=words, speaker=cue.speaker or name) for cue, (name, words) in zip(cues, turns, strict=True)
    ]


def read_subtitles(path: Path, recordings: Recordings) -> Document:
    content, found = read_text(path), _recording(path, recordings)
    if not (cues := subtitle_cues(path, content)) and content.strip() not in ("", "WEBVTT"):
        raise UserError(f"{path} holds no subtitles: no line has times like 00:01:15,500 --> 00:01:17,000.")
    utterances = [
        Utterance(found[0], cue.text, cue.speaker, "", f"{path}, line {cue.line}", start=cue.start_s, end=cue.end_s)
        for cue in cues
        if not cue.fault
    ]
    document = _untiered(path, "subtitles", found, utterances, content)
    document.left_out = [LeftOut(f"{path}, line {cue.line}", "", cue.fault) for cue in cues if cue.fault]
    return document
