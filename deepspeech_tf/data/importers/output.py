"""Writing an imported corpus, and saying what it holds and what was left out."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from deepspeech_tf import console, files
from deepspeech_tf.console import count, duration
from deepspeech_tf.data import lookalikes, text
from deepspeech_tf.data.alphabet import ENGLISH, Alphabet, build_alphabet
from deepspeech_tf.data.importers.screening import LeftOut, Screen, Utterance, character_clips
from deepspeech_tf.data.manifests.csv import csv_text
from deepspeech_tf.data.spelling import merge_pairs
from deepspeech_tf.errors import UserError

ALPHABET_FILE = "alphabet.txt"
LEFT_OUT_FILE = "left_out.txt"
_RARE_BELOW_CLIPS = 3
_RARE_BELOW_SHARE = 0.001
_MOST_CHARACTERS_SHOWN = 30


@dataclass(frozen=True)
class Imported:
    folder: Path
    sets: Mapping[str, Sequence[Utterance]]  # by the CSV's file name
    alphabet: Alphabet
    screen: Screen  # knows what was left out, and what the text rules changed

    def files_for(self, role: str) -> list[str]:
        """The CSVs to give to --train_files, --dev_files or --test_files."""
        if f"{role}.csv" in self.sets:
            return [f"{role}.csv"] if self.sets[f"{role}.csv"] else []
        return [name for name in self.sets if f"-{role}" in name]


def _line(entry: LeftOut) -> str:
    where = ", ".join(filter(None, (entry.place, entry.audio_path)))
    line = ": ".join(filter(None, (where, entry.reason, entry.detail)))
    return "".join(character if character.isprintable() else "?" for character in line)


def reasons(left_out: Iterable[LeftOut]) -> str:
    """How many clips went for each reason, with the first as an example."""
    groups = defaultdict(list)
    for entry in left_out:
        groups[entry.reason].append(entry)
    lines = []
    for reason, entries in sorted(groups.items(), key=lambda group: -len(group[1])):
        example = _line(replace(entries[0], reason=""))
        lines += [f"  {len(entries):>7,}  {reason}", f"           such as {example}"]
    return "\n".join(lines)


def nothing_usable(what: str, screen: Screen, fix: str) -> UserError:
    why = f" Left out:\n{reasons(screen.left_out)}\n" if screen.left_out else " "
    return UserError(f"{what} has no usable clip, so nothing was written.{why}{fix}")


def _names_to_write(folder: Path, csv_names: Iterable[str], screen: Screen) -> list[str]:
    path = folder / ALPHABET_FILE
    is_the_filter = screen.alphabet and path.exists() and path.samefile(screen.alphabet.origin)
    return [*csv_names, LEFT_OUT_FILE] if is_the_filter else [*csv_names, ALPHABET_FILE, LEFT_OUT_FILE]


def require_writable(folder: Path, csv_names: Iterable[str], screen: Screen) -> None:
    """Refuse now, and not after every clip has been decoded, if the import would replace a file of the user's."""
    files.require_writable(folder, "output_dir", folder=True)
    for name in _names_to_write(folder, csv_names, screen):
        files.require_writable(folder / name, "output_dir", folder=False)


def write_corpus(
    folder: Path,
    sets: Mapping[str, Sequence[Utterance]],
    screen: Screen,
    *,
    english: bool,
    columns: Sequence[str] = (),
    more: Mapping[str, str] | None = None,
) -> Imported:
    """`columns` are written even if they are empty. `more` has the content of other files that go with the CSVs."""
    more = more or {}
    alphabet = screen.alphabet or build_alphabet(each.transcript for rows in sets.values() for each in rows)
    if english and not screen.alphabet and set(alphabet.labels) <= set(ENGLISH.labels):
        alphabet = ENGLISH  # in its order, so that published English models fit with no layer dropped
    texts = {ALPHABET_FILE: alphabet.to_text(), LEFT_OUT_FILE: "".join(f"{_line(each)}\n" for each in screen.left_out)}
    for name, rows in sets.items():
        texts[name] = csv_text(folder / name, (each.sample for each in rows), columns=columns)
    texts |= more
    names = _names_to_write(folder, [*more, *sets], screen)
    files.write_all({folder / name: texts[name] for name in names if texts[name]}, "output_dir")
    if not screen.left_out:
        files.remove(folder / LEFT_OUT_FILE)
    return Imported(folder, sets, alphabet, screen)


def _listed(characters: Sequence[str]) -> str:
    more = len(characters) - _MOST_CHARACTERS_SHOWN
    return ", ".join(characters[:_MOST_CHARACTERS_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _character_notes(imported: Imported) -> list[str]:
    clips = {each.sample.name: each for rows in imported.sets.values() for each in rows}
    counts = character_clips(clips.values())
    limit = max(_RARE_BELOW_CLIPS, len(clips) * _RARE_BELOW_SHARE)
    rare = sorted((number, character) for character, number in counts.items() if number < limit)
    notes = imported.screen.rules.notes()
    times = Counter("".join(each.transcript for each in clips.values()))
    if alike := lookalikes.warning(times, merge_pairs(imported.screen.options.merge_characters)):
        notes.append(alike)
    if rare:
        shown = _listed([f"{text.describe(character)} in {count(number, 'clip')}" for number, character in rare])
        notes += [
            f"Rare characters: {shown}.",
            "  If any are foreign, --min_character_clips or --filter_alphabet leaves their clips out.",
        ]
    trained = character_clips(each for name in imported.files_for("train") for each in imported.sets[name])
    if trained and (unseen := sorted(counts.keys() - trained.keys())):
        notes.append(f"In no training clip, so never learnt: {_listed([*map(text.describe, unseen)])}.")
    return notes


def summary(imported: Imported) -> str:
    table = []
    for name, rows in imported.sets.items():
        length = duration(sum(each.duration_s for each in rows))
        speakers = len({each.speaker.casefold() for each in rows} - {""})
        table.append([name, count(len(rows), "clip"), length, count(speakers, "speaker") if speakers else ""])
    table.append([ALPHABET_FILE, count(len(imported.alphabet.labels), "label")])
    lines = [f"Wrote to {imported.folder}:", console.table(table, right=[1, 2, 3], indent=2)]
    if left_out := imported.screen.left_out:
        lines += [f"Left out {count(len(left_out), 'clip')}, all listed in {LEFT_OUT_FILE}:", reasons(left_out)]
    else:
        lines.append("Left out no clip.")
    lines += [*_character_notes(imported), "Flags for train:"]
    flags = {f"{role}_files": imported.files_for(role) for role in ("train", "dev", "test")}
    words = [
        f"--{flag} {shlex.quote(','.join(str(imported.folder / name) for name in names))}"
        for flag, names in {"alphabet_config_path": [ALPHABET_FILE], **flags}.items()
        if names
    ]
    return "\n".join([*lines, "  " + " \\\n  ".join(words)])


def require_folder(path: Path, what: str) -> None:
    if path.is_file():
        archive = path.name.endswith((".tar", ".tar.gz", ".tgz", ".zip"))
        fix = "Unpack it first (tar xf), and name" if archive else "Name"
        raise UserError(f"{path} is a file. {fix} {what}.")
    if not path.is_dir():
        raise UserError(f"{path}: there is no such folder. Name {what}.")
