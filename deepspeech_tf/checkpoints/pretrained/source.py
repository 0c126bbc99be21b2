"""A folder that Transformers wrote -> a `StoredModel`, whose weights are read only as they are needed."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from deepspeech_tf import files
from deepspeech_tf.checkpoints.pretrained import hub, vocabulary
from deepspeech_tf.checkpoints.pretrained.tensors import LazyTensor, open_tensors
from deepspeech_tf.checkpoints.stored import Base, StoredModel, layer_of
from deepspeech_tf.errors import UserError
from deepspeech_tf.models.encoder import Encoder, require
from deepspeech_tf.models.families import FAMILIES

_WEIGHT_NORM = re.compile(r"\.(weight_g|parametrizations\.weight\.original0)$")
_DIRECTIONS = {"weight_g": "weight_v", "parametrizations.weight.original0": "parametrizations.weight.original1"}


class LazyWeights(Mapping[str, np.ndarray]):
    def __init__(self, readers: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self.readers = readers

    def __getitem__(self, name: str) -> np.ndarray:
        return self.readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


def only(weights: Mapping[str, np.ndarray], wanted: Callable[[str], bool]) -> LazyWeights:
    """Some of the weights, without reading any."""
    return LazyWeights({name: lambda name=name: weights[name] for name in weights if wanted(name)})


def holds_pretrained(path: Path) -> bool:
    return hub.is_address(path) or (path / "config.json").is_file() or any(map(Path.is_file, hub.weight_files(path)))


def read_json(path: Path, required: bool = False) -> dict[str, Any]:
    if not path.is_file():
        if required:
            raise UserError(f"{path} is missing. Download the whole model, or save it with `save_pretrained`.")
        return {}
    try:
        content = json.loads(files.read_text(path, longest=100_000_000))  # MMS lists 1,162 alphabets
    except ValueError as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Download it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a model's settings. Download it again.")
    return content


def open_pretrained(path: str | Path, language: str = "") -> StoredModel:
    """`path` is a folder or hf://OWNER/NAME. `language` chooses among the adapters of an MMS recogniser."""
    adapter_files = [f"adapter.{language}.safetensors"] if language else []
    name, revision, folder = os.path.abspath(path), "", Path(path)
    if hub.is_address(path):
        if not (found := hub.cached(path, adapter_files)):
            found, records = hub.fetch_description(path)
            _architecture(found)  # before the long download
            hub.fetch_weights(path, found, records, adapter_files)
        name, revision, folder = f"hf://{hub.parse(path)[0]}", found.name, found
    family, sizes, features = _architecture(folder)
    paths = hub.weight_files(folder)
    if not paths:
        raise UserError(f"{folder} has neither model.safetensors nor pytorch_model.bin. Download the whole model.")
    paths += [folder / each for each in adapter_files]
    tensors = {key: tensor for each in paths for key, tensor in open_tensors(each).items()}
    readers = _in_our_layout(tensors, family(**sizes))
    settings, alphabet = {"model": family.name, **features}, None
    if "lm_head.weight" in tensors:
        blank = read_json(folder / "config.json").get("pad_token_id", 0)
        tokens = read_json(folder / "vocab.json", required=True), read_json(folder / "tokenizer_config.json")
        alphabet, columns = vocabulary.alphabet_of(folder, *tokens, blank, tensors["lm_head.weight"].shape[0], language)
        readers["output/kernel"] = lambda: tensors["lm_head.weight"].read()[columns].T.astype(np.float32)
        readers["output/bias"] = lambda: tensors["lm_head.bias"].read()[columns].astype(np.float32)
        settings["head"] = "linear"
    layers = tuple(sorted({layer_of(each) for each in readers} - {"output"}))
    base = Base(name, revision, _digest(paths), _licence(folder), language, sizes, layers)
    return StoredModel(base.describe(), LazyWeights(readers), settings, alphabet, base=base)


def _architecture(folder: Path) -> tuple[type[Encoder], dict[str, Any], dict[str, Any]]:
    """The family, its sizes, and the settings of its features."""
    path = folder / "config.json"
    config = read_json(path, required=True)
    known = {kind: each for each in FAMILIES.values() if issubclass(each, Encoder) for kind in each.model_types}
    if (family := known.get(str(config.get("model_type")))) is None:
        raise UserError(
            f'{path}: the architecture "{config.get("model_type")}" is not a speech encoder that deepspeech-tf knows. '
            f"Use a model whose model_type is one of {', '.join(known)}."
        )
    # Newer processors keep the features' settings inside their own file.
    preprocessor = read_json(folder / "processor_config.json").get("feature_extractor") or {}
    preprocessor |= read_json(folder / "preprocessor_config.json")
    try:
        require(preprocessor, sampling_rate=16000)
        features = {"audio_sample_rate": 16000, **family.features_from(config, preprocessor)}
        return family, family.sizes_from(config), features
    except KeyError as error:
        raise UserError(f"{path} lacks the setting {error}. Download it again.") from None
    except ValueError as error:
        raise UserError(f"{folder}: {error} Use another model.") from None


