"""What the trials on a GPU show."""

from collections.abc import Iterator

from deepspeech_tf.tools.doctor.finding import Finding
from deepspeech_tf.tools.doctor.probes.trials import Trial, Trials
from deepspeech_tf.tools.doctor.rules import fixes

# Ampere and later cards multiply float32 with a 10-bit mantissa (TF32), which costs about 0.001.
TOLERANCE = 0.01

_REINSTALL = fixes.pip("install", "--force-reinstall", *fixes.GPU_PACKAGES)
# Words in TensorFlow's error or log -> id, cause and fix. The first match wins.
_KNOWN_FAILURES = (
    (
        ("Loaded runtime CuDNN library",),
        "cudnn-too-old",
        "TensorFlow refuses the cuDNN that it found.",
        fixes.steps("Use cuDNN 9.10:", fixes.pip("install", fixes.CUDNN_PIN)),
    ),
    (
        ("libdevice not found", "No PTX compilation provider"),
        "cuda-compiler-missing",
        "TensorFlow lacks the compiler for some of its kernels.",
        fixes.steps("Install it:", fixes.pip("install", "nvidia-cuda-nvcc-cu12")),
    ),
    (
        (
            "INVALID_PTX",
            "UNSUPPORTED_PTX",
            "kernel image is invalid",
            "no kernel image",
            "NO_BINARY_FOR_GPU",
            "CUDA_ERROR_INVALID_HANDLE",
            "does not support target",
        ),
        "no-kernels-for-card",
        "This TensorFlow has no kernels that run on the card.",
        "Update the NVIDIA driver, which compiles them for new cards. Failing that, use another card.",
    ),
    (
        ("ResourceExhausted", "OUT_OF_MEMORY", "out of memory", "ALLOC_FAILED"),
        "memory-held",
        "The GPU has too little free memory even for a small trial.",
        'Close the programs that "nvidia-smi" lists, or wait for them.',
    ),
    (
        ("DEVICE_UNAVAILABLE", "busy or unavailable"),
        "card-taken",
        "The GPU takes one process at a time, and is taken.",
        "Wait for that process, or choose another card with CUDA_VISIBLE_DEVICES.",
    ),
    (
        ("Could not create cudnn handle", "DNN library initialization failed"),
        "cudnn-fails",
        "cuDNN does not start.",
        fixes.steps("Close other programs that use the GPU. If there are none, install it again:", _REINSTALL),
    ),
)


def findings(trials: Trials) -> Iterator[Finding]:
    device = trials.device
    wrong = [trial for trial in trials.done if trial.difference is None or trial.difference > TOLERANCE]
    if wrong:
        yield Finding(
            "wrong-result",
            "error",
            f"{device} computes wrong results.",
            " ".join(f"{trial.name}: {agreement(trial)}." for trial in wrong),
            fixes.steps("Undo any overclocking and reboot. Then install the CUDA packages again:", _REINSTALL),
        )
    if trials.failure:
        yield _failure(trials)
    for trial in trials.done:
        if trial.name == "matrix product" and trial.seconds > trial.cpu_seconds:
            yield Finding(
                "gpu-slower-than-cpu",
                "warning",
                f"{device} is slower than the CPU.",
                f"A matrix product takes {trial.seconds * 1e3:.1f} ms, and {trial.cpu_seconds * 1e3:.1f} ms "
                "on the CPU.",
                'See whether "nvidia-smi" shows another job on it, and plug a laptop in. If the card is just '
                "weak, train with --device cpu.",
            )
        expected = {"LSTM step": "CudnnRNNV3", "CTC loss": "CTCLossV2"}.get(trial.name, "")
        if trial.kernel != expected:
            yield Finding(
                "slow-kernel",
                "warning",
                f"The {trial.name} does not use its fast kernel on {device}.",
                f"Its graph has no {expected} operation.",
                fixes.steps("Use the supported versions:", fixes.pip("install", *fixes.GPU_PACKAGES, "keras<4")),
            )


def agreement(trial: Trial) -> str:
    return "not finite" if trial.difference is None else f"differs from the CPU by {trial.difference:.1e}"


def _failure(trials: Trials) -> Finding:
    evidence = str(trials.failure)
    if trials.failure and trials.failure.hung:
        fix = 'Reboot; "sudo dmesg | grep Xid" shows its faults. If it was compiling, raise --timeout.'
        return Finding("trial-hangs", "error", f"Work on {trials.device} never ends.", evidence, fix)
    for clues, name, cause, fix in _KNOWN_FAILURES:
        if any(clue in evidence for clue in clues):
            return Finding(name, "error", cause, evidence, fix)
        for line in trials.log.splitlines():
            if any(clue in line for clue in clues):
                logged = line.partition("] ")[2] or line
                return Finding(name, "error", cause, f'{evidence} It logged "{logged[:300]}".', fix)
    fix = fixes.steps("Reboot. If that does not help, install the CUDA packages again:", _REINSTALL)
    return Finding("trial-fails", "error", f"{trials.device} is listed, but fails at real work.", evidence, fix)
