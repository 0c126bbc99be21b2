"""Fails the image's build unless TensorFlow could use a GPU with the libraries in it. Needs no GPU or driver."""

import ctypes
import sys
from pathlib import Path

from deepspeech_tf.tools.doctor.finding import dotted
from deepspeech_tf.tools.doctor.probes import libraries

# TensorFlow refuses an older cuDNN, and a newer one lacks Pascal and Volta.
CUDNN_SERIES = (9, 10)
# tsl::internal::DsoLoader::TryDlopenCUDALibraries(), which TensorFlow calls before it registers a GPU.
_TRY_LIBRARIES = "_ZN3tsl8internal9DsoLoader22TryDlopenCUDALibrariesEv"
_NVRTC_FROM_CUDNN = "../../nvrtc/lib/libnvrtc.so.12"  # by its RUNPATH
_PATIENCE_S = 600  # a build may run under emulation


def faults(wheel: libraries.Build, found: libraries.Libraries) -> list[str]:
    if not wheel.folder or not wheel.with_cuda:
        return ["No TensorFlow with CUDA is installed."]
    if found.failure:
        return [f"The CUDA libraries could not be examined: {found.failure}"]
    problems = [f"{library.name} does not load: {library.error}" for library in found.broken]
    if found.cudnn and found.cudnn.version[:2] != CUDNN_SERIES:
        problems.append(f"cuDNN is {dotted(found.cudnn.version)}, not of the {dotted(CUDNN_SERIES)} series.")
    if found.cudnn and not (Path(found.cudnn.path).parent / _NVRTC_FROM_CUDNN).exists():
        problems.append(f"cuDNN would not find {_NVRTC_FROM_CUDNN}, with which it compiles some kernels.")
    if wheel.cudnn > CUDNN_SERIES:
        problems.append(f"TensorFlow needs cuDNN {dotted(wheel.cudnn)}, not {dotted(CUDNN_SERIES)}.")
    return problems + [f"{name} is missing." for name in ("ptxas", "libdevice") if not getattr(found, name)]


def opened_by_tensorflow(wheel: libraries.Build) -> set[str]:
    """The files in this process once TensorFlow's own loader has looked for the CUDA libraries."""
    import tensorflow  # noqa: F401

    # With no driver TensorFlow stops short of this call. Its result is a C++ object, so we leave room
    # for that, and ask the kernel what was loaded.
    framework = ctypes.CDLL(f"{wheel.folder}/libtensorflow_framework.so.2")
    framework[_TRY_LIBRARIES](ctypes.create_string_buffer(64))
    return {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}


def main() -> int:
    wheel = libraries.read_build()
    found = libraries.probe(wheel, _PATIENCE_S)
    problems = faults(wheel, found)
    if not problems:
        opened = opened_by_tensorflow(wheel)
        problems = [f"TensorFlow itself does not load {each.path}." for each in found.all if each.path not in opened]
    if problems:
        advice = "Compare docker/requirements.lock with the gpu extra in setup.cfg, and use an x86-64 base."
        print("Error: this image could not use a GPU.", *problems, advice, sep="\n  ", file=sys.stderr)
        return 1
    for library in found.all:
        print(f"TensorFlow loads {library.path} {dotted(library.version)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
