"""`import_corpus`: recordings and their transcripts, in whatever form they come -> CSVs and an alphabet."""

import dataclasses
import functools
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from deepspeech_tf import console, files
from deepspeech_tf.config.importing import CommonVoiceOptions, CorpusOptions, ImportOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data import drafts, text
from deepspeech_tf.data.importers import elan, lasting_split, lists, output, parquet, segments, sidecars, tiers
from deepspeech_tf.data.importers.common_voice import has_tables, import_common_voice
from deepspeech_tf.data.importers.folder import Recordings, folded, is_media, walk
from deepspeech_tf.data.importers.librispeech import import_librispeech
from deepspeech_tf.data.importers.screening import LeftOut, Screen, Utterance
from deepspeech_tf.data.importers.tiers import Document, Tier
from deepspeech_tf.data.manifests.csv import read_csv
from deepspeech_tf.data.manifests.split import SETS
from deepspeech_tf.errors import UserError, explain_os_error

EMBEDDED_AUDIO_FOLDER = "audio-from-parquet"
_MAX_DURATION_S = 30.0
_WORD_S = 0.5
_MOST_WARNINGS = 10
_CSV_NAMES = [f"{name}.csv" for name in SETS]
_REPORTS = (files.SKIPPED_CLIPS.name, "audit table")
_NO_TRANSCRIPT = re.compile(r"(readme|licen[cs]e|copying|changelog|alphabet|left_out|requirements)\b")
_PARTS = {"train": "train", "dev": "dev", "val": "dev", "valid": "dev", "validation": "dev", "test": "test"}
_FORMATS = (
    "It reads ELAN (.eaf), Praat (.TextGrid), subtitles (.srt, .vtt) and text (.txt, .lab) with their recordings, "
    "CSVs, Kaldi data folders, NeMo manifests, Hugging Face metadata and Parquet files, Common Voice and LibriSpeech."
)
_UNCHECKED = "a model's draft that nobody has corrected (if you found it right: --checked FILE)"

Reader = Callable[[Path, Recordings], Document]
_SIDECARS: dict[str, Reader] = {
    ".eaf": elan.read_elan,
    ".textgrid": sidecars.read_textgrid,
    ".srt": sidecars.read_subtitles,
    ".vtt": sidecars.read_subtitles,
    ".txt": sidecars.read_plain_text,
    ".lab": sidecars.read_plain_text,
}


def _head(path: Path) -> str:
    """Enough to find a column's name in, whichever the encoding."""
    try:
        with path.open("rb") as file:
            return re.sub("[ -]", "_", file.read(1 << 16).replace(b"\0", b"").decode("latin-1").lower())
    except OSError:
        return ""


def _reader(path: Path, destination: Path) -> Reader | None:
    name, suffix = path.name.lower(), path.suffix.lower()
    if name == "wav.scp":
        return lists.read_kaldi
    if suffix == ".parquet":
        return functools.partial(parquet.read_parquet, audio_dir=destination / EMBEDDED_AUDIO_FOLDER)
    if suffix in (".json", ".jsonl", ".manifest") and (name == "metadata.jsonl" or "audio_filepath" in _head(path)):
        return lists.read_json
    if suffix in (".csv", ".tsv") and "wav_filename" in _head(path):
        return lists.read_own_csv
    if name == "metadata.csv":
        return lists.read_metadata_csv
    return None if suffix == ".txt" and _NO_TRANSCRIPT.match(name) else _SIDECARS.get(suffix)


def _is_earlier_output(path: Path, root: Path, destination: Path) -> bool:
    """Such a table may hold a text that has been corrected since. An earlier import counts if it is asked for."""
    if path.name not in _CSV_NAMES:
        return path.suffix == ".csv" and files.recorded_kind(path) in _REPORTS
    if path.parent == destination:
        return files.recorded_kind(path) is not None
    return path.parent != root and (path.parent / lasting_split.SPLIT_FILE).exists()


def _files(root: Path, destination: Path) -> list[Path]:
    if root.is_dir():
        found = walk(root, [destination / EMBEDDED_AUDIO_FOLDER])
        return [path for path in found if not _is_earlier_output(path, root, destination)]
    if not root.is_file():
        raise UserError(f"{root}: there is no such file or folder.")
    if is_media(root):
        return [path for path in walk(root.parent, depth=0) if folded(path.name).startswith(folded(f"{root.stem}."))]
    if root.name.endswith((".tar", ".tar.gz", ".tgz", ".zip")):
        raise UserError(f"{root} is an archive. Unpack it, and name its folder.")
    return [root]


def _publisher(paths: Sequence[Path]) -> str:
    """The command for a published corpus that lies among these files, if any."""
    if any(path.name.endswith(".trans.txt") for path in paths):
        return "import_librivox"
    tables = (path for path in paths if path.suffix == ".tsv" and has_tables(path.parent))
    return "import_cv2" if any(re.search("client_id|sentence|audio_file", _head(path)) for path in tables) else ""


