"""One language of a Common Voice release, read or spontaneous -> CSVs and an alphabet."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from deepspeech_tf import console
from deepspeech_tf.config.importing import CommonVoiceOptions, ImportOptions
from deepspeech_tf.console import log
from deepspeech_tf.data.importers import output
from deepspeech_tf.data.importers.screening import LeftOut, Screen, Utterance
from deepspeech_tf.data.importers.split import SplitError, split
from deepspeech_tf.data.importers.tsv import Row, read_table
from deepspeech_tf.data.manifests.csv import AUDIO_SUFFIXES
from deepspeech_tf.data.manifests.split import SETS
from deepspeech_tf.errors import UserError

_VALIDATED, _TRAIN_ALL = "validated", "train-all"
_TABLES = (*SETS, _VALIDATED)
_WANTED = "the folder of one language, which holds validated.tsv and clips/, or ss-corpus-*.tsv and audios/"
# The longest clips set the memory needed. No read sentence takes longer than the first; many free answers do.
_MAX_DURATION_S, _MAX_SPONTANEOUS_DURATION_S = 20.0, 60.0
_NOTABLE_LOSS = 0.1
_NO_VOTE_IN_FAVOUR = re.compile(r"0([.,]0*)?|-.*")  # a spreadsheet may have saved 0 as 0.0


@dataclasses.dataclass
class _Release:
    language: str
    tables: dict[str, list[Row]]  # those of _TABLES that have rows
    file_names: dict[str, str]  # of each table, for messages
    audio_folder: str = "clips"
    max_duration_s: float = _MAX_DURATION_S
    left_out: list[LeftOut] = dataclasses.field(default_factory=list)


def has_tables(folder: Path) -> bool:
    return any(os.path.isfile(folder / f"{name}.tsv") for name in _TABLES) or any(folder.glob("ss-corpus-*.tsv"))


def _language_folder(folder: Path) -> Path:
    output.require_folder(folder, _WANTED)
    if has_tables(folder):
        return folder
    found = sorted({table.parent for depth in ("*/", "*/*/") for table in folder.glob(f"{depth}*.tsv")})
    found = [each for each in found if has_tables(each)]
    if len(found) == 1:
        log.info("Importing %s, the only language in %s.", found[0], folder)
        return found[0]
    if has_tables(folder.absolute().parent):
        found = [folder.absolute().parent]
    hint = f": {', '.join(map(str, found[:10]))}" if found else ""
    raise UserError(f"{folder} holds no validated.tsv or train.tsv. Name {_WANTED}{hint}.")


def _audio_path(audio_dir: Path, cell: str) -> str:
    # The first releases list their clips without the extension.
    return os.path.join(audio_dir, cell if cell.lower().endswith(AUDIO_SUFFIXES) else f"{cell}.mp3")


def _scripted_release(folder: Path) -> _Release:
    paths = {name: folder / f"{name}.tsv" for name in _TABLES}
    tables = {name: rows for name, path in paths.items() if path.is_file() and (rows := list(read_table(path)))}
    if (folder / "other.tsv").exists():
        log.info("other.tsv is not imported: nobody has confirmed that its clips match their sentences.")
    locale = next((row.locale for rows in tables.values() for row in rows if row.locale), "")
    name = folder.resolve().name  # the first releases have no locale column, only a folder such as "tr"
    language = locale or (name if len(name.split("-")[0]) <= 3 else "")
    return _Release(language, tables, {name: path.name for name, path in paths.items()})


def _spontaneous_release(paths: Sequence[Path]) -> _Release:
    """Spontaneous Speech has one table. It also lists clips that nobody has transcribed or confirmed yet."""
    path = paths[0]
    if len(paths) > 1:
        raise UserError(f"{path.parent} holds {path.name} and {paths[1].name}. Give each language a folder of its own.")
    language = path.stem.removeprefix("ss-corpus-")
    release = _Release(language, {}, dict.fromkeys(_TABLES, path.name), "audios", _MAX_SPONTANEOUS_DURATION_S)
    reports = path.with_name(f"ss-reported-audios-{language}.tsv")
    reported = {row.path for row in read_table(reports, ["path"]) if row.path} if reports.is_file() else set()
    for row in read_table(path):
        is_confirmed = row.split.lower() in SETS or not _NO_VOTE_IN_FAVOUR.fullmatch(row.votes)
        if row.path in reported:
            reason = f"reported by a listener, in {reports.name}"
        elif not row.sentence and not row.fault:
            reason = "not transcribed"
        elif not is_confirmed:
            reason = "nobody has confirmed the transcript"
        else:
            for name in {_VALIDATED, row.split.lower()}.intersection(_TABLES):
                release.tables.setdefault(name, []).append(row)
            continue
        release.left_out.append(LeftOut(f"{path.name}, line {row.line}", row.path, reason))
    return release


def _utterances(release: _Release, part: str, rows: Sequence[Row], audio_dir: Path, screen: Screen) -> list[Utterance]:
    utterances = []
    for row in rows:
        place = f"{release.file_names[part]}, line {row.line}"
        if row.fault or not row.path:
            screen.left_out.append(LeftOut(place, "", "malformed row", row.fault or "it names no clip"))
        else:
            utterances.append(Utterance(_audio_path(audio_dir, row.path), row.sentence, row.client_id, part, place))
    return utterances


def _with_pseudonym(utterance: Utterance, language: str) -> Utterance:
    """Common Voice asks that speakers not be identified, and a client_id follows a person through every language.

    So the CSVs get a short name that is only good for telling this language's speakers apart.
    """
    digest = hashlib.sha256(f"{language} {utterance.speaker}".encode()).hexdigest()
    return dataclasses.replace(utterance, speaker=f"speaker-{digest[:10]}") if utterance.speaker else utterance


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
    utterances: Sequence[Utterance], names: Sequence[str], share_speakers: bool, screen: Screen
) -> dict[str, list[Utterance]]:
    sets = {name: [each for each in utterances if each.part == name] for name in names}
    for name, rows in sets.items():
        if not rows:
            raise output.nothing_usable(f"The {name} set", screen, "Mend that, or pass --resplit to make new sets.")
    held_out = [each for each in utterances if each.part in ("dev", "test")]
    speakers = set() if share_speakers else {each.speaker for each in held_out} - {""}
    sentences = {each.transcript for each in held_out}

    def overlaps(each: Utterance) -> bool:
        return each.speaker in speakers or each.transcript in sentences

    if other_voices := [each for each in sets.get("train", []) if each.speaker not in speakers]:
        for each in sets["train"]:
            if each.speaker in speakers:
                screen.leave_out(each, "kept out of train.csv: dev or test has its speaker (--share_speakers keeps it)")
        sets["train"] = other_voices
    if shared := sum(map(overlaps, sets.get("train", []))):
        log.warning(
            "The release's train set shares a speaker or sentence with dev or test in %s, which flatters "
            "error rates. --resplit makes sets that share none.",
            console.count(shared, "clip"),
        )
    if any(each.part == _VALIDATED for each in utterances):
        sets[_TRAIN_ALL] = []
        for each in utterances:
            if each.part in ("train", _VALIDATED) and not overlaps(each):
                sets[_TRAIN_ALL].append(each)
            elif each.part == _VALIDATED:
                screen.leave_out(each, "kept out of train-all.csv: dev or test has its speaker or sentence")
    return {name: rows for name, rows in sets.items() if rows}


def _should_split(folder: Path, release: _Release, options: CommonVoiceOptions) -> bool:
    is_one_table = len(set(release.file_names.values())) == 1
    lacking = ", ".join(name if is_one_table else f"{name}.tsv" for name in SETS if name not in release.tables)
    if _VALIDATED in release.tables and (lacking or options.resplit):
        apart = "sentence" if options.share_speakers else "speaker or sentence"
        why = f"Missing or empty: {lacking}. " if lacking else ""
        log.info("%sSplitting %s into sets that share no %s.", why, release.file_names[_VALIDATED], apart)
        return True
    if not release.tables:
        why = f" Left out:\n{output.reasons(release.left_out)}\n" if release.left_out else " "
        raise UserError(f"The tables in {folder} list no clips to use.{why}Download a release with validated clips.")
    if options.resplit:
        raise UserError(f"--resplit needs the rows of validated.tsv, which {folder} lacks. Unpack it again.")
    if lacking:
        log.warning("Missing or empty: %s, and validated.tsv too. Importing only the rest.", lacking)
    if options.holdout_clips:
        log.warning("--holdout_clips has no effect on a release's own sets: add --resplit.")
    return False


def import_common_voice(folder: Path, general: ImportOptions, options: CommonVoiceOptions) -> output.Imported:
    folder = _language_folder(folder)
    spontaneous = sorted(folder.glob("ss-corpus-*.tsv"))
    release = _spontaneous_release(spontaneous) if spontaneous else _scripted_release(folder)
    audio_dir = Path(options.audio_dir or folder / release.audio_folder)
    if not audio_dir.is_dir():
        raise UserError(f"{audio_dir}: there is no such folder. Unpack the clips, or name theirs with --audio_dir.")
    splitting = _should_split(folder, release, options)

    published = [] if splitting else [name for name in SETS if name in release.tables]
    # Test comes first, so that a clip listed in two sets is not trained on.
    parts = {name: release.tables[name] for name in reversed(published)}
    in_a_set = {row.path for rows in parts.values() for row in rows}
    parts[_VALIDATED] = [row for row in release.tables.get(_VALIDATED, []) if row.path not in in_a_set]
    sentences = [row.sentence for rows in parts.values() for row in rows]
    screen = Screen(general, release.language, sentences, release.max_duration_s)
    screen.left_out += release.left_out
    destination = Path(general.output_dir or audio_dir)
    names = [*published, _TRAIN_ALL] if published and parts[_VALIDATED] else published or SETS
    output.require_writable(destination, [f"{name}.csv" for name in names], screen)

    listed = [each for part, rows in parts.items() for each in _utterances(release, part, rows, audio_dir, screen)]
    if not (usable := screen.usable(listed)):
        fix = "--audio_dir says where the clips lie, and --help lists the flags that change the other rules."
        raise output.nothing_usable(str(folder), screen, fix)
    if splitting:
        sets = _own_split(usable, options, screen)
    else:
        sets = _published_split(usable, published, options.share_speakers, screen)
    if _TRAIN_ALL not in sets and (destination / "train-all.csv").exists():
        log.warning("train-all.csv is from an earlier import, and may hold clips of the new dev and test sets.")
    named = {f"{name}.csv": [_with_pseudonym(each, release.language) for each in rows] for name, rows in sets.items()}
    return output.write_corpus(destination, named, screen, english=release.language == "en")
