"""Our checkpoint file: a zip of one JSON description and plain .npy arrays, as `numpy.load` reads.

    checkpoint.json       format_version, settings (model and features), alphabet, bandwidth_hz, base, progress
    weights/NAME.npy      see `StoredModel`
    optimizer/NAME.npy    the optimiser's state
    trained_on/NAME.npy   see `TrainingData`

It holds no code, and every member has a checksum. It needs no other file but the published encoder that `base` names,
if any. Format 2 lacks trained_on/, bandwidth_hz and base.
Format 1 also knew only DeepSpeech's network: the settings and progress that it lacks take their defaults.
"""

import errno
import json
import math
import struct
import tokenize
import zipfile
import zlib
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from deepspeech_tf import __version__
from deepspeech_tf.checkpoints.pretrained.base import BaseWeights
from deepspeech_tf.checkpoints.stored import Base, ModelSpec, StoredModel, layer_of
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.config.option import options_by_name
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.manifests.leaks import TrainingData
from deepspeech_tf.errors import UserError

FORMAT_VERSION = 3
_DESCRIPTION = "checkpoint.json"
_SIGNS_OF_DAMAGE = (  # what zipfile, json and NumPy raise on garbled input
    AttributeError, EOFError, KeyError, OSError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError,
    struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


class DamagedCheckpoint(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    model: StoredModel
    optimizer: dict[str, np.ndarray]  # empty unless asked for
    progress: dict[str, Any]


def write_checkpoint(
    file: BinaryIO,
    spec: ModelSpec,
    weights: Mapping[str, Any],
    optimizer: Mapping[str, Any],
    progress: Mapping[str, Any],
) -> None:
    """The values may be variables: they are copied off the device one at a time."""
    trained_on = dict(vars(spec.trained_on))
    description = {
        "format_version": FORMAT_VERSION,
        "written_by": f"deepspeech-tf {__version__}",
        "settings": spec.settings,
        "alphabet": {"labels": spec.alphabet.labels, "bytes_mode": spec.alphabet.bytes_mode},
        "bandwidth_hz": trained_on.pop("bandwidth_hz"),
        "base": spec.base and vars(spec.base),
        "progress": progress,
    }
    weights = {
        name: value for name, value in weights.items() if not spec.base or layer_of(name) not in spec.base.layers
    }
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_DESCRIPTION, json.dumps(description, ensure_ascii=False, indent=1))
        for folder, arrays in (("weights", weights), ("optimizer", optimizer), ("trained_on", trained_on)):
            for name, array in arrays.items():
                with archive.open(f"{folder}/{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, np.asarray(array), allow_pickle=False)


def is_checkpoint(path: Path) -> bool:
    """By its first member's name, so that a cut file is still known as ours."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(30 + len(_DESCRIPTION))
    return head.startswith(b"PK") and head.endswith(_DESCRIPTION.encode())


def read_checkpoint(path: Path, with_optimizer: bool = False, with_weights: bool = True) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:  # we never compress
                raise ValueError("it declares more bytes than it has")
            description = json.loads(archive.read(_DESCRIPTION))
            if description["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format version {description['format_version']}, and this deepspeech-tf "
                    f"reads up to {FORMAT_VERSION}. Upgrade it."
                )
            progress, alphabet = description["progress"], description["alphabet"]
            known = options_by_name([ModelOptions, FeatureOptions])
            made_of = f"epoch {progress['epoch']}, step {progress['step']:,}"
            if averaged := progress.get("averaged_epochs"):
                made_of = f"the average of epochs {', '.join(map(str, averaged))}"
            base = Base(**description["base"]) if description.get("base") else None
            weights = _arrays(archive, "weights/") if with_weights else {}
            model = StoredModel(
                f"{path} ({made_of})",
                ChainMap(weights, BaseWeights(base, path.parent)) if base else weights,  # type: ignore[arg-type]
                {name: known[name].convert(value) for name, value in description["settings"].items()},
                Alphabet(tuple(alphabet["labels"]), alphabet["bytes_mode"], "the checkpoint's alphabet"),
                TrainingData(**_arrays(archive, "trained_on/"), bandwidth_hz=description.get("bandwidth_hz")),
                base,
            )
            return Checkpoint(path, model, _arrays(archive, "optimizer/") if with_optimizer else {}, progress)
    except _SIGNS_OF_DAMAGE as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # that one is a damaged offset
            raise
        raise DamagedCheckpoint(f"{path} is cut short or damaged ({error}). Use another copy.") from None


def _arrays(archive: zipfile.ZipFile, folder: str) -> dict[str, np.ndarray]:
    arrays = {}
    for info in archive.infolist():
        if info.filename.startswith(folder):
            with archive.open(info) as member:
                np.lib.format.read_magic(member)
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                if math.prod(shape) * dtype.itemsize != info.file_size - member.tell():
                    raise ValueError(f"{info.filename} is not of the size that it declares")
                member.seek(0)
                arrays[info.filename[len(folder) : -len(".npy")]] = np.lib.format.read_array(member)
    return arrays
