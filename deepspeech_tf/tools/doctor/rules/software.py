"""Above the driver: the TensorFlow build, the CUDA libraries, TensorFlow itself and tensorflow-io."""

import os
import re
import shlex
import sys

from deepspeech_tf.tools.doctor.finding import Finding, dotted, problem, warning
from deepspeech_tf.tools.doctor.machine import Machine
from deepspeech_tf.tools.doctor.probes import framework
from deepspeech_tf.tools.doctor.probes.host import Host
from deepspeech_tf.tools.doctor.probes.libraries import Build, Libraries, Library
from deepspeech_tf.tools.doctor.rules import fixes

_LOG_CLUES = re.compile(r"dlopen|dlerror|cuInit|Skipping registering|Ignoring visible|cuda drivers|CUDA_ERROR")


def first_broken_link(machine: Machine) -> Finding | None:
    """Why TensorFlow cannot use a card that CUDA offers."""
    return _cpu_build(machine.build) or library_fault(machine.libraries, machine.build, machine.host)


def _cpu_build(build: Build) -> Finding | None:
    if build.with_cuda:
        return None
    installed = ", ".join(" ".join(each) for each in build.distributions) or "no known package"
    shared = " They share one folder, so the last one installed wins." if len(build.distributions) > 1 else ""
    return problem(
        "cpu-only-tensorflow",
        "The installed TensorFlow is built without CUDA.",
        f"is_cuda_build is false in {build.folder}. Installed: {installed}.{shared}",
        _reinstall(build, "Replace it:", gpu=True),
    )


def _reinstall(build: Build, advice: str, gpu: bool) -> str:
    names = [name for name, _ in build.distributions] or ["tensorflow"]
    install = fixes.INSTALL_FOR_GPU if gpu else fixes.pip("install", fixes.TENSORFLOW)
    return fixes.steps(advice, fixes.pip("uninstall", "-y", *names) if build.folder else None, install)


def library_fault(libraries: Libraries, build: Build, host: Host) -> Finding | None:
    """A CUDA library that does not load, or a cuDNN that TensorFlow refuses. Holds without a GPU too."""
    if libraries.failure:
        fix = fixes.steps("Take other CUDA folders out of LD_LIBRARY_PATH, or install them again:", fixes.REINSTALL)
        return problem("cuda-library-broken", "A CUDA library is broken.", str(libraries.failure), fix)
    broken = libraries.broken
    if broken and all(library.missing for library in broken):
        names = ", ".join(library.name for library in broken)
        others = [
            f" {each.other_series} is of another series and does not count." for each in broken if each.other_series
        ]
        cause = f"TensorFlow cannot find {names if len(broken) == 1 else 'its CUDA libraries'}."
        evidence = f"Not in LD_LIBRARY_PATH, pip's nvidia folder or the system's: {names}.{''.join(others[-1:])}"
        fix = fixes.steps("Install the CUDA packages (no system-wide CUDA is needed):", fixes.INSTALL_FOR_GPU)
        if all(library.out_of_reach for library in broken):  # pip would answer "already satisfied"
            folders = ":".join(dict.fromkeys(os.path.dirname(library.out_of_reach) for library in broken))
            command = f"export LD_LIBRARY_PATH={shlex.quote(folders)}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
            fix = fixes.steps("They are installed, but not beside TensorFlow. Show it the way:", command)
        return problem("cuda-library-missing", cause, evidence, fix)
    if broken:
        first = next(library for library in broken if not library.missing)
        advice = "Install the CUDA packages again:"
        if host.variables.get("LD_LIBRARY_PATH"):
            advice = f'Try "unset LD_LIBRARY_PATH", since two CUDA versions do not mix. Otherwise: {advice}'
        cause = f"{first.name} is there, but does not load."
        evidence = f'The loader says "{first.error}".'
        return problem("cuda-library-broken", cause, evidence, fixes.steps(advice, fixes.REINSTALL))
    cudnn = libraries.cudnn
    if cudnn and (cudnn.version[0] != build.cudnn[0] or cudnn.version[:2] < build.cudnn):
        return problem(
            "cudnn-too-old",
            "cuDNN is older than TensorFlow accepts, so every LSTM and convolution would fail.",
            f"{cudnn.path} is {dotted(cudnn.version)}; TensorFlow was built with {dotted(build.cudnn)}.",
            replace_cudnn(host, cudnn),
        )
    return None


def replace_cudnn(host: Host, cudnn: Library) -> str:
    install = fixes.pip("install", fixes.CUDNN_PIN)
    return fixes.steps("Use cuDNN 9.10:", fixes.drop_from_library_path(host, cudnn.path), install)


