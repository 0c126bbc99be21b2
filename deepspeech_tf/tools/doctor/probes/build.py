"""What the installed TensorFlow was built for, read from its files without importing it."""

import importlib.machinery
import re
from dataclasses import dataclass
from pathlib import Path

from deepspeech_tf.tools.doctor.probes.host import read

_DISTRIBUTION = re.compile(r"(tensorflow(?:_(?:cpu|gpu|intel|macos|rocm|aarch64))?|tf_nightly(?:_cpu)?)-(.+)")


@dataclass(frozen=True)
class Build:
    """The defaults are those of TensorFlow 2.22, for an installation that lacks its headers."""

    folder: str = ""  # empty if TensorFlow is not installed
    distributions: tuple[tuple[str, str], ...] = ()  # name and version of each package that claims the folder
    with_cuda: bool = True
    cuda: tuple[int, ...] = (12, 5, 1)
    cudnn: tuple[int, ...] = (9, 10)
    capabilities: tuple[tuple[int, int], ...] = ((6, 0), (7, 0), (8, 0), (8, 9), (9, 0))


def probe() -> Build:
    spec = importlib.machinery.PathFinder.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        return Build()
    folder = Path(spec.origin).parent
    names = (_DISTRIBUTION.fullmatch(path.stem) for path in sorted(folder.parent.glob("t*.dist-info")))
    # build_info says only whether CUDA is built in. The versions are in the headers.
    flags = read(folder / "python/platform/build_info.py")
    config = read(folder / "include/third_party/gpus/cuda/cuda_config.h")
    cudnn = read(folder / "include/third_party/gpus/cudnn/include/cudnn_version.h")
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
