"""Choosing among the TensorFlow 1 checkpoints in a folder, without TensorFlow.

A checkpoint is `<prefix>.index` and `<prefix>.data-*`. Two text files point at the best and the last.
"""

import re
from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError

POINTERS = {"best": "best_dev_checkpoint", "last": "checkpoint"}

_PART = re.compile(r"(.+)\.(index|meta|data-\d{5}-of-\d{5})")
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # ends every .index


def index_of(prefix: Path) -> Path:
    return Path(f"{prefix}.index")


def data_files(prefix: Path) -> list[Path]:
    parts = (_PART.fullmatch(file.name) for file in prefix.parent.iterdir())
    return [prefix.parent / part[0] for part in parts if part and part[1] == prefix.name and "-" in part[2]]


def prefix_of(path: Path) -> Path | None:
    """The checkpoint that `path` is the prefix of, or one of the files of."""
    part = _PART.fullmatch(path.name)
    prefix = path.with_name(part[1]) if part and path.is_file() else path
    if not prefix.parent.is_dir():
        return None
    return prefix if data_files(prefix) or _is_table(index_of(prefix)) else None


def _is_table(index: Path) -> bool:
    if not index.is_file():
        return False
    with index.open("rb") as file:
        file.seek(max(0, index.stat().st_size - len(_TABLE_MAGIC)))
        return file.read() == _TABLE_MAGIC


def _step(prefix: Path) -> int:
    number = re.search(r"-(\d+)$", prefix.name)
    return int(number[1]) if number else -1


def prefixes_in(folder: Path) -> list[Path]:
    """From the earliest step to the latest. Hidden files, such as the `._*` of macOS, do not count."""
    parts = (file for file in folder.iterdir() if _PART.fullmatch(file.name) and file.name[0] != ".")
    return sorted(set(filter(None, map(prefix_of, parts))), key=lambda prefix: (_step(prefix), prefix.name))


def _pointed_at(pointer: Path) -> str | None:
    """The bare name in a pointer file. Its folder is dropped, as it is often another computer's."""
    if not pointer.is_file():
        return None
    line = re.search(r'^\s*model_checkpoint_path\s*:\s*"(.*)"', files.read_text(pointer), re.MULTILINE)
    return re.split(r"[/\\]", line[1])[-1] if line else None


def choose(folder: Path, which: str) -> Path:
    """The prefix of the best or the last checkpoint of a folder that holds some."""
    present = prefixes_in(folder)
    by_name = {prefix.name: prefix for prefix in present}
    bests = [prefix for prefix in present if prefix.name.startswith("best_dev")]
    named = {kind: _pointed_at(folder / pointer) for kind, pointer in POINTERS.items()}
    has_best = bool(bests) or named["best"] in by_name
    if which == "best" and not has_best:
        raise UserError(
            f"{folder} holds no best_dev checkpoint, only {', '.join(by_name)}. "
            'Ask for "last" or "auto" with --load_train or --load_evaluate.'
        )
    kind = "best" if which != "last" and has_best else "last"
    if which == "auto" and named["best"] and not has_best:
        log.warning("%s lacks %s, its best checkpoint, so its last is used.", folder, named["best"])
    if pointed := by_name.get(named[kind] or ""):
        return pointed
    candidates = bests if kind == "best" else [each for each in present if each not in bests] or bests
    chosen = candidates[-1]
    if len(candidates) > 1 and _step(chosen) == _step(candidates[-2]):
        raise UserError(
            f"{folder} holds several checkpoints, and nothing tells which is the {kind}: "
            f"{', '.join(by_name)}. Name one in place of the folder, such as {chosen}."
        )
    pointer = folder / POINTERS[kind]
    if named[kind]:
        log.warning("%s names %s, which is not there. Using %s.", pointer, named[kind], chosen.name)
    elif len(present) > 1:
        log.info("Nothing in %s names the %s checkpoint. Going by step: %s.", folder, kind, chosen.name)
    return chosen
