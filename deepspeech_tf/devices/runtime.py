"""The startup check: choose the devices to work on, announce them, and never fall back to the CPU in silence."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from deepspeech_tf import stalls
from deepspeech_tf.backend import tf
from deepspeech_tf.config.devices import DeviceOptions, choose_gpus
from deepspeech_tf.console import count, log, native_noise_hidden
from deepspeech_tf.devices.machine import cpu_has_bfloat16, cpu_name, usable_cores
from deepspeech_tf.devices.precision import Hardware, choose_precision
from deepspeech_tf.errors import UserError
from deepspeech_tf.models.family import Family
from deepspeech_tf.tools.doctor import startup

R = TypeVar("R")
Connect = Callable[[Sequence[int]], Any]  # the cards in use, if any -> a strategy


@dataclass(frozen=True)
class Runtime:
    strategy: Any  # a tf.distribute.Strategy
    options: DeviceOptions
    visible: tuple[str, ...]
    used: tuple[str, ...]
    hardware: Hardware
    gpu_indices: tuple[int, ...] = ()  # TensorFlow's, of the cards in use
    warning: str = ""  # about a fallback; worth repeating when the run ends
    first_replica: int = 0  # of this process, among all that are in step
    neighbours: int = 1  # processes that compute on this machine, this one included

    @property
    def on_gpu(self) -> bool:
        return bool(self.gpu_indices)

    @property
    def lstm_kernel(self) -> str:
        return kernel_name(self.on_gpu)

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync

    @property
    def local_replicas(self) -> range:
        """The numbers of the replicas that this process feeds."""
        return range(self.first_replica, self.first_replica + len(self.strategy.extended.worker_devices))

    @property
    def input_devices(self) -> list[str | None]:
        """Where each local replica's batches must be copied to, if anywhere."""
        return [device if self.on_gpu else None for device in self.strategy.extended.worker_devices]

    def precision_for(self, family: Family) -> str:
        """Choose and announce the precision, with a warning if the flags asked for another."""
        precision, warning = choose_precision(self.options, self.hardware, bool(family.recurrent_kind))
        detail = ""
        if precision == "float16":
            detail = ", with loss scaling when training"
        elif self.options.precision == "int8":
            detail = ", but in 8 bits where training stores the outputs of an encoder's frozen layers"
        elif precision == "float32" and self.on_gpu:
            detail = " (products in TF32 on RTX 30, A100 and newer cards)"
        kernel = f", with the {self.lstm_kernel} {family.recurrent_kind} kernel" if family.recurrent_kind else ""
        log.info("Computing in %s%s%s.", precision, detail, kernel)
        if warning:
            log.warning("%s", warning)
        return precision

    def hang_named(self) -> contextlib.AbstractContextManager[None]:
        """An all-reduce between this process's GPUs can hang with no message."""
        if len(self.gpu_indices) < 2:
            return contextlib.nullcontext()
        advice = "Unless they are compiling kernels, run `deepspeech-tf doctor`, which tries their all-reduce."
        return stalls.named("waiting for a step on several GPUs", advice)

    def __str__(self) -> str:
        return ", ".join(self.used)


def kernel_name(on_gpu: bool) -> str:
    return "cuDNN" if on_gpu else "tuned CPU"


def on_replicas(strategy: Any, function: Callable[[Any], R], arguments: Sequence[Any]) -> Sequence[R]:
    """Run `function` on each replica of this process, with its own of `arguments`."""
    remaining = iter(arguments)
    spread = strategy.experimental_distribute_values_from_function(lambda _: next(remaining))
    return strategy.experimental_local_results(strategy.run(function, (spread,)))


def _describe(device: Any) -> str:
    name = device.name.removeprefix("/physical_device:")
    if device.device_type == "CPU":
        return f"{name} ({cpu_name()}, {count(usable_cores(), 'core')})"
    return f"{name} ({tf.config.experimental.get_device_details(device).get('device_name', 'unnamed')})"


