"""Unpacked LibriSpeech subsets -> a CSV for each, under DeepSpeech's names, and an alphabet."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.config.importing import ImportOptions
from deepspeech_tf.console import log
from deepspeech_tf.data import text
from deepspeech_tf.data.alphabet import ENGLISH
from deepspeech_tf.data.importers import output
from deepspeech_tf.data.importers.screening import LeftOut, Screen, Utterance
from deepspeech_tf.errors import UserError

_WANTED = "the folder that holds LibriSpeech's subsets, such as train-clean-100"
# DIR/LibriSpeech/SUBSET/SPEAKER/CHAPTER, and one more for archives unpacked into folders of their own.
_MOST_LEVELS = 5


def _find(folder: Path, pattern: str) -> list[Path]:
    """Level by level, since `rglob` does not follow a subset that is a link to another disk."""
    found = (path for depth in range(_MOST_LEVELS + 1) for path in folder.glob("*/" * depth + pattern))
    return sorted(path for path in found if not path.name.startswith("."))  # macOS leaves ._ files


def _normalized(words: str, screen: Screen) -> str:
    # The published transcripts need only lower case, which keeps error rates comparable with others'.
    lowered = screen.rules.match_case(words)
    is_plain = set(lowered) <= set(ENGLISH.labels) and not screen.options.merge_characters
    return lowered if is_plain else screen.rules.apply(words)


def _chapter(table: Path) -> Iterator[Utterance]:
    subset = Path(os.path.abspath(table)).parent.parent.parent.name
    for number, line in enumerate(files.read_lines(table), 1):
        name, _, words = text.clean(line).partition(" ")
        if name:
            path = os.path.join(table.parent, f"{name}.flac")
            if not os.path.exists(path) and os.path.exists(converted := path.removesuffix("flac") + "wav"):
                path = converted
            yield Utterance(path, words, name.split("-")[0], subset, f"{table.name}, line {number}")


def import_librispeech(folder: Path, options: ImportOptions) -> output.Imported:
    output.require_folder(folder, _WANTED)
    listed = [each for table in _find(folder, "*.trans.txt") for each in _chapter(table)]
    screen = Screen(options, sentences=[each.transcript for each in listed])
    subsets = sorted({each.part for each in listed}, key=lambda name: (not name.startswith("train"), name))
    packed = [path.name for path in sorted(folder.glob("*.tar.gz")) if path.name.split(".")[0] not in subsets]
    if not listed:
        fix = (
            f"Unpack {', '.join(packed)} first (tar xf)."
            if packed
            else "Download the subsets from https://www.openslr.org/12 and unpack them there."
        )
        raise UserError(f"{folder} holds no LibriSpeech transcripts (*.trans.txt). {fix}")
    if packed:
        log.warning("Not imported, since they are not unpacked: %s.", ", ".join(packed))
    destination = Path(options.output_dir or folder)
    names = {subset: f"librivox-{subset}.csv" for subset in subsets}
    output.require_writable(destination, names.values(), screen)

    transcribed = {Path(each.audio_path) for each in listed}
    for path in _find(folder, "*.flac"):
        if path not in transcribed:
            screen.left_out.append(LeftOut("", str(path), "no transcript names it"))
    sets = defaultdict(list)
    for each in screen.usable(listed, lambda words: _normalized(words, screen)):
        sets[each.part].append(each)
    for subset in subsets:
        if not sets[subset]:
            raise output.nothing_usable(subset, screen, "Unpack it again, or move it out of the folder.")
    named = {name: sets[subset] for subset, name in names.items()}
    return output.write_corpus(destination, named, screen, english=True)
