"""TensorFlow 1 checkpoints of DeepSpeech and Coqui STT."""

import contextlib
import dataclasses
import json
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from deepspeech_tf import console, files
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.original import contract, layout
from deepspeech_tf.checkpoints.original.tf1_folder import data_files, index_of
from deepspeech_tf.checkpoints.stored import StoredModel
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.config.option import options_by_name
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError

_EARLY_LSTMS = ("lstm_fused_cell/", "bidirectional_rnn/")


def read_tf1(prefix: Path) -> StoredModel:
    variables, names = _read_variables(prefix)
    if any(name.startswith(_EARLY_LSTMS) for name in names):
        raise UserError(f"{prefix} is from an early DeepSpeech. {contract.TOO_OLD}")
    # cuDNN's own blob is not needed: the saver stores the same weights in the CPU's form too.
    kind = "TensorFlow 1 checkpoint" + (", trained with cuDNN" if "cudnn_lstm/opaque_kernel" in names else "")
    model = layout.checked_model(prefix, kind, layout.from_original(variables), {}, None)
    recorded = _recorded_settings(prefix.parent / "flags.txt", model)
    return dataclasses.replace(model, settings={**model.settings, **recorded})


def _read_variables(prefix: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """The network's variables, and the names of all variables."""
    index, data = index_of(prefix), data_files(prefix)
    if not index.is_file() or not data:
        missing = f"{prefix}.data-00000-of-00001" if index.is_file() else index
        raise UserError(f"{missing} is missing. A checkpoint is its .index and its .data file: copy both.")
    damaged = UserError(f"The checkpoint {prefix} is cut short or damaged. {layout.FETCH_AGAIN}")
    data_bytes = sum(file.stat().st_size for file in data)
    with console.native_noise_hidden(), _without_wildcards(prefix, [index, *data]) as plain_prefix:
        try:
            reader = tf.train.load_checkpoint(str(plain_prefix))
            shapes = reader.get_variable_to_shape_map()
            wanted = layout.ORIGINAL_NAMES & shapes.keys()
            if sum(math.prod(shapes[name]) for name in wanted) > data_bytes:
                raise damaged
            types = reader.get_variable_to_dtype_map()
            if odd := sorted(name for name in wanted if not types[name].is_floating):
                raise layout.not_our_network(prefix, f"{odd[0]} holds {types[odd[0]].name}, not floats")
            return {name: np.asarray(reader.get_tensor(name)) for name in wanted}, list(shapes)
        except tf.errors.PermissionDeniedError:
            raise UserError(f"The checkpoint {prefix} cannot be read. Change its permissions.") from None
        except (tf.errors.OpError, RuntimeError, ValueError, LookupError, TypeError, MemoryError):
            raise damaged from None


@contextlib.contextmanager
def _without_wildcards(prefix: Path, parts: list[Path]) -> Iterator[Path]:
    """TensorFlow takes a prefix as a pattern, and so finds nothing in a folder such as "model [old]"."""
    if not re.search(r"[*?\[]", str(prefix)):
        yield prefix
        return
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            Path(folder, f"model{part.suffix}").symlink_to(part.absolute())
        yield Path(folder, "model")


def _read_flags(path: Path) -> dict[str, Any]:
    """Coqui writes a JSON object. DeepSpeech writes lines of --name=value, --name and --noname."""
    content = files.read_text(path)
    if content.lstrip().startswith("{"):
        return json.loads(content)
    flags: dict[str, Any] = {}
    for name, value in re.findall(r"^\s*--(\w+)(=.*)?\s*$", content, re.MULTILINE):
        if value:
            flags[name] = value[1:].strip()
        else:
            flags[name.removeprefix("no")] = not name.startswith("no")
    return flags


def _recorded_settings(path: Path, model: StoredModel) -> dict[str, Any]:
    """The settings that weights cannot show, from a flags.txt that describes their training."""
    fallback = "The feature settings and --relu_clip come from the flags or their defaults."
    if not path.is_file():
        log.info("There is no %s. %s A checkpoint from before DeepSpeech 0.7 gives nonsense.", path, fallback)
        return {}
    known = options_by_name([FeatureOptions, ModelOptions])
    try:
        flags = _read_flags(path)
        values = {name: each.checked(flags[name], name) for name, each in known.items() if name in flags}
    except (UserError, ValueError, RecursionError) as error:
        log.warning("%s cannot be used: %s. %s", path, str(error).rstrip("."), fallback)
        return {}
    recorded = {name: value for name, value in values.items() if name not in model.settings}
    # DeepSpeech rewrites the file before it loads anything, and Coqui writes it from any command.
    if any(values.get(name, value) != value for name, value in model.settings.items()):
        doubt = "describes a network of another shape"
    elif not flags.get("train_files", True) and not flags.get("auto_input_dataset"):
        doubt = "was not written by a training run"
    else:
        return recorded
    unusual = [f"--{name} {value}" for name, value in recorded.items() if value != known[name].default]
    if unusual:
        log.warning("%s %s, so these are not taken from it: %s. %s", path, doubt, ", ".join(unusual), fallback)
    return {}
