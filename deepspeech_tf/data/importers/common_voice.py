"""One language of a Common Voice release -> CSVs and an alphabet."""

import os
from collections.abc import Sequence
from pathlib import Path

from deepspeech_tf import console, files
from deepspeech_tf.config.importing import CommonVoiceOptions, ImportOptions
from deepspeech_tf.console import log
from deepspeech_tf.data import text
from deepspeech_tf.data.importers import output
from deepspeech_tf.data.importers.screening import LeftOut, Screen, Utterance
from deepspeech_tf.data.importers.split import SplitError, split
from deepspeech_tf.data.importers.tsv import Row, read_table
from deepspeech_tf.data.manifests.csv import AUDIO_SUFFIXES
from deepspeech_tf.data.manifests.split import SETS
from deepspeech_tf.errors import UserError

_VALIDATED = "validated"
_TABLES = (*SETS, _VALIDATED)
_WANTED = "the folder of one language, which holds validated.tsv and clips/"
_MAX_DURATION_S = 20.0  # no single sentence takes longer, and the longest clips set the memory needed
_NOTABLE_LOSS = 0.1


def _has_tables(folder: Path) -> bool:
    return any(os.path.isfile(folder / f"{name}.tsv") for name in _TABLES)


def _language_folder(folder: Path) -> Path:
    output.require_folder(folder, _WANTED)
    if _has_tables(folder):
        return folder
    found = sorted({table.parent for depth in ("*/", "*/*/") for table in folder.glob(f"{depth}*.tsv")})
    found = [each for each in found if _has_tables(each)]
    if len(found) == 1:
        log.info("Importing %s, the only language in %s.", found[0], folder)
        return found[0]
    if _has_tables(folder.absolute().parent):
        found = [folder.absolute().parent]
    hint = f": {', '.join(map(str, found[:10]))}" if found else ""
    raise UserError(f"{folder} holds no validated.tsv or train.tsv. Name {_WANTED}{hint}.")


def _audio_path(audio_dir: Path, cell: str) -> str:
    # The first releases list their clips without the extension.
    return os.path.join(audio_dir, cell if cell.lower().endswith(AUDIO_SUFFIXES) else f"{cell}.mp3")


def _utterances(table: Path, rows: Sequence[Row], audio_dir: Path, language: str, screen: Screen) -> list[Utterance]:
    utterances = []
    for row in console.progress(rows, f"Reading {table.name}", len(rows), "rows"):
        place = f"{table.name}, line {row.line}"
        if row.fault or not row.path:
            screen.left_out.append(LeftOut(place, "", "malformed row", row.fault or "it names no clip"))
        else:
            transcript = text.normalize(row.sentence, language)
            utterances.append(Utterance(_audio_path(audio_dir, row.path), transcript, row.client_id, table.stem, place))
    return utterances


def _own_split(
    utterances: Sequence[Utterance], options: CommonVoiceOptions, screen: Screen
) -> dict[str, list[Utterance]]:
    clips = [(each.transcript if options.share_speakers else each.speaker, each.transcript) for each in utterances]
    if options.holdout_clips * len(SETS) > len(clips):
        raise UserError(
            f"--holdout_clips {options.holdout_clips} leaves too little of the {len(clips):,} usable clips "
            f"to train on. Ask for at most {len(clips) // len(SETS):,}."
        )
    try:
        names = split(clips, options.holdout_clips)
    except SplitError as error:
        lines = [str(error), *(["Left out:", output.reasons(screen.left_out)] if screen.left_out else [])]
        if not any(each.speaker for each in utterances):
            lines.append("The table has no client_id, so all clips count as one speaker's.")
        if len({each.transcript for each in utterances}) < len(SETS):
            lines.append("Add clips of other sentences.")
        else:
            lines.append("Pass --share_speakers to keep only the sentences apart.")
        raise UserError("\n".join(lines)) from None
    if (lost := names.count(None) / len(names)) > _NOTABLE_LOSS:
        log.warning(
            "Keeping the sets apart costs %.0f%% of the clips, since many speakers read the same sentences. "
            "A smaller --holdout_clips costs fewer, and --share_speakers none.",
            100 * lost,
        )
    sets: dict[str, list[Utterance]] = {name: [] for name in SETS}
    for each, name in zip(utterances, names, strict=True):
        if name:
            sets[name].append(each)
        else:
            screen.leave_out(each, "its speaker and its sentence belong to different sets")
    return sets


