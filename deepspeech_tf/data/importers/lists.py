"""Files that list many clips: Kaldi's data folders, NeMo's manifests, Hugging Face's metadata, and our own CSVs."""

import csv
import io
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from deepspeech_tf.data import drafts, text
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.importers.folder import Recordings, is_media, read_text
from deepspeech_tf.data.importers.screening import LeftOut, Utterance
from deepspeech_tf.data.importers.tiers import Document, Role, Tier
from deepspeech_tf.data.manifests.csv import (
    HEADER_SEARCH_LINES,
    SPREADSHEET_ERROR,
    column_name,
    iterate_csv,
    seconds,
    speaker_name,
)
from deepspeech_tf.errors import UserError

AUDIO_COLUMNS = ("audio_filepath", "file_name", "audio_file_name", "audio_file", "audio", "path")
_SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id", "speaker_name")
_TEXT_COLUMN = re.compile(r"(raw_|normali[sz]ed_)?(text|sentence|transcript|transcription)(_raw|_normali[sz]ed)?")
_LANGUAGE_COLUMNS = ("source_lang", "target_lang")  # where they differ, NeMo's text is a translation
_NEXT_VALUE = re.compile(r"[^\s\[\],]")
_MOST_COLUMNS = 100

Row = tuple[str, Mapping[str, Any]]  # its place, and its cells by the column's name


def _first(cells: Mapping[str, Any], names: Iterable[str]) -> Any:
    return next((cells[name] for name in names if cells.get(name) not in (None, "")), None)


def _time(cell: Any) -> float | None:
    """Raises ValueError."""
    return None if cell is None else seconds(str(cell))


def _segment(cells: Mapping[str, Any], audio: str) -> tuple[float | None, float | None]:
    if "audio_filepath" not in cells:  # other tables' times say where a clip was cut from
        return None, None
    offset_s, duration_s = _time(cells.get("offset")), _time(cells.get("duration"))
    if not duration_s or (not offset_s and duration_s > (reading.duration_s(audio) or math.inf) - 0.5):
        return offset_s or None, None  # the whole file, whose duration may be rounded
    if offset_s is None and "offset" in cells:
        raise ValueError("its offset is not a number")
    return offset_s or 0.0, round((offset_s or 0.0) + duration_s, 6)


def table(path: Path, rows: Iterable[Row], locate: Callable[[Mapping[str, Any]], str]) -> Document:
    """Each column of text is a tier. `locate` gives the audio of a row."""
    columns: dict[str, dict[int, str]] = defaultdict(dict)  # the cells of each, by the clip's index
    clips: list[Utterance] = []
    document, is_translated = Document(path, []), False
    for place, cells in rows:
        try:
            if not (audio := locate(cells)):
                raise ValueError("it names no audio")
            start, end = _segment(cells, audio)
        except ValueError as error:
            document.left_out.append(LeftOut(place, "", "malformed row", str(error)[:80]))
            continue
        for name, cell in cells.items():
            if name and name not in (*AUDIO_COLUMNS, *_SPEAKER_COLUMNS) and isinstance(cell, str):
                columns[name][len(clips)] = "" if SPREADSHEET_ERROR.fullmatch(cell) else cell
        if len(columns) > _MOST_COLUMNS:
            raise UserError(f"{place}: there are over {_MOST_COLUMNS} columns of text. Is it the right file?")
        speaker = speaker_name(_first(cells, _SPEAKER_COLUMNS))
        clips.append(Utterance(audio, "", speaker, "", place, start=start, end=end))
        is_translated |= len({str(cells[name]) for name in _LANGUAGE_COLUMNS if cells.get(name)}) > 1
    for name, texts in columns.items():
        role = Role.OTHER if not _TEXT_COLUMN.fullmatch(name) else Role.SUSPECT if is_translated else Role.PLAIN
        indexes = texts if role is Role.OTHER else range(len(clips))  # a row that lacks its text is counted as empty
        document.tiers.append(
            Tier(name, [replace(clips[each], transcript=texts.get(each, "")) for each in indexes], role)
        )
    return document


def locator(path: Path, recordings: Recordings) -> Callable[[Mapping[str, Any]], str]:
    def locate(cells: Mapping[str, Any]) -> str:
        stored = _first(cells, AUDIO_COLUMNS)
        stored = stored.get("path") if isinstance(stored, dict) else stored
        return recordings.listed(stored, path) if isinstance(stored, str) and stored else ""

    return locate


def _json_rows(path: Path, content: str, left_out: list[LeftOut]) -> Iterator[Row]:
    """An object on each line, as NeMo needs, or an array or indented objects, as other tools leave them."""
    decoder, line = json.JSONDecoder(strict=False), 1
    for piece in re.split(r"(?<=\n)(?=[ \t]{0,40}\{)", content):  # so that a broken object spoils no other
        position, place = 0, f"{path}, line {line}"
        try:
            while opening := _NEXT_VALUE.search(piece, position):
                cells, position = decoder.raw_decode(piece, opening.start())
                yield place, {column_name(name): cell for name, cell in cells.items()}
        except (ValueError, RecursionError, AttributeError):
            left_out.append(LeftOut(place, "", "malformed row", "it is not a JSON object"))
        line += piece.count("\n")