def _part(path: Path, root: Path) -> str:
    """The set that a list is named after, as are data/train/wav.scp and test-00000.parquet."""
    for name in reversed(path.relative_to(root.parent).parts):
        if named := {_PARTS[word] for word in re.findall("[a-z]+", name.lower()) if word in _PARTS}:
            return named.pop() if len(named) == 1 else ""
    return ""


def _read(sources: Sequence[tuple[Path, Reader]], recordings: Recordings, left_out: list[LeftOut]) -> list[Document]:
    """A file that cannot be read does not hold up the rest."""
    documents, unread = [], set()
    for path, reader in console.progress(sources, "Reading", len(sources), "files"):
        try:
            documents.append(reader(path, recordings))
        except (UserError, OSError) as error:
            cause = explain_os_error(error) if isinstance(error, OSError) else str(error)
            left_out.append(LeftOut("", "", "a file that cannot be read", cause.replace("\n", " ")))
            unread.add(folded(path.name).partition(".")[0])
            if len(left_out) <= _MOST_WARNINGS:
                log.warning("Not imported: %s", cause)
    unsuffixed = (tier for each in documents if not each.name_suffix for tier in each.tiers)
    timed = {each.audio_path for tier in unsuffixed for each in tier.utterances if each.end and each.audio_path}
    kept = []
    for each in documents:
        if each.recording and folded(each.path.name).partition(".")[0] in unread:
            tiers.distrust(each)  # it may be the translation of the one that was not read
        if each.recording in timed and _is_plain_text(each):
            left_out.append(LeftOut(str(each.path), "", "a text without times, whose recording also has a timed one"))
        elif each.recording == "" and not any(tier.sample for tier in each.tiers):
            left_out.append(_without_recording(each))
        else:
            kept.append(each)
    return kept


def _is_plain_text(document: Document) -> bool:
    is_text = _SIDECARS.get(document.path.suffix.lower()) is sidecars.read_plain_text
    return is_text and all(each.end is None for each in document.tiers[0].utterances)


def _without_recording(document: Document) -> LeftOut:
    reason = "a file whose recording was not found (put the two side by side, or name its folder with --audio_dir)"
    return LeftOut(str(document.path), "", reason, document.wanted)


def _drop_drafts(documents: Iterable[Document], checked: Sequence[str], left_out: list[LeftOut]) -> None:
    vouched = [Path(os.path.realpath(path)) for path in checked]
    for path in vouched:
        if not path.exists():
            raise UserError(f"--checked: {path} does not exist. Name the drafts that you checked, or their folder.")
    counts = {"corrected": 0, "untouched": 0, "checked": 0}
    for document in (each for each in documents if each.marks):
        is_checked = any(map(Path(os.path.realpath(document.path)).is_relative_to, vouched))
        for tier in document.tiers:
            kept = []
            for each in tier.utterances:
                if not drafts.is_untouched(each.transcript, document.marks):
                    counts["corrected"] += bool(each.transcript.strip()) and tier.role is not tiers.Role.SUSPECT
                    kept.append(each)
                elif is_checked:
                    counts["checked"] += 1
                    kept.append(each)
                else:
                    counts["untouched"] += 1
                    left_out.append(LeftOut(each.place, "", _UNCHECKED))
            tier.utterances = kept
    if any(counts.values()):
        log.info(
            "Utterances of drafts: %(corrected)d corrected, %(checked)d unchanged and taken by --checked, "
            "%(untouched)d unchanged and left out.",
            counts,
        )


def _speech(
    chosen: Sequence[tuple[Document, list[Tier]]], parts: dict[Path, str], left_out: list[LeftOut]
) -> tuple[list[Utterance], list[Utterance]]:
    """The utterances to import, and the others that can be heard in their recordings."""
    utterances, others = [], []
    for document, taken in chosen:
        left_out += document.left_out
        if document.recording == "":
            left_out.append(_without_recording(document))
        elif taken:
            if document.write_audio:
                document.write_audio()
            part = parts[document.path] if document.recording is None else ""
            for each in tiers.speech(taken):
                utterances.append(dataclasses.replace(each, speaker=text.clean(each.speaker), part=part))
            others += tiers.other_speech(document, taken)
        elif any(tier.sample for tier in document.tiers):
            left_out.append(LeftOut(str(document.path), "", "a file with no tier that --tier matches"))
        elif not document.marks:
            left_out.append(LeftOut(str(document.path), "", "a file with no text"))
    # Of a clip that is listed twice the first counts, and it must not be the one in train.
    return sorted(utterances, key=lambda each: each.part in ("", "train")), others


