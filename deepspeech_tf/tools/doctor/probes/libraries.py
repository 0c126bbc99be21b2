"""The CUDA libraries that TensorFlow needs, looked for where it looks. Needs neither a GPU nor a driver."""

import ctypes
import os
import re
import shutil
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from deepspeech_tf.tools.doctor import child
from deepspeech_tf.tools.doctor.probes import host, loader
from deepspeech_tf.tools.doctor.probes.build import Build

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
    nccl: Library | None = None  # tried only beside several cards

    @property
    def broken(self) -> list[Library]:
        return [library for library in self.all if library.error]

    @property
    def cudnn(self) -> Library | None:
        return next((library for library in self.all if library.name == CUDNN and library.path), None)


def probe(build: Build, patience_s: float = child.PATIENCE_S, with_nccl: bool = False) -> Libraries:
    packages = Path(build.folder).parent / "nvidia"
    answer = child.ask(__name__, [str(packages), *[NCCL] * with_nccl], patience_s)
    found = (answer.facts[name] for name in REQUIRED if name in answer.facts)
    preferred = [Path(each) for each in re.findall(r"--xla_gpu_cuda_data_dir=(\S+)", os.environ.get("XLA_FLAGS", ""))]
    toolkits = _toolkits(Path(build.folder))
    return Libraries(
        tuple(Library(**{**each, "version": tuple(each["version"])}) for each in found),
        cudnn_cuda=answer.facts.get("cudnn_cuda"),
        ptxas=_first(preferred, "bin/ptxas") or shutil.which("ptxas") or _first(toolkits, "bin/ptxas"),
        libdevice=_first([*preferred, *toolkits], "nvvm/libdevice/libdevice.10.bc"),
        failure=answer.failure,
        nccl=Library(NCCL, error=answer.facts[NCCL]) if NCCL in answer.facts else None,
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


def in_child(send: child.Send, packages: str, nccl: str = "") -> None:
    # The loader's order for TensorFlow: LD_LIBRARY_PATH, the RUNPATH of its own library, then the system's.
    searched = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    for name, package in REQUIRED.items():
        send(stage=f"loading {name}")
        library = _load(name, [*searched, Path(packages, package, "lib")])
        send(**{name: asdict(library)})
        if name == CUDNN and library.path:
            built_for = getattr(ctypes.CDLL(library.path), "cudnnGetCudartVersion", None)
            send(cudnn_cuda=built_for and built_for() // 1000)
    if nccl:
        send(stage=f"loading {nccl}")
        try:
            ctypes.CDLL(_first([*searched, Path(packages, "nccl", "lib")], nccl) or nccl)
            send(**{nccl: ""})
        except OSError as error:
            send(**{nccl: str(error)})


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
    return Library(name, loader.path_of(library), _version(name, library))


def _version(name: str, library: ctypes.CDLL) -> tuple[int, ...]:
    """By the calls that work without a GPU."""
    value = ctypes.c_int()
    if name == CUDNN:
        number = library.cudnnGetVersion()
        major, rest = divmod(number, 10000 if number >= 90000 else 1000)
        return major, *divmod(rest, 100)
    if hasattr(library, "cudaRuntimeGetVersion") and name.startswith("libcudart"):
        found = library.cudaRuntimeGetVersion(ctypes.byref(value)) == 0
        return loader.cuda_version(value.value) if found else ()
    get_property = getattr(library, f"{name.removeprefix('lib').partition('.')[0]}GetProperty", None)
    if get_property is None:
        return ()
    # libraryPropertyType: major, minor, patch.
    return tuple(value.value for part in range(3) if get_property(part, ctypes.byref(value)) == 0)
