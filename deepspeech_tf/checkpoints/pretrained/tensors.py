"""The tensors of a .safetensors file or of PyTorch's .bin, each read only when it is asked for."""

import collections
import functools
import io
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from deepspeech_tf.errors import UserError


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


_STORAGE_TYPES = {
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "DoubleStorage": np.float64,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # of files from before PyTorch 1.6


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    if not path.is_file():
        raise UserError(f"{path} is missing. Download the whole model again.")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise UserError(f"{path} is a Git LFS pointer. Fetch the file itself with git lfs pull.")
    try:
        return _safetensors(path) if path.suffix == ".safetensors" else _pytorch(path)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a garbled pickle can raise anything
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is cut short or damaged ({error}). Delete it, and download it again.")


def _safetensors(path: Path) -> dict[str, LazyTensor]:
    from safetensors import safe_open

    def read(name: str) -> np.ndarray:
        with safe_open(path, "numpy") as file:  # opened anew, so that the pages that were read are let go
            return file.get_tensor(name)

    with safe_open(path, "numpy") as file:
        names = file.keys()
        return {
            name: LazyTensor(tuple(file.get_slice(name).get_shape()), functools.partial(read, name)) for name in names
        }


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype
    size: int  # in elements


class _View(NamedTuple):
    """A tensor, as the arguments from which PyTorch rebuilds it."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """A pickle runs whatever it names. Here each name stands for a harmless function of ours, or is refused."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self.path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_TYPES:
            return np.dtype(_STORAGE_TYPES[name]).name
        stand_ins: dict[str, Any] = {
            "collections.OrderedDict": lambda *items: collections.OrderedDict(*items),
            "torch._utils._rebuild_tensor_v2": lambda *arguments: _View(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if f"{module}.{name}" not in stand_ins:
            raise UserError(
                f"{self.path} holds more than weights: it asks to run {module}.{name}, which is refused. "
                "Use a model that has a model.safetensors."
            )
        return stand_ins[f"{module}.{name}"]

    def persistent_load(self, identity: Any) -> _Storage:
        _, dtype, key, _, size, *_ = identity
        return self.storages.setdefault(key, _Storage(key, np.dtype(dtype), size))


def _pytorch(path: Path) -> dict[str, LazyTensor]:
    """A pickle of views into storages, which are members of a zip, or follow the pickle in the older format."""
    starts: dict[str, int] = {}
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        if is_zip:
            with zipfile.ZipFile(file) as archive:
                [description] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
                views = _Unpickler(io.BytesIO(archive.read(description)), path).load()
        else:
            if _Unpickler(file, path).load() != _LEGACY_MAGIC:
                raise ValueError("it does not start as PyTorch's files do")
            for _ in ("the protocol's version", "the machine's number formats"):
                _Unpickler(file, path).load()
            reader = _Unpickler(file, path)
            views = reader.load()
            for key in _Unpickler(file, path).load():
                [size] = struct.unpack("<q", file.read(8))
                starts[key] = file.tell()
                file.seek(size * reader.storages[key].dtype.itemsize, io.SEEK_CUR)
            if file.tell() > path.stat().st_size:
                raise ValueError("it declares more bytes than it has")

    def read(view: _View) -> np.ndarray:
        key, dtype, size = view.storage
        try:
            if is_zip:
                with zipfile.ZipFile(path) as archive:
                    data = archive.read(description.removesuffix("data.pkl") + f"data/{key}")
            else:
                data = np.fromfile(path, np.uint8, size * dtype.itemsize, offset=starts[key]).tobytes()
            strides = [stride * dtype.itemsize for stride in view.strides]
            return np.ndarray(view.shape, dtype, data, view.offset * dtype.itemsize, strides)  # which checks the bounds
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise _damaged(path, error) from None

    return {name: LazyTensor(tuple(view.shape), functools.partial(read, view)) for name, view in views.items()}
