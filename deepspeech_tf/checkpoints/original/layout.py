"""The weights of DeepSpeech's network: from the original's names and gate order to ours, and checked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from deepspeech_tf.checkpoints.original.contract import NUM_INPUTS
from deepspeech_tf.checkpoints.stored import StoredModel
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.errors import UserError

HIDDEN_LAYERS = ("layer_1", "layer_2", "layer_3", "layer_5")
CELL = "cudnn_lstm/rnn/multi_rnn_cell/cell_0/cudnn_compatible_lstm_cell"
FETCH_AGAIN = "Download or copy it again."

_RENAMED = {
    f"{layer}/{theirs}": f"{layer}/{ours}"
    for layer in (*HIDDEN_LAYERS, "layer_6")
    for theirs, ours in (
        ("weights", "kernel"),
        ("bias", "bias"),
        ("LayerNorm/gamma", "gamma"),
        ("LayerNorm/beta", "beta"),
    )
}
ORIGINAL_NAMES = frozenset({*_RENAMED, f"{CELL}/kernel", f"{CELL}/bias"})


def swap_gates(array: np.ndarray) -> np.ndarray:
    """Along the last axis, the original's gate order i, c, f, o <-> Keras's i, f, c, o."""
    first, second, third, last = np.array_split(array, 4, axis=-1)
    return np.concatenate([first, third, second, last], axis=-1)


def from_original(variables: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    weights = {_RENAMED[name]: value for name, value in variables.items() if name in _RENAMED}
    if f"{CELL}/kernel" in variables and f"{CELL}/bias" in variables:
        kernels = np.array_split(swap_gates(np.atleast_2d(variables[f"{CELL}/kernel"])), 2)
        weights["lstm/kernel"], weights["lstm/recurrent_kernel"] = kernels
        weights["lstm/bias"] = swap_gates(np.atleast_1d(variables[f"{CELL}/bias"]))
    return weights


def weight_shapes(width: int, num_classes: int, layer_norm: bool) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in HIDDEN_LAYERS:
        shapes[f"{layer}/kernel"] = (NUM_INPUTS if layer == "layer_1" else width, width)
        for vector in ("bias", "gamma", "beta") if layer_norm else ("bias",):
            shapes[f"{layer}/{vector}"] = (width,)
    return shapes | {
        "lstm/kernel": (width, 4 * width),
        "lstm/recurrent_kernel": (width, 4 * width),
        "lstm/bias": (4 * width,),
        "layer_6/kernel": (width, num_classes),
        "layer_6/bias": (num_classes,),
    }


def not_our_network(path: Path, detail: str) -> UserError:
    return UserError(
        f"{path} does not hold DeepSpeech's network: {detail}. "
        "Use a checkpoint or a model of DeepSpeech 0.7 to 0.9, Coqui STT or deepspeech-tf."
    )


def checked_model(
    path: Path,
    kind: str,
    weights: Mapping[str, np.ndarray],
    settings: Mapping[str, Any],
    alphabet: Alphabet | None,
) -> StoredModel:
    """The model, if `weights` are a whole network. Its width and layer norm join `settings`."""
    width, num_classes = (np.size(weights.get(f"{layer}/bias", ())) for layer in ("layer_1", "layer_6"))
    layer_norm = any(name.endswith("/gamma") for name in weights)
    shapes = weight_shapes(width, num_classes, layer_norm)
    if missing := [name for name in shapes if name not in weights or not weights[name].size]:
        raise not_our_network(path, f"it lacks {', '.join(missing[:4])}{' and more' * (len(missing) > 4)}")
    for name, value in weights.items():
        if name not in shapes:
            raise not_our_network(path, f"it also has {name}")
        if value.shape != shapes[name]:
            raise not_our_network(path, f"{name} is {list(value.shape)}, not {list(shapes[name])}")
        if value.dtype.kind != "f":
            raise not_our_network(path, f"{name} holds {value.dtype}, not floats")
        if not np.isfinite(value).all():
            raise UserError(
                f"{path}: {name} holds NaN or infinity, so the training that made it had diverged. "
                "Use an earlier checkpoint."
            )
    if alphabet is not None and alphabet.num_classes != num_classes:
        raise UserError(f"{path} is damaged: it has {num_classes} outputs but {alphabet.blank} labels. {FETCH_AGAIN}")
    return StoredModel(
        description=f"{path} ({kind})",
        weights={name: np.array(weights[name], np.float32, order="C") for name in shapes},
        settings={"n_hidden": width, "layer_norm": layer_norm, **settings},
        alphabet=alphabet,
    )


def only_relu_clip(ceilings: list[float], path: Path) -> float:
    """The ceiling that all ReLUs of an exported graph share, in the digits that were typed."""
    if len(ceilings) != len(HIDDEN_LAYERS) or len(set(ceilings)) != 1 or not 0 < ceilings[0] < np.inf:
        raise not_our_network(path, "its hidden layers do not share one clipped ReLU")
    return float(str(np.float32(ceilings[0])))