def choose_cards(options: DeviceOptions, listed: int, with_others: bool = False) -> tuple[list[int], str]:
    """Which of the `listed` GPUs to use, and a warning if falling back. Raises if the user forbade that."""
    if options.wanted == "cpu":
        return [], "--train_cudnn has no effect with --device cpu." if options.train_cudnn else ""
    if listed:
        wanted = choose_gpus(options.gpus, listed)
        usable, findings = startup.review_gpus(wanted if options.gpus else (), with_others)
        errors = [finding for finding in findings if finding.severity == "error"]
        if not errors:
            for finding in findings:
                (log.warning if finding.severity == "warning" else log.info)("%s", finding)
            return [number for number in wanted if number in usable] or wanted, ""
        present, why = True, str(errors[0])
    else:
        no_gpu = startup.explain_no_gpu()
        present, why = no_gpu.present, no_gpu.message
    if options.wanted == "gpu" or options.gpus or (present and options.train_cudnn):
        flag = "--device gpu" if options.wanted == "gpu" else "--gpus" if options.gpus else "--train_cudnn"
        raise UserError(f"{flag} needs a usable GPU, and there is none.\n{why}\nFor the CPU, pass --device cpu.")
    if present:
        return [], f"The NVIDIA GPU cannot be used, so this runs on the CPU, far slower. {why}"
    if "\n" in why:  # most likely nothing is wrong, so the evidence and the fix can wait
        why = f"{why.splitlines()[0]} `deepspeech-tf doctor` says more."
    if options.train_cudnn:
        return [], f"--train_cudnn was given, but with no GPU this runs on the CPU, without cuDNN. {why}"
    log.info("%s", why)
    return [], ""


def _configure(options: DeviceOptions, gpus: list[Any], cpu: Any, cpu_replicas: int) -> None:
    try:
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            if options.memory_limit_gb:
                limit = tf.config.LogicalDeviceConfiguration(memory_limit=options.memory_limit_gb * 1024)
                tf.config.set_logical_device_configuration(gpu, [limit])
            else:
                tf.config.experimental.set_memory_growth(gpu, True)
        if cpu_replicas > len(tf.config.get_logical_device_configuration(cpu) or [cpu]):
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * cpu_replicas)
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


def local_strategy(kind: str, devices: int) -> Any:
    if devices == 1:
        return tf.distribute.OneDeviceStrategy(f"/{kind}:0")
    # NCCL, the default, exists only for GPUs under Linux.
    reduction = None if kind == "GPU" and sys.platform == "linux" else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy([f"/{kind}:{index}" for index in range(devices)], reduction)


def start(options: DeviceOptions, one_device: bool = False, connect: Connect | None = None) -> Runtime:
    """Call this before any tensor or layer is made: TensorFlow fixes its devices then.

    A member of a cluster makes its strategy in `connect`.
    """
    with native_noise_hidden():
        physical = tf.config.list_physical_devices()
        names = {device: _describe(device) for device in physical}
    log.info("Visible physical devices: %s.", ", ".join(names.values()))
    cpu, visible_gpus = physical[0], [device for device in physical if device.device_type == "GPU"]
    indices, warning = choose_cards(options, len(visible_gpus), with_others=bool(connect))
    if one_device:
        indices = indices[:1]
    gpus, on_gpu = [visible_gpus[index] for index in indices], bool(indices)
    cpu_replicas = 1 if on_gpu or one_device else options.cpu_replicas
    _configure(options, gpus, cpu, cpu_replicas)
    strategy = connect(indices) if connect else None
    with native_noise_hidden():
        strategy = strategy or local_strategy("GPU" if on_gpu else "CPU", len(gpus) or cpu_replicas)
        tf.config.list_logical_devices()  # starts the devices
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
    hardware = Hardware([each.get("compute_capability", (0, 0)) for each in details], cpu_has_bfloat16())
    used = tuple(names[device] for device in gpus or [cpu])
    runtime = Runtime(strategy, options, tuple(names.values()), used, hardware, tuple(indices), warning)
    log.info("Using %s%s.", runtime, f", as {runtime.replicas} replicas in step" if runtime.replicas > 1 else "")
    if warning:
        log.warning("%s", warning)
    if options.gpus and not on_gpu:
        log.warning("--gpus has no effect, since this runs on the CPU.")
    if options.cpu_replicas > cpu_replicas:
        log.warning("--cpu_replicas has no effect %s.", "on a GPU: add --device cpu" if on_gpu else "on this command")
    return runtime
