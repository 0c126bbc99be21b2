"""What the trials and the all-reduce show."""

from collections.abc import Iterator

from deepspeech_tf.tools.doctor.finding import Finding, problem, size, warning
from deepspeech_tf.tools.doctor.probes.host import Host
from deepspeech_tf.tools.doctor.probes.trials import AllReduce, Trial, Trials
from deepspeech_tf.tools.doctor.rules import fixes

# Ampere and later cards multiply float32 with a 10-bit mantissa (TF32), which costs about 0.001.
TOLERANCE = 0.01
_SLOW_BYTES_PER_S = 1e9  # a tenth of what PCIe 3 carries
_ONE_CARD = "Until then, train on one card with --gpus 0."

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
        fixes.steps("Close other programs that use the GPU. If there are none, install it again:", fixes.REINSTALL),
    ),
)


def findings(trials: Trials) -> Iterator[Finding]:
    device = trials.device
    wrong = [trial for trial in trials.done if trial.difference is None or trial.difference > TOLERANCE]
    if wrong:
        yield problem(
            "wrong-result",
            f"{device} computes wrong results.",
            " ".join(f"{trial.name}: {agreement(trial)}." for trial in wrong),
            fixes.steps("Undo any overclocking and reboot. Then install the CUDA packages again:", fixes.REINSTALL),
        )
    if trials.failure:
        yield _failure(trials)
    for trial in trials.done:
        if trial.name == "matrix product" and trial.seconds > trial.cpu_seconds:
            yield warning(
                "gpu-slower-than-cpu",
                f"{device} is slower than the CPU.",
                f"A matrix product takes {trial.seconds * 1e3:.1f} ms, and {trial.cpu_seconds * 1e3:.1f} ms "
                "on the CPU.",
                'See whether "nvidia-smi" shows another job on it, and plug a laptop in. If the card is just '
                "weak, train with --device cpu.",
            )
        expected = {"LSTM step": "CudnnRNNV3", "CTC loss": "CTCLossV2"}.get(trial.name, "")
        if trial.kernel != expected:
            yield warning(
                "slow-kernel",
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
        return problem("trial-hangs", f"Work on {trials.device} never ends.", evidence, fix)
    for clues, name, cause, fix in _KNOWN_FAILURES:
        if any(clue in evidence for clue in clues):
            return problem(name, cause, evidence, fix)
        for line in trials.log.splitlines():
            if any(clue in line for clue in clues):
                logged = line.partition("] ")[2] or line
                return problem(name, cause, f'{evidence} It logged "{logged[:300]}".', fix)
    fix = fixes.steps("Reboot. If that does not help, install the CUDA packages again:", fixes.REINSTALL)
    return problem("trial-fails", f"{trials.device} is listed, but fails at real work.", evidence, fix)


def of_all_reduce(tried: AllReduce, host: Host) -> Iterator[Finding]:
    """One card can still train, but the default is all, so a failure is an error."""
    devices, evidence = " and ".join(tried.devices), str(tried.failure)
    if tried.failure and tried.failure.hung:
        fix = fixes.steps(
            "Direct copies between cards often hang in a virtual machine, or with ACS or the IOMMU on. Try:",
            "export NCCL_P2P_DISABLE=1",
        )
        yield problem("all-reduce-hangs", f"{devices} hang when joined.", evidence, f"{fix}\n{_ONE_CARD}")
    elif tried.failure and ("SIGBUS" in evidence or "/dev/shm/nccl" in tried.log):
        yield problem(
            "shared-memory-small", "NCCL has run out of shared memory.", evidence, fixes.more_shared_memory(host)
        )
    elif tried.failure or not tried.correct:
        warnings = [line.partition("NCCL WARN ")[2] for line in tried.log.splitlines() if "NCCL WARN " in line]
        evidence = evidence if tried.failure else "The all-reduce gave a wrong sum."
        evidence += f' NCCL logged "{warnings[0][:300]}".' if warnings else ""
        fix = fixes.steps("Try without direct copies between the cards:", "export NCCL_P2P_DISABLE=1")
        yield problem("all-reduce-fails", f"{devices} cannot work together.", evidence, f"{fix}\n{_ONE_CARD}")
    elif not tried.with_nccl:
        fix = fixes.steps("Install the CUDA packages again:", fixes.INSTALL_FOR_GPU)
        yield warning("nccl-unused", "The GPUs are joined without NCCL.", "The graph has no NCCL op.", fix)
    elif tried.bytes_per_second < _SLOW_BYTES_PER_S:
        yield warning(
            "all-reduce-slow",
            "The link between the GPUs is slow, so more of them may not train faster.",
            f"Summing {size(tried.size_bytes)} takes {tried.seconds * 1e3:.0f} ms.",
            'See the links with "nvidia-smi topo -m": a x1 riser is a common cause. --gradient_accumulation 4 sums '
            "a quarter as often.",
        )