def _in_our_layout(tensors: Mapping[str, LazyTensor], family: Encoder) -> dict[str, Callable[[], np.ndarray]]:
    """Keras keeps a kernel's axes in the reverse of PyTorch's order. What is no part of the encoder is left out."""
    tensors = dict(tensors)
    for name in list(tensors):
        if match := _WEIGHT_NORM.search(name):
            stem = name[: match.start()]
            direction = tensors.pop(f"{stem}.{_DIRECTIONS[match[1]]}")
            tensors[f"{stem}.weight"] = _without_weight_norm(tensors.pop(name), direction)

    def reader(tensor: LazyTensor, is_kernel: bool) -> Callable[[], np.ndarray]:
        def read() -> np.ndarray:
            value = tensor.read().astype(np.float32, copy=False)
            if is_kernel and value.ndim == 3 and value.shape[2] == 1:  # a convolution of one frame is a dense layer
                value = value[:, :, 0]
            return value.T if is_kernel else value

        return read

    readers = {}
    for name, tensor in tensors.items():
        stem, _, kind = name.rpartition(".")
        if (part := family.part_named(f"{stem}.")) is None:
            continue
        if len(tensors.get(f"{stem}.weight", tensor).shape) == 1:
            kind = {"weight": "gamma", "bias": "beta"}.get(kind, kind)
        elif kind == "weight":
            kind = "embeddings" if "embed" in part else "kernel"
        readers[f"{part}{kind}".replace(".", "/")] = reader(tensor, kind == "kernel")
    return readers


def _without_weight_norm(gain: LazyTensor, direction: LazyTensor) -> LazyTensor:
    def read() -> np.ndarray:
        value = direction.read().astype(np.float32)
        return gain.read().astype(np.float32) * value / np.sqrt(np.square(value).sum(axis=(0, 1), keepdims=True))

    return LazyTensor(direction.shape, read)


def _licence(folder: Path) -> str:
    """From the head of the model card. Empty if it names none."""
    with contextlib.suppress(OSError, IndexError, AttributeError, yaml.YAMLError):
        card = yaml.safe_load((folder / "README.md").read_text("utf-8", "replace").split("---")[1])
        licence = card.get("license_name") or card.get("license") or ""
        return ", ".join(licence) if isinstance(licence, list) else str(licence)
    return ""


def _digest(paths: list[Path]) -> str:
    """The SHA-256 of the one file, or of the digests of several. Each is remembered until its file changes."""
    digests = []
    for path in paths:
        status = path.stat()
        stamp = f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
        note = files.cache_folder() / "digests" / stamp
        if note.is_file() and note.stat().st_size == 64:
            digests.append(note.read_text())
            continue
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        with contextlib.suppress(OSError), files.overwrite(note) as copy:
            copy.write(digests[-1].encode())
    return digests[0] if len(digests) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()


def least_useful_layers(model: StoredModel) -> int:
    """How many layers to drop for a new alphabet. An encoder's top ones serve the task that it was pretrained on."""
    assert model.base is not None
    if "head/norm/gamma" in model.weights:  # a run of ours, which has dropped them
        return 1
    family = FAMILIES[model.settings["model"]]
    assert issubclass(family, Encoder)
    return int(model.base.sizes["depth"] * (1 - family.useful_depth)) + (model.alphabet is not None)


def without_top(model: StoredModel, drop: int, head: str | None) -> StoredModel:
    """An encoder's layers that are left when `drop` are taken from the top. `head` is what the user asks for.

    An encoder's own layers are removed, not started afresh, so they are never loaded.
    """
    assert model.base is not None
    present = {layer_of(name) for name in model.weights}
    blocks = [f"layer_{number + 1}" for number in range(model.base.sizes["depth"])]
    layers = [*blocks, *(name for name in ("head", "output") if name in present)]
    if drop >= len(layers):
        raise UserError(f"--drop_source_layers must be at most {len(layers) - 1} for {model.description}.")
    kept = {"front_end", *layers[: len(layers) - drop]}
    settings = dict(model.settings)
    if not kept & {"head", "output"}:  # so the head is the user's to choose. A recogniser needs none
        settings = {name: value for name, value in settings.items() if not name.startswith("head")}
        settings["head"] = head or ("linear" if drop == 1 and "output" in present else Encoder.head)
    depth = len(kept & set(blocks))
    with_tail = model.base.sizes.get("with_tail", True) and depth == len(blocks) and settings["head"] == "linear"
    base = dataclasses.replace(
        model.base,
        sizes={**model.base.sizes, "depth": depth, "with_tail": with_tail},
        layers=tuple(name for name in model.base.layers if name in kept),
    )
    weights = only(model.weights, lambda name: layer_of(name) in kept and (with_tail or "/tail/" not in name))
    return dataclasses.replace(model, weights=weights, settings=settings, base=base)