def cudnn_for_other_cuda(machine: Machine) -> Finding | None:
    """pip's cuDNN packages for CUDA 12 and 13 write the same files, so installing PyTorch can swap them."""
    cudnn, built_for = machine.libraries.cudnn, machine.libraries.cudnn_cuda
    if not cudnn or built_for in (None, machine.build.cuda[0]):
        return None
    command = fixes.pip("install", "--force-reinstall", "--no-deps", fixes.CUDNN_PIN)
    commands = [fixes.drop_from_library_path(machine.host, cudnn.path), command]
    return warning(
        "cudnn-for-other-cuda",
        "cuDNN is built for another CUDA than TensorFlow is, so LSTMs and convolutions may fail.",
        f"{cudnn.path} is for CUDA {built_for}, and TensorFlow for CUDA {machine.build.cuda[0]}.",
        fixes.steps("Keep PyTorch in another environment, and restore cuDNN:", *commands),
    )


def compiler_missing(machine: Machine) -> Finding | None:
    libraries = machine.libraries
    absent = [name for name in ("ptxas", "libdevice") if not getattr(libraries, name)]
    if not libraries.all or not absent:
        return None
    evidence = f"Not found in CUDA_HOME, /usr/local/cuda, /opt/cuda or pip's nvidia/cuda_nvcc: {', '.join(absent)}."
    fix = fixes.steps("Install the compiler:", fixes.pip("install", "--force-reinstall", "nvidia-cuda-nvcc-cu12"))
    if not libraries.libdevice:
        cause = "TensorFlow lacks libdevice, so it cannot compile the operations that the loss needs."
        return problem("cuda-compiler-missing", cause, evidence, fix)
    cause = "TensorFlow lacks ptxas, so operations that it compiles while it runs may fail."
    return warning("cuda-compiler-missing", cause, evidence, fix)


def tensorflow_fault(machine: Machine, seen: framework.Framework) -> Finding | None:
    """TensorFlow cannot even use the CPU."""
    failure, build, gpu = seen.failure, machine.build, machine.gpu_present
    if seen.computes or failure is None:
        return None
    if not build.folder and not seen.version:
        evidence = f"{sys.executable} finds no tensorflow package."
        fix = _reinstall(build, "Activate the environment that has it, or install it:", gpu)
        fix += "\nThe slim installation only runs exports. To train, replace it: run `pip install .` in the checkout."
        return problem("tensorflow-missing", "TensorFlow is not installed.", evidence, fix)
    if failure.hung:
        fix = _reinstall(build, "On a slow disk, try again with --timeout 120. Otherwise install it again:", gpu)
        return problem("tensorflow-hangs", "TensorFlow hangs.", str(failure), fix)
    fix = _reinstall(build, "Install it again, best in a new virtual environment:", gpu)
    if "SIGILL" in failure.how or "AVX" in failure.how:
        fix = "TensorFlow needs a CPU with AVX. In a virtual machine, pass the host's CPU type through."
    elif "SIGKILL" in failure.how:
        fix = "The system most likely ran out of memory. Free some, or raise the container's limit."
    return problem("tensorflow-crashes", "TensorFlow crashes.", str(failure), fix)


def unsupported_version(machine: Machine, seen: framework.Framework) -> Finding | None:
    if not seen.computes or (seen.version.startswith("2.22.") and seen.keras_version.startswith("3.")):
        return None
    return warning(
        "tensorflow-version",
        "This project is made for TensorFlow 2.22 and Keras 3.",
        f"TensorFlow is {seen.version} and Keras is {seen.keras_version}.",
        _reinstall(machine.build, "Install that version:", machine.gpu_present),
    )


def unexplained(machine: Machine, log: str = "") -> Finding:
    """Every link holds, yet TensorFlow lists no GPU."""
    clues = [line.partition("] ")[2] or line for line in log.splitlines() if _LOG_CLUES.search(line)]
    said = f' TensorFlow logs "{clues[0][:300]}".' if clues else ""
    return problem(
        "tensorflow-sees-no-gpu",
        "The driver and the CUDA libraries work, but TensorFlow lists no GPU.",
        f"{machine.cuda}{said}",
        fixes.steps(
            "See TensorFlow's own reason with:",
            f"TF_CPP_MIN_LOG_LEVEL=0 TF_CPP_MAX_VLOG_LEVEL=1 {shlex.quote(sys.executable)} -c "
            "'import tensorflow as tf; tf.config.list_physical_devices()'",
        ),
    )


def io_fault(seen: framework.Framework) -> Finding | None:
    error = str(seen.failure) if seen.failure and seen.failure.stage == framework.TRYING_IO else seen.io_error
    if not error:
        return None
    command = fixes.pip("install", "--force-reinstall", "--no-deps", "tensorflow-io==0.37.1")
    cause = "tensorflow-io does not work, so --trim_silence cannot be used. Nothing else needs it."
    return warning("tensorflow-io-broken", cause, error, fixes.steps("Install it again:", command))