def _announce(chosen: Sequence[tuple[Document, list[Tier]]], recordings: Recordings) -> None:
    if taken := [tier for document, each in chosen for tier in each if document.recording != ""]:
        log.info("Taking these for the speech:\n%s", tiers.listing(taken))
    lengths: dict[str, list[float]] = defaultdict(list)
    for tier in taken:
        lengths[tier.name] += [each.end - (each.start or 0) for each in tier.utterances if each.end]
    if short := [name for name, seconds in lengths.items() if seconds and statistics.median(seconds) < _WORD_S]:
        log.warning('"%s" seems to hold single words or sounds. A tier of whole utterances trains better.', short[0])
    if found := recordings.found_elsewhere:
        stored, path = next(iter(found.items()))
        log.info("Found %s by name, not at the stored path: %s for %s.", count(len(found), "recording"), path, stored)


def _warn_of_lost_recordings(destination: Path, utterances: Iterable[Utterance]) -> None:
    earlier = [
        row for name in _CSV_NAMES if (destination / name).is_file() for row in read_csv(str(destination / name))
    ]
    if lost := {Path(row.path).name for row in earlier} - {Path(each.audio_path).name for each in utterances}:
        log.warning(
            "The earlier import into this folder had %s that this one lacks, such as %s. An import replaces the "
            "CSVs, so name every PATH each time.",
            count(len(lost), "recording"),
            min(lost),
        )


def import_corpus(
    given: Sequence[str], general: ImportOptions, splitting: CommonVoiceOptions, options: CorpusOptions
) -> output.Imported:
    roots = [Path(os.path.abspath(os.path.expanduser(path))) for path in given]
    folders = [root if root.is_dir() else root.parent for root in roots]
    destination = Path(os.path.abspath(general.output_dir or folders[0]))
    parts = {path: _part(path, root) for root in roots for path in _files(root, destination)}
    sources = [(path, reader) for path in parts if (reader := _reader(path, destination))]
    if publisher := _publisher(list(parts)):
        if len(roots) == 1 and all(path.suffix.lower() in (".txt", ".csv") for path, _ in sources):
            log.info("Handing %s to %s.", folders[0], publisher)
            if publisher == "import_cv2":
                return import_common_voice(folders[0], general, splitting)
            return import_librispeech(folders[0], general)
        log.warning("A published corpus lies among the files, and is not imported. Name its folder alone.")
    if not sources:
        hint = " Recordings alone get a draft from transcribe." if any(map(is_media, parts)) else ""
        raise UserError(f"import_corpus found no transcript in {', '.join(given)}.{hint}\n{_FORMATS}")
    if splitting.holdout_clips:
        log.warning("--holdout_clips has no effect, except on Common Voice.")

    more_folders = [(root.parent, 1) for root in roots if not root.is_dir()]
    if splitting.audio_dir:
        output.require_folder(Path(splitting.audio_dir), "the folder of the recordings with --audio_dir")
        more_folders.append((Path(os.path.abspath(splitting.audio_dir)), 100))
    recordings = Recordings(list(parts), more_folders)
    files.protect_inputs(path for path, _ in sources)
    left_out: list[LeftOut] = []
    documents = _read(sources, recordings, left_out)
    used = {each.audio_path for document in documents for tier in document.tiers for each in tier.utterances}
    _drop_drafts(documents, options.checked, left_out)
    chosen = tiers.choose(documents, options.tier)
    _announce(chosen, recordings)
    record = {} if splitting.resplit else lasting_split.read_record(destination)
    utterances, others = _speech(chosen, parts, left_out)

    screen = Screen(general, "", [each.transcript for each in utterances], _MAX_DURATION_S)
    output.require_writable(destination, [*_CSV_NAMES, lasting_split.SPLIT_FILE], screen)
    used_stems = {os.path.splitext(path)[0] for path in used}
    unused = (path for path in parts if is_media(path) and os.path.splitext(path)[0] not in used_stems)
    screen.left_out += [*left_out, *(LeftOut("", str(path), "a recording with no transcript") for path in unused)]
    utterances = segments.without_conflicts(segments.well_timed(utterances, screen), screen)
    if not options.keep_overlaps:
        utterances = segments.without_overlaps(utterances, others, screen)
    if not (usable := screen.usable(utterances)):
        raise output.nothing_usable(", ".join(given), screen, "--help lists the flags that change these rules.")
    if splitting.resplit:
        usable = [dataclasses.replace(each, part="") for each in usable]
    sets, record_text = lasting_split.split(usable, record, splitting.share_speakers)
    _warn_of_lost_recordings(destination, usable)
    named = {f"{name}.csv": rows for name, rows in sets.items()}
    more = {lasting_split.SPLIT_FILE: record_text}
    return output.write_corpus(
        destination, named, screen, english=False, columns=("start", "end", "speaker"), more=more
    )