def _published_split(
    utterances: Sequence[Utterance], names: Sequence[str], screen: Screen
) -> dict[str, list[Utterance]]:
    sets = {name: [each for each in utterances if each.part == name] for name in names}
    for name, rows in sets.items():
        if not rows:
            raise output.nothing_usable(f"{name}.tsv", screen, "Mend that, or pass --resplit to make new sets.")
    held_out = [each for each in utterances if each.part in ("dev", "test")]
    speakers, sentences = {each.speaker for each in held_out} - {""}, {each.transcript for each in held_out}

    def overlaps(each: Utterance) -> bool:
        return each.speaker in speakers or each.transcript in sentences

    if shared := sum(map(overlaps, sets.get("train", []))):
        log.warning(
            "The release's train.tsv shares a speaker or sentence with dev or test in %s, which flatters "
            "error rates. --resplit makes sets that share none.",
            console.count(shared, "clip"),
        )
    if any(each.part == _VALIDATED for each in utterances):
        sets["train-all"] = []
        for each in utterances:
            if each.part in ("train", _VALIDATED) and not overlaps(each):
                sets["train-all"].append(each)
            elif each.part == _VALIDATED:
                screen.leave_out(each, "kept out of train-all.csv: dev or test has its speaker or sentence")
    return {name: rows for name, rows in sets.items() if rows}


def _should_split(folder: Path, tables: Sequence[str], options: CommonVoiceOptions) -> bool:
    """`tables` are those that have rows."""
    lacking = ", ".join(f"{name}.tsv" for name in SETS if name not in tables)
    if _VALIDATED in tables and (lacking or options.resplit):
        apart = "sentence" if options.share_speakers else "speaker or sentence"
        why = f"Missing or empty: {lacking}. " if lacking else ""
        log.info("%sSplitting validated.tsv into sets that share no %s.", why, apart)
        return True
    if options.resplit:
        raise UserError(f"--resplit needs the rows of validated.tsv, which {folder} lacks. Unpack it again.")
    if not tables:
        raise UserError(f"The tables in {folder} list no clips. Download a release with validated clips.")
    if lacking:
        log.warning("Missing or empty: %s, and validated.tsv too. Importing only the rest.", lacking)
    if options.holdout_clips or options.share_speakers:
        log.warning("--holdout_clips and --share_speakers have no effect on a release's own sets: add --resplit.")
    return False


def import_common_voice(folder: Path, general: ImportOptions, options: CommonVoiceOptions) -> output.Imported:
    folder = _language_folder(folder)
    screen = Screen(general, _MAX_DURATION_S)
    paths = {name: folder / f"{name}.tsv" for name in _TABLES}
    tables = {name: rows for name, path in paths.items() if path.is_file() and (rows := list(read_table(path)))}
    audio_dir = Path(options.audio_dir or folder / "clips")
    if not audio_dir.is_dir():
        raise UserError(f"{audio_dir}: there is no such folder. Unpack the clips, or name theirs with --audio_dir.")
    destination = Path(general.output_dir or audio_dir)
    files.require_writable(destination, "output_dir", folder=True)
    splitting = _should_split(folder, list(tables), options)
    if (folder / "other.tsv").exists():
        log.info("other.tsv is not imported: nobody has confirmed that its clips match their sentences.")

    locale = next((row.locale for rows in tables.values() for row in rows if row.locale), "")
    name = folder.resolve().name  # the first releases have no locale column, only a folder such as "tr"
    language = locale or (name if len(name.split("-")[0]) <= 3 else "")
    # Test comes first, so that a clip listed in two sets is not trained on.
    published = [] if splitting else [name for name in reversed(SETS) if name in tables]
    listed = [
        each for name in published for each in _utterances(paths[name], tables[name], audio_dir, language, screen)
    ]
    in_a_set = {row.path for name in published for row in tables[name]}
    rest = [row for row in tables.get(_VALIDATED, []) if row.path not in in_a_set]
    usable = screen.usable(listed + _utterances(paths[_VALIDATED], rest, audio_dir, language, screen))
    if not usable:
        fix = "--audio_dir says where the clips lie, and --help lists the flags that change the other rules."
        raise output.nothing_usable(str(folder), screen, fix)

    sets = _own_split(usable, options, screen) if splitting else _published_split(usable, published[::-1], screen)
    if "train-all" not in sets and (destination / "train-all.csv").exists():
        log.warning("train-all.csv is from an earlier import, and may hold clips of the new dev and test sets.")
    named = {f"{name}.csv": rows for name, rows in sets.items()}
    return output.write_corpus(destination, named, screen, english=language == "en")
