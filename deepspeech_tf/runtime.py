"""The startup check: which device the work runs on, said aloud, with no silent fallback."""

from dataclasses import dataclass
from typing import Any

from deepspeech_tf.backend import tf
from deepspeech_tf.config.schema import DeviceOptions
from deepspeech_tf.console import count, log, native_noise_hidden
from deepspeech_tf.doctor import startup
from deepspeech_tf.errors import UserError
from deepspeech_tf.machine import cpu_name, usable_cores

PRECISION = "float32"


@dataclass(frozen=True)
class Runtime:
    strategy: Any  # a tf.distribute.Strategy
    visible: tuple[str, ...]
    used: tuple[str, ...]
    on_gpu: bool
    warning: str = ""  # about a fallback; worth repeating when the run ends

    @property
    def lstm_kernel(self) -> str:
        return "cuDNN" if self.on_gpu else "tuned CPU"

    def __str__(self) -> str:
        tf32 = " (products in TF32 on RTX 30, A100 and newer cards)" if self.on_gpu else ""
        return f"{', '.join(self.used)} with the {self.lstm_kernel} LSTM kernel, in {PRECISION}{tf32}"


def _describe(device: Any) -> str:
    name = device.name.removeprefix("/physical_device:")
    if device.device_type == "CPU":
        return f"{name} ({cpu_name()}, {count(usable_cores(), 'core')})"
    return f"{name} ({tf.config.experimental.get_device_details(device).get('device_name', 'unnamed')})"


def choose_device(options: DeviceOptions, gpu_listed: bool) -> tuple[bool, str]:
    """Whether to use the GPU, and a warning if falling back. Raises if the user forbade that."""
    if options.wanted == "cpu":
        return False, "--train_cudnn has no effect with --device cpu." if options.train_cudnn else ""
    if gpu_listed:
        findings = startup.gpu_findings()
        errors = [finding for finding in findings if finding.severity == "error"]
        if not errors:
            for finding in findings:
                (log.warning if finding.severity == "warning" else log.info)("%s", finding)
            return True, ""
        present, why = True, str(errors[0])
    else:
        no_gpu = startup.explain_no_gpu()
        present, why = no_gpu.present, no_gpu.message
    if options.wanted == "gpu" or (present and options.train_cudnn):
        flag = "--device gpu" if options.wanted == "gpu" else "--train_cudnn"
        raise UserError(f"{flag} needs a usable GPU, and there is none.\n{why}\nFor the CPU, pass --device cpu.")
    if present:
        return False, f"The NVIDIA GPU cannot be used, so this runs on the CPU, far slower. {why}"
    if "\n" in why:  # most likely nothing is wrong, so the evidence and the fix can wait
        why = f"{why.splitlines()[0]} `deepspeech-tf doctor` says more."
    if options.train_cudnn:
        return False, f"--train_cudnn was given, but with no GPU this runs on the CPU, without cuDNN. {why}"
    log.info("%s", why)
    return False, ""


def _configure(options: DeviceOptions, gpus: list[Any]) -> None:
    try:
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
        if options.inter_op_parallelism_threads:
            tf.config.threading.set_inter_op_parallelism_threads(options.inter_op_parallelism_threads)
        if options.intra_op_parallelism_threads:
            tf.config.threading.set_intra_op_parallelism_threads(options.intra_op_parallelism_threads)
    except RuntimeError:
        raise UserError(
            "TensorFlow has already started in this process with other devices, threads or GPU memory "
            "settings, which it cannot change. Call deepspeech_tf first, or in a new process."
        ) from None
    tf.debugging.set_log_device_placement(options.log_placement)


def start(options: DeviceOptions) -> Runtime:
    """Call this before any tensor or layer is made: TensorFlow fixes its devices then."""
    with native_noise_hidden():
        physical = tf.config.list_physical_devices()
        names = {device: _describe(device) for device in physical}
    log.info("Visible physical devices: %s.", ", ".join(names.values()))
    gpus = [device for device in physical if device.device_type == "GPU"]
    on_gpu, warning = choose_device(options, bool(gpus))
    _configure(options, gpus[:1] if on_gpu else [])
    with native_noise_hidden():
        strategy = tf.distribute.OneDeviceStrategy("/GPU:0" if on_gpu else "/CPU:0")
        tf.config.list_logical_devices()  # starts the devices
    used = names[gpus[0] if on_gpu else physical[0]]
    runtime = Runtime(strategy, tuple(names.values()), (used,), on_gpu, warning)
    log.info("Using %s.", runtime)
    if warning:
        log.warning("%s", warning)
    if on_gpu and len(gpus) > 1:
        log.warning("Only one of the %d GPUs is used. Choose which with CUDA_VISIBLE_DEVICES.", len(gpus))
    return runtime