def read_json(path: Path, recordings: Recordings) -> Document:
    left_out: list[LeftOut] = []
    document = table(path, _json_rows(path, read_text(path), left_out), locator(path, recordings))
    document.left_out += left_out
    return document


def _csv_rows(path: Path, content: str, left_out: list[LeftOut]) -> Iterator[Row]:
    lines = io.StringIO(content)
    headers = (
        (number, delimiter, [column_name(cell.strip(' "')) for cell in line.split(delimiter)])
        for number, line in zip(range(1, HEADER_SEARCH_LINES), lines, strict=False)
        for delimiter in ",;\t|"
    )
    number, delimiter, names = next((each for each in headers if set(each[2]) & set(AUDIO_COLUMNS)), (0, "", []))
    if not names:
        raise UserError(f"{path} has no header with the column file_name. Add a first line: file_name,transcription")
    if twice := [name for name in set(names[:_MOST_COLUMNS]) if name and names.count(name) > 1]:
        raise UserError(f"{path}, line {number}: two columns are named {twice[0]}. Keep one.")
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    place = f"{path}, line {number + 1}"
    try:
        for row in rows:
            cells = dict(zip(names, map(str.strip, row), strict=False))
            later_lines = (line for cell in row for line in cell.split("\n")[1:])
            if any(is_media(Path(part.strip())) for line in later_lines for part in line.split(delimiter)):
                raise csv.Error
            if any(map(str.strip, row[len(names) :])) or (cells.get("") and not names[-1]):
                left_out.append(LeftOut(place, "", "malformed row", f"put a text that holds {delimiter!r} in quotes"))
            elif any(cells.values()) and [*map(column_name, row)] != names:
                yield place, cells
            place = f"{path}, line {number + rows.line_num + 1}"
    except csv.Error:
        raise UserError(f'{place}: a " is never closed. Remove it, or quote the cell and double it ("").') from None


def read_metadata_csv(path: Path, recordings: Recordings) -> Document:
    left_out: list[LeftOut] = []
    document = table(path, _csv_rows(path, read_text(path), left_out), locator(path, recordings))
    document.left_out += left_out
    return document


def read_own_csv(path: Path, recordings: Recordings) -> Document:
    marks = drafts.marks_in(read_text(path))
    utterances = []
    for row in iterate_csv(str(path), labelled=False):
        audio = row.path
        if audio and not os.path.isfile(audio):
            audio = recordings.listed(audio.removeprefix(f"{path.parent}{os.sep}"), path)
        audio = audio and os.path.abspath(audio)
        utterances.append(Utterance(audio, row.transcript, row.speaker, "", row.place, start=row.start, end=row.end))
    return Document(path, [Tier("transcript", utterances, Role.PLAIN)], marks=marks)


def _kaldi_table(path: Path) -> dict[str, list[tuple[int, str]]]:
    """The rest of each line with its number, by the line's first word."""
    entries = defaultdict(list)
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if words := text.remove_invisible(line).split(maxsplit=1):
            entries[words[0]].append((number, "".join(words[1:]).strip()))
    return entries


def _kaldi_value(entries: Mapping[str, list[tuple[int, str]]], key: str, file_name: str) -> str:
    values = {value for _, value in entries.get(key, [])}
    if len(values) != 1:
        raise ValueError(f"{file_name} has {'several lines' if values else 'no line'} for {key}")
    return values.pop()


def read_kaldi(path: Path, recordings: Recordings) -> Document:
    """`path` is the folder's wav.scp."""
    folder = path.parent
    if not (folder / "text").is_file():
        raise UserError(f"{folder} has a wav.scp, but no file named text with the transcripts.")
    sources, texts = _kaldi_table(path), _kaldi_table(folder / "text")
    segments, speakers = (
        _kaldi_table(each) if each.is_file() else {} for each in (folder / "segments", folder / "utt2spk")
    )
    utterances = []
    left_out = [LeftOut(f"{folder}, {name}", "", "no transcript") for name in segments or sources if name not in texts]
    for name, lines in texts.items():
        place, recording, start, end = f"{folder / 'text'}, line {lines[0][0]}", name, None, None
        try:
            if segments:
                recording, *times = _kaldi_value(segments, name, "segments").split() or [""]
                if len(times) != 2:
                    raise ValueError(f"segments must give a recording, a start and an end for {name}")
                start, end = seconds(times[0]), None if re.fullmatch(r"-1(\.0*)?", times[1]) else seconds(times[1])
            source, words = _kaldi_value(sources, recording, "wav.scp"), _kaldi_value(texts, name, "text")
            speaker = _kaldi_value(speakers, name, "utt2spk") if name in speakers else ""
        except ValueError as error:
            left_out.append(LeftOut(place, "", "malformed row", str(error)[:80]))
            continue
        if source.endswith("|") or source.startswith("|"):
            reason = "wav.scp gives a command, which is never run (put the audio file's path there: any format is read)"
            left_out.append(LeftOut(place, "", reason, source[:80]))
        else:
            audio = recordings.listed(source.strip('"'), path)
            speaker = "" if speaker == name else speaker  # Kaldi's way to say that it is unknown
            utterances.append(Utterance(audio, words, speaker, "", place, start=start, end=end))
    return Document(path, [Tier("text", utterances, Role.PLAIN)], left_out=left_out)
