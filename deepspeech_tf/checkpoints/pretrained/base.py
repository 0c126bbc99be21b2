"""The pretrained weights that a checkpoint leaves out: finding them again, and copying them into a run's folder."""

import functools
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from deepspeech_tf import files
from deepspeech_tf.checkpoints.pretrained import hub
from deepspeech_tf.checkpoints.pretrained.source import only, open_pretrained
from deepspeech_tf.checkpoints.stored import Base, layer_of
from deepspeech_tf.errors import UserError

ENCODER_FOLDER = "encoder"  # in a run's folder: a copy of the model, or a link to one, is used before any other


def bundle_path(base: Base, run_folder: Path) -> Path:
    return run_folder / f"encoder-{base.sha256[:12]}-{base.sizes['depth']}.npz"


class BaseWeights(Mapping[str, np.ndarray]):
    """Those of `base.layers`. They are looked for when first needed, so that reading a run's record takes none."""

    def __init__(self, base: Base, run_folder: Path) -> None:
        self.base, self.run_folder = base, run_folder

    @functools.cached_property
    def _weights(self) -> Mapping[str, np.ndarray]:
        base, bundle = self.base, bundle_path(self.base, self.run_folder)
        if not base.layers:
            return {}
        found = _Bundle(bundle) if bundle.is_file() else self._original()
        with_tail = base.sizes.get("with_tail", True)
        return only(found, lambda name: layer_of(name) in base.layers and (with_tail or "/tail/" not in name))

    def _original(self) -> Mapping[str, np.ndarray]:
        base, beside = self.base, self.run_folder / ENCODER_FOLDER
        fix = f"Put that model in {beside}, or a link to it."
        if beside.is_dir() or (not hub.is_address(base.name) and Path(base.name).is_dir()):
            place = str(beside) if beside.is_dir() else base.name
        elif hub.is_address(base.name):
            place = f"{base.name}@{base.revision}"
        else:
            raise UserError(f"The run in {self.run_folder} needs the encoder {base.name}, which is gone. {fix}")
        model = open_pretrained(place, base.language)
        if model.base is None or model.base.sha256 != base.sha256:
            raise UserError(
                f"{place} is not the encoder that the run in {self.run_folder} was trained on: that one's weights "
                f"have the SHA-256 {base.sha256}. {fix}"
            )
        return model.weights

    def __getitem__(self, name: str) -> np.ndarray:
        if layer_of(name) not in self.base.layers:
            raise KeyError(name)
        return self._weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


class _Bundle(Mapping[str, np.ndarray]):
    """A zip of .npy files, as a checkpoint is."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.archive = zipfile.ZipFile(path)
        except zipfile.BadZipFile as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> UserError:
        return UserError(
            f"{self.path} is cut short or damaged ({error}). Use another copy, or delete it to use the original."
        )

    def __getitem__(self, name: str) -> np.ndarray:
        try:
            with self.archive.open(f"{name}.npy") as member:
                return np.lib.format.read_array(member)
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise self._damaged(error) from None

    def __iter__(self) -> Iterator[str]:
        return (name.removesuffix(".npy") for name in self.archive.namelist())

    def __len__(self) -> int:
        return len(self.archive.namelist())


def write_bundle(base: Base, run_folder: Path) -> Path:
    path, weights = bundle_path(base, run_folder), BaseWeights(base, run_folder)
    with files.atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in weights.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, value, allow_pickle=False)
    return path
