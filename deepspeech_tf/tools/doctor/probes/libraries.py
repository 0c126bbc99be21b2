"""The installed TensorFlow and the CUDA libraries that it needs, looked for where it looks.

Needs neither a GPU nor a driver, and does not import TensorFlow.
"""

import ctypes
import importlib.machinery
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from deepspeech_tf.tools.doctor import child
from deepspeech_tf.tools.doctor.probes import cuda, host

_DISTRIBUTION = re.compile(r"(tensorflow(?:_(?:cpu|gpu|intel|macos|rocm|aarch64))?|tf_nightly(?:_cpu)?)-(.+)")
CUDNN = "libcudnn.so.9"
NCCL = "libnccl.so.2"
# TensorFlow registers no GPU unless all seven load. Each with its folder under site-packages/nvidia.
REQUIRED = {
    "libcudart.so.12": "cuda_runtime",
    "libcublas.so.12": "cublas",
    "libcublasLt.so.12": "cublas",
    "libcufft.so.11": "cufft",
    "libcusolver.so.11": "cusolver",
    "libcusparse.so.12": "cusparse",
    CUDNN: "cudnn",
}
_SYSTEM_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/local/cuda/lib64")


@dataclass(frozen=True)
class Build:
    """What TensorFlow was built for. The defaults are 2.22's, for an installation that lacks its headers."""

    folder: str = ""  # empty if TensorFlow is not installed
    distributions: tuple[tuple[str, str], ...] = ()  # name and version of each package that claims the folder
    with_cuda: bool = True
    cuda: tuple[int, ...] = (12, 5, 1)
    cudnn: tuple[int, ...] = (9, 10)
    capabilities: tuple[tuple[int, int], ...] = ((6, 0), (7, 0), (8, 0), (8, 9), (9, 0))


def read_build() -> Build:
    spec = importlib.machinery.PathFinder.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        return Build()
    folder = Path(spec.origin).parent
    names = (_DISTRIBUTION.fullmatch(path.stem) for path in sorted(folder.parent.glob("t*.dist-info")))
    # build_info says only whether CUDA is built in. The versions are in the headers.
    flags = host.read(folder / "python/platform/build_info.py")
    config = host.read(folder / "include/third_party/gpus/cuda/cuda_config.h")
    cudnn = host.read(folder / "include/third_party/gpus/cudnn/include/cudnn_version.h")
    capabilities = tuple(divmod(number, 10) for number in _numbers(config, "TF_CUDA_COMPUTE_CAPABILITIES"))
    return Build(
        folder=str(folder),
        distributions=tuple((name[1].replace("_", "-"), name[2]) for name in names if name),
        with_cuda=not re.search(r"is_cuda_build\W+False", flags),
        cuda=_numbers(config, "TF_CUDA_VERSION") or Build.cuda,
        cudnn=_numbers(cudnn, "CUDNN_MAJOR") + _numbers(cudnn, "CUDNN_MINOR") or Build.cudnn,
        capabilities=capabilities or Build.capabilities,
    )


def _numbers(header: str, macro: str) -> tuple[int, ...]:
    line = re.search(rf"^#define {macro} (.*)", header, re.MULTILINE)
    return tuple(map(int, re.findall(r"\d+", line[1]))) if line else ()


@dataclass(frozen=True)
class Library:
    name: str
    path: str = ""  # empty if it did not load
    version: tuple[int, ...] = ()
    error: str = ""  # the loader's words
    other_series: str = ""  # a file such as libcudnn.so.8, when this one is missing
    out_of_reach: str = ""  # a copy that pip put in another site-packages than TensorFlow's

    @property
    def missing(self) -> bool:
        """Not found at all, as opposed to damaged or short of something that it needs."""
        return self.error.startswith(f"{self.name}: cannot open shared object file")


@dataclass(frozen=True)
class Libraries:
    all: tuple[Library, ...] = ()
    cudnn_cuda: int | None = None  # the major version of CUDA that cuDNN was built for
    ptxas: str = ""
    libdevice: str = ""
    failure: child.Failure | None = None
    nccl_error: str = ""  # NCCL is tried only beside several cards

    @property
    def broken(self) -> list[Library]:
        return [library for library in self.all if library.error]

    @property
    def cudnn(self) -> Library | None:
        return next((library for library in self.all if library.name == CUDNN and library.path), None)


