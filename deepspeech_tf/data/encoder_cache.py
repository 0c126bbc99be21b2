"""The outputs of an encoder's frozen layers, computed once for each clip and speed, and kept on disk."""

import functools
import hashlib
import json
import shutil
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from deepspeech_tf import files
from deepspeech_tf.backend import keras, tf
from deepspeech_tf.console import log, size
from deepspeech_tf.data.batching import padded_features
from deepspeech_tf.devices.machine import large_tensors_reused
from deepspeech_tf.errors import UserError

FORMAT_VERSION = 1
STORED_TYPE = ml_dtypes.bfloat16
_SPARE_BYTES = 200_000_000  # for checkpoints, which may need the same disk

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]  # each clip's features -> its outputs [frames, size]


def parent_folder(feature_cache: str) -> Path:
    return Path(feature_cache) if feature_cache else files.cache_folder() / "encoded"


def in_batches(frozen_part: keras.Model) -> Run:
    signature = [tf.TensorSpec(each.shape, each.dtype) for each in frozen_part.inputs]
    graph = tf.function(lambda *inputs: frozen_part(inputs), input_signature=signature, autograph=False)

    def run(features: Sequence[np.ndarray]) -> list[np.ndarray]:
        with large_tensors_reused():
            outputs, frames = (tensor.numpy() for tensor in graph(*padded_features(features)))
        return [row[:count] for row, count in zip(outputs, frames, strict=True)]

    return run


class EncoderCache:
    """One file for each clip: its frames, then their CRC-32. A file appears whole, so runs can share the folder."""

    def __init__(self, run: Run, size: int, parent: Path, key: Callable[[], Mapping[str, Any]]) -> None:
        """`key` gives all that the outputs depend on, besides the audio. It is asked once the weights are in place."""
        self._run, self.size, self._parent, self._key = run, size, parent, key
        self._lock = threading.Lock()  # one batch at a time, which bounds the memory

    @functools.cached_property
    def folder(self) -> Path:
        digest = hashlib.sha256(json.dumps([FORMAT_VERSION, self._key()], sort_keys=True).encode())
        return self._parent / digest.hexdigest()[:16]

    def holds(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def get(self, name: str) -> np.ndarray | None:
        """[frames, size], if it is stored and sound."""
        try:
            data = memoryview((self.folder / name).read_bytes())
        except FileNotFoundError:
            return None
        if len(data) > 4 and zlib.crc32(data[:-4]) == int.from_bytes(data[-4:]):
            return np.frombuffer(data[:-4], STORED_TYPE).reshape(-1, self.size)
        log.warning("%s is damaged, so that clip is encoded again.", self.folder / name)
        return None

    def encode(self, features: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            results = [each.astype(STORED_TYPE) for each in self._run(features)]
        if not all(np.isfinite(each).all() for each in results):
            raise UserError("The encoder's outputs are not numbers. Use --precision float32, or check its weights.")
        return results

    def put(self, name: str, encoded: np.ndarray) -> None:
        data = encoded.tobytes()
        try:
            with files.overwrite(self.folder / name) as file:
                file.write(data + zlib.crc32(data).to_bytes(4))
        except OSError as error:
            raise UserError(
                f"The encoder's outputs cannot be stored in {self.folder}: {error.strerror}. {_FIX}"
            ) from None

    def bytes_for(self, frames: int) -> int:
        return frames * self.size * np.dtype(STORED_TYPE).itemsize

    def require_room(self, frames: int) -> None:
        place = next(each for each in (self.folder, *self.folder.absolute().parents) if each.exists())
        if (free := shutil.disk_usage(place).free) < self.bytes_for(frames) + _SPARE_BYTES:
            raise UserError(
                f"The encoder's outputs take {size(self.bytes_for(frames))} more in {self.folder}, and that disk "
                f"has {size(free)} free. {_FIX}"
            )


_FIX = "Free some space, or name a folder on another disk with --feature_cache. What is stored already is kept."
