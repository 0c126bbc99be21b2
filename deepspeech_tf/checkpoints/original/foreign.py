"""Models that are not our own checkpoints: TensorFlow 1 checkpoints, `.tflite`, `.pb` and `.pbmm`.

They are told apart by content. TensorFlow is loaded only once there is a model to read.
"""

import os
import re
import shlex
from pathlib import Path

from deepspeech_tf.checkpoints.original import tf1_folder
from deepspeech_tf.checkpoints.original.layout import FETCH_AGAIN
from deepspeech_tf.checkpoints.stored import StoredModel
from deepspeech_tf.errors import UserError

_MODEL_SUFFIXES = (".pb", ".pbmm", ".tflite")
_WHAT_TO_NAME = "Name a checkpoint folder, or a .tflite, .pb or .pbmm model."
_FIRST_GRAPH_NODE = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n[\x01-\x7f][\w./-]+\x12[\x01-\x40][A-Z]")
_TAR = re.compile(rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar", re.DOTALL)
_PACKED_MODEL_NAME = re.compile(r".*(checkpoint|model).*\.(tar(\.\w+)?|tgz|zip)", re.IGNORECASE)


def holds_foreign(path: Path) -> bool:
    """Whether `path` is such a model, or a folder that holds one, whole or damaged."""
    if path.is_dir():
        return bool(tf1_folder.prefixes_in(path) or _model_files(path))
    return _is_pointer(path) or tf1_folder.prefix_of(path) is not None or _is_model_file(path)


def locate_foreign(path: Path, which: str) -> Path | None:
    """The checkpoint prefix or the file that `open_foreign` reads."""
    if _is_pointer(path):
        return tf1_folder.choose(path.parent, "last" if path.name == tf1_folder.POINTERS["last"] else "best")
    if not path.is_dir():
        return tf1_folder.prefix_of(path) or (path if path.exists() else None)
    if tf1_folder.prefixes_in(path):
        return tf1_folder.choose(path, which)
    models = _model_files(path)
    if len(models) > 1:
        exact = next((model for model in models if _kind(model) != "tflite"), models[0])
        raise UserError(
            f"{path} holds several models: {', '.join(model.name for model in models)}. Name one in place "
            f"of the folder, such as {exact}. A .pb or .pbmm has exact weights; most .tflite are rounded."
        )
    if not models:
        _refuse_near_miss(path)
    return models[0] if models else None


def open_foreign(path: Path, which: str) -> StoredModel | None:
    """The model at a folder, checkpoint prefix, checkpoint file or model file. None if nothing is there.

    `which` chooses among a folder's checkpoints: "best", "last", or "auto" for the best, else the last.
    """
    source = locate_foreign(path, which)
    if source is None:
        return None
    if tf1_folder.prefix_of(source):
        from deepspeech_tf.checkpoints.original.tf1 import read_tf1

        return read_tf1(source)
    kind = _kind(source)
    if kind is None:
        raise UserError(_why_no_model(source))
    if kind == "tflite":
        from deepspeech_tf.checkpoints.original.tflite import read_tflite

        return read_tflite(source)
    from deepspeech_tf.checkpoints.original.graphdef import read_graph

    return read_graph(source, memmapped=kind == "pbmm")


def _ends(path: Path) -> tuple[bytes, bytes]:
    """The first and the last bytes of a file."""
    if not path.is_file():
        return b"", b""
    with path.open("rb") as file:
        head = file.read(512)
        file.seek(max(0, path.stat().st_size - 64))
        return head, file.read()


def _kind(path: Path) -> str | None:
    head, tail = _ends(path)
    if head[4:8] == b"TFL3":
        return "tflite"
    if b"memmapped_package://." in tail:
        return "pbmm"
    return "pb" if _FIRST_GRAPH_NODE.match(head) else None


def _is_pointer(path: Path) -> bool:
    named = path.name in tf1_folder.POINTERS.values()
    return named and path.is_file() and bool(tf1_folder.prefixes_in(path.parent))


def _is_model_file(path: Path) -> bool:
    """The extension counts too, so that a broken download is reported and not passed over."""
    if not path.is_file():
        return False
    return path.suffix.lower() in _MODEL_SUFFIXES or (os.access(path, os.R_OK) and _kind(path) is not None)


def _visible(folder: Path) -> list[Path]:
    listable = folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)
    return sorted(entry for entry in folder.iterdir() if entry.name[0] != ".") if listable else []


def _model_files(folder: Path) -> list[Path]:
    if (folder / "saved_model.pb").exists():
        return []
    return [file for file in _visible(folder) if _is_model_file(file)]


def _refuse_near_miss(folder: Path) -> None:
    """Stop if a folder holds no model, but shows what its user meant."""
    if (folder / "saved_model.pb").exists():
        raise UserError(_why_no_model(folder / "saved_model.pb"))
    pointers = [folder / name for name in tf1_folder.POINTERS.values()]
    if pointer := next((each for each in pointers if b"model_checkpoint_path" in _ends(each)[0]), None):
        raise UserError(
            f"{pointer} points at a checkpoint, but {folder} holds no .index and .data files. Copy them in, "
            "or name the folder that they are in."
        )
    entries = _visible(folder)
    for entry in entries:
        inside = (file.suffix in (".index", *_MODEL_SUFFIXES) for file in _visible(entry))
        if any(inside) and holds_foreign(entry):
            raise UserError(f"{folder} holds no model, but a folder inside it does. Name that one: {entry}")
    for entry in entries:
        if entry.is_file() and _PACKED_MODEL_NAME.fullmatch(entry.name):
            raise UserError(_why_no_model(entry))


def _why_no_model(path: Path) -> str:
    head, _ = _ends(path)
    if not head:
        return f"{path} is empty. {FETCH_AGAIN}"
    if _TAR.match(head) or head.startswith(b"PK\x03\x04"):
        command = f"{'unzip' if head.startswith(b'PK') else 'tar xf'} {shlex.quote(str(path))}"
        return f"{path} is an archive. Unpack it ({command}), and name the folder or model that comes out."
    if head.startswith(b"mmap lm ") or head.lstrip().startswith(b"\\data\\"):
        return f"{path} is a language model, which goes to --scorer_path. {_WHAT_TO_NAME}"
    if head.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the model. Run git lfs pull in its repository."
    if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return f"{path} is a web page, not a model. Download the file that the page links to."
    if (path.parent / "saved_model.pb").exists():
        return (
            f"{path.parent} is a SavedModel, which is for serving. "
            "Name the checkpoint folder that it came from, or the .tflite that was exported with it."
        )
    if path.suffix.lower() in _MODEL_SUFFIXES:
        return f"{path} is cut short, or is no {path.suffix} model. {FETCH_AGAIN}"
    if holds_foreign(path.parent):
        return f"{path} is not a model, but its folder holds one. Name the folder: {path.parent}"
    return f"{path} is not a model. {_WHAT_TO_NAME}"