def probe(build: Build, patience_s: float = child.PATIENCE_S, with_nccl: bool = False) -> Libraries:
    packages = Path(build.folder).parent / "nvidia"
    answer = child.ask(_in_child, str(packages), NCCL if with_nccl else "", patience_s=patience_s)
    preferred = [Path(each) for each in re.findall(r"--xla_gpu_cuda_data_dir=(\S+)", os.environ.get("XLA_FLAGS", ""))]
    toolkits = _toolkits(Path(build.folder))
    return Libraries(
        **answer.facts,
        ptxas=_first(preferred, "bin/ptxas") or shutil.which("ptxas") or _first(toolkits, "bin/ptxas"),
        libdevice=_first([*preferred, *toolkits], "nvvm/libdevice/libdevice.10.bc"),
        failure=answer.failure,
    )


def _toolkits(tensorflow: Path) -> list[Path]:
    """Where TensorFlow 2.22 looks for its compiler's files, in the order of its CandidateCudaRoots."""
    named = [Path(os.environ["CUDA_HOME"])] if os.environ.get("CUDA_HOME") else []
    system = [host.system_path("/usr/local/cuda"), host.system_path("/opt/cuda")]
    # The last two reach the top of a conda environment.
    beside = ("../nvidia/cuda_nvcc", "../../nvidia/cuda_nvcc", "cuda", "../../../..", "../../../../..")
    return [*named, *system, *((tensorflow / each).resolve() for each in beside)]


def _first(folders: list[Path], name: str) -> str:
    return next((str(folder / name) for folder in folders if os.path.exists(folder / name)), "")


def _in_child(send: child.Send, packages: str, nccl: str) -> None:
    # The loader's order for TensorFlow: LD_LIBRARY_PATH, the RUNPATH of its own library, then the system's.
    searched = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    loaded = []
    for name, package in REQUIRED.items():
        send(stage=f"loading {name}")
        library = _load(name, [*searched, Path(packages, package, "lib")])
        loaded.append(library)
        send(all=tuple(loaded))
        if name == CUDNN and library.path:
            built_for = getattr(ctypes.CDLL(library.path), "cudnnGetCudartVersion", None)
            send(cudnn_cuda=built_for and built_for() // 1000)
    if nccl:
        send(stage=f"loading {nccl}")
        try:
            ctypes.CDLL(_first([*searched, Path(packages, "nccl", "lib")], nccl) or nccl)
        except OSError as error:
            send(nccl_error=str(error))


def _load(name: str, folders: list[Path]) -> Library:
    try:
        library = ctypes.CDLL(_first(folders, name) or name)
    except OSError as error:
        pattern = f"{name.rpartition('.')[0]}.[0-9]*"
        others = (
            path for folder in (*folders, *map(host.system_path, _SYSTEM_FOLDERS)) for path in folder.glob(pattern)
        )
        other = min((str(path) for path in others if not path.name.startswith(name)), default="")
        elsewhere = _first([Path(entry, "nvidia", REQUIRED[name], "lib") for entry in sys.path], name)
        return Library(name, error=str(error), other_series=other, out_of_reach=elsewhere)
    return Library(name, cuda.path_of(library), _version(name, library))


def _version(name: str, library: ctypes.CDLL) -> tuple[int, ...]:
    """By the calls that work without a GPU."""
    value = ctypes.c_int()
    if name == CUDNN:
        number = library.cudnnGetVersion()
        major, rest = divmod(number, 10000 if number >= 90000 else 1000)
        return major, *divmod(rest, 100)
    if hasattr(library, "cudaRuntimeGetVersion") and name.startswith("libcudart"):
        found = library.cudaRuntimeGetVersion(ctypes.byref(value)) == 0
        return cuda.cuda_version(value.value) if found else ()
    get_property = getattr(library, f"{name.removeprefix('lib').partition('.')[0]}GetProperty", None)
    if get_property is None:
        return ()
    # libraryPropertyType: major, minor, patch.
    return tuple(value.value for part in range(3) if get_property(part, ctypes.byref(value)) == 0)
