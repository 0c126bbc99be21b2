"""Cards that CUDA offers: will each train, at full speed, and together with the others."""

import dataclasses
import os
from collections.abc import Iterator, Sequence

from deepspeech_tf.tools.doctor.finding import Finding, Severity, dotted, note, problem, size, warning
from deepspeech_tf.tools.doctor.machine import Machine
from deepspeech_tf.tools.doctor.probes import cuda
from deepspeech_tf.tools.doctor.probes.cuda import CudaCard
from deepspeech_tf.tools.doctor.probes.host import Host
from deepspeech_tf.tools.doctor.probes.nvml import NvmlCard
from deepspeech_tf.tools.doctor.rules import fixes, software, visibility

FIRST_CUDNN_WITHOUT_PASCAL = (9, 11)
TURING = (7, 5)
VOLTA = (7, 0)
# Of the generations after its own, TensorFlow 2.22's run-time compiler knows only this one: not 10.0, 10.3 or 12.1.
RTX_50 = (12, 0)
NO_ROOM_BYTES = 400 * 2**20  # a CUDA context with cuDNN and cuBLAS needs about this much
HELD_SHARE = 0.15  # a desktop's few hundred MiB matter on a 3 GB card, and not on an 8 GB one

_SLOW_SETTINGS = {
    "CUDA_LAUNCH_BLOCKING": "makes the CPU wait for every GPU operation",
    "CUDA_CACHE_DISABLE": "makes every start compile its kernels again",
    "CUDA_FORCE_PTX_JIT": "makes the driver compile kernels that TensorFlow already has",
}
_SMALL_SHARED_MEMORY_BYTES = 256 * 2**20  # Docker gives 64 MiB


def in_use(machine: Machine, chosen: Sequence[int] = ()) -> dict[int, CudaCard]:
    """By TensorFlow's numbers: the `chosen` cards, or else all that can train. If none can, all."""
    listed = dict(enumerate(cuda.listed_by_tensorflow(machine.cuda.cards, machine.host.variables)))
    if chosen:
        return {number: card for number, card in listed.items() if number in chosen}
    faults = {number: _fault(machine, card) for number, card in listed.items()}
    return {
        number: listed[number] for number, fault in faults.items() if not fault or fault.severity != "error"
    } or listed


def findings(machine: Machine, chosen: Sequence[int] = ()) -> list[Finding]:
    """A fault is an error on a card in use, and a warning on one that is left out because of it."""
    offered, variables = machine.cuda.cards, machine.host.variables
    listed, used = cuda.listed_by_tensorflow(offered, variables), in_use(machine, chosen).values()
    found: list[Finding | None] = []
    for card in offered:
        if card not in listed:
            found.append(_skipped(card, cuda.min_cores(offered, variables), "warning" if listed else "error"))
        elif card in used:
            found += [fault] if (fault := _fault(machine, card)) else _slowdowns(machine, card)
        elif not chosen and (fault := _fault(machine, card)):
            found.append(dataclasses.replace(fault, severity="warning", cause=f"{fault.cause} It is left out."))
    found += [software.cudnn_for_other_cuda(machine), software.compiler_missing(machine)]
    found += [visibility.list_cut_short(machine), *_settings(machine)]
    return [finding for finding in found if finding]


def _skipped(card: CudaCard, needed: int, severity: Severity) -> Finding:
    return Finding(
        "small-card-skipped",
        severity,
        f"TensorFlow skips {card} as too small.",
        f"It has {card.multiprocessors} multiprocessors, and TensorFlow asks for {needed}.",
        fixes.steps("To use it anyway:", f"export {cuda.MIN_CORES_VARIABLE}={card.multiprocessors}"),
    )


def _fault(machine: Machine, card: CudaCard) -> Finding | None:
    """What stops this card from training at all."""
    oldest, newest = min(machine.build.capabilities), max(machine.build.capabilities)
    cudnn, state = machine.libraries.cudnn, machine.nvml.card(card.uuid)
    capability = f"Its compute capability is {dotted(card.capability)}"
    if card.capability < oldest:
        evidence = f"{capability}, and TensorFlow is built for {dotted(oldest)} and later."
        fix = "Use a GTX 10 card or newer, or train with --device cpu."
        return problem("card-too-old", f"{card} is too old for this TensorFlow.", evidence, fix)
    if card.capability[0] > newest[0] and card.capability != RTX_50:
        return problem(
            "no-kernels-for-card",
            f"{card} is too new for this TensorFlow, which would crash at its first operation.",
            f"{capability}, and TensorFlow can compile only for {dotted(RTX_50)} and for up to {dotted(newest)}.",
            "Use another card, such as an H100 or one of the RTX series, or train with --device cpu.",
        )
    # For its newest generation the wheel holds only PTX, which the driver compiles and must be new enough to read.
    served, needed = machine.cuda.version, machine.build.cuda[:2]
    if card.capability >= newest and served and served < needed:
        return problem(
            "driver-too-old",
            f"The NVIDIA driver is too old to run this TensorFlow on {card}.",
            f"{capability}, for which the driver must compile kernels of CUDA {dotted(needed)}. "
            f"Driver {machine.driver_version} serves CUDA up to {dotted(served)}.",
            fixes.install_driver(machine.host, "555 or later"),
        )
    if cudnn and card.capability < TURING and cudnn.version >= FIRST_CUDNN_WITHOUT_PASCAL:
        return problem(
            "cudnn-too-new",
            f"The installed cuDNN no longer supports {card}, so every LSTM and convolution would fail.",
            f"{capability}. {cudnn.path} is {dotted(cudnn.version)}, and cuDNN needs 7.5 since 9.11.",
            software.replace_cudnn(machine.host, cudnn),
        )
    if card.compute_mode == cuda.MODE_PROHIBITED:
        command = f"sudo nvidia-smi --id=GPU-{card.uuid} --compute-mode=DEFAULT"
        fix = fixes.steps("Allow it:", command)
        return problem("compute-prohibited", f"{card} may not compute.", "Its mode is Prohibited.", fix)
    if state is None or state.free_bytes is None or _held_by_us(state):
        return None
    # The MPS server holds an exclusive card on behalf of all its clients.
    rivals = [holder for holder in state.holders if not holder.name.startswith("nvidia-cuda-mps")]
    if card.compute_mode == cuda.MODE_EXCLUSIVE and rivals:
        cause = f"{card} takes one process at a time, and may be taken."
        return warning("card-taken", cause, memory_use(state), "Wait for it to end, or leave it out with --gpus.")
    if state.free_bytes < NO_ROOM_BYTES:
        fix = "Close those programs, or wait for them."
        return problem("memory-held", f"Other programs fill {card}.", memory_use(state), fix)
    return None


def _held_by_us(state: NvmlCard) -> int:
    return sum(holder.used_bytes or 0 for holder in state.holders if holder.pid == os.getpid())


def memory_use(state: NvmlCard) -> str:
    """Free memory, and who holds the rest."""
    if state.total_bytes is None or state.free_bytes is None:
        return "Its memory cannot be read."
    holders = [f"{each}{f' {size(each.used_bytes)}' if each.used_bytes else ''}" for each in state.holders]
    text = f"{size(state.free_bytes)} of {size(state.total_bytes)} free."
    if holders:
        more = f" and {len(holders) - 5} more" if len(holders) > 5 else ""
        return f"{text} Held by {', '.join(holders[:5])}{more}."
    if (state.used_bytes or 0) > state.total_bytes * HELD_SHARE:
        return f"{text} The holders are not visible from here; nvidia-smi on the host lists them."
    return text


def _slowdowns(machine: Machine, card: CudaCard) -> Iterator[Finding]:
    state, newest = machine.nvml.card(card.uuid), max(machine.build.capabilities)
    if card.capability[0] > newest[0]:
        yield warning(
            "kernels-compiled-at-start",
            f"{card} is newer than this TensorFlow, so the first start compiles for up to 30 minutes.",
            f"Its compute capability is {dotted(card.capability)}; the newest built in is {dotted(newest)}.",
            fixes.steps(
                "Make room to keep them (in a container, also point CUDA_CACHE_PATH at a volume):",
                "export CUDA_CACHE_MAXSIZE=4294967296",
            ),
        )
    if card.capability < VOLTA:
        yield note(
            "no-tensor-cores",
            f"{card} has no tensor cores, so mixed precision will not speed it up.",
            f"Its compute capability is {dotted(card.capability)}, and tensor cores came with 7.0.",
            "Train in float32, the default.",
        )
    if state is None:
        return
    if state.total_bytes and (state.used_bytes or 0) - _held_by_us(state) > state.total_bytes * HELD_SHARE:
        fix = "Close those programs, or lower --train_batch_size if memory runs out."
        yield warning("memory-held", f"Other programs hold memory on {card}.", memory_use(state), fix)
    if state.throttling:
        heat = f", at {state.temperature_c} °C" if state.temperature_c else ""
        clocks = f"It runs at {state.clock_mhz} of {state.max_clock_mhz} MHz{heat}."
        fix = "Check its fans, airflow and power supply."
        if state.throttling == ("clocks set low",):
            fix = fixes.steps("Restore its clocks:", "sudo nvidia-smi -rac; sudo nvidia-smi -rgc")
        cause = f"{card} is slowed down: {', '.join(state.throttling)}."
        yield warning("throttled", cause, clocks if state.clock_mhz else "NVML says so.", fix)


def _settings(machine: Machine) -> Iterator[Finding]:
    host = machine.host
    for name, effect in _SLOW_SETTINGS.items():
        if host.variables.get(name) == "1":
            fix = fixes.steps("Unset it:", f"unset {name}")
            yield warning("slow-setting", f"{name} {effect}.", f"{name}=1.", fix)
    flags = host.variables.get("TF_XLA_FLAGS", "")
    if any(f"--tf_xla_auto_jit={level}" in flags for level in ("1", "2", "fusible")):
        cause = "TF_XLA_FLAGS makes TensorFlow compile again for every new clip length."
        fix = fixes.steps("Unset it:", "unset TF_XLA_FLAGS")
        yield warning("slow-setting", cause, f"TF_XLA_FLAGS={flags}.", fix)
    if host.cpu_quota is not None and host.cpu_quota < 2:
        yield warning(
            "cpu-quota",
            "A CPU quota may leave the GPU waiting for its input.",
            f"This process may use {host.cpu_quota:g} CPU cores.",
            "Raise the limit to 4 or so (Docker: --cpus 4).",
        )


def of_several(machine: Machine, used: Sequence[CudaCard], with_others: bool) -> Iterator[Finding]:
    """What hinders only GPUs that work together: the `used` ones, and `with_others` those of other processes."""
    host, offered = machine.host, len(machine.cuda.cards)
    instances = sum(card.mig_instances or 0 for card in machine.nvml.cards)
    if instances > offered and "CUDA_VISIBLE_DEVICES" not in host.variables:
        yield warning(
            "mig-instances-unused",
            "Not every MIG instance can be used by one process.",
            f"NVML lists {instances} instances, and CUDA offers {offered}.",
            "Use one larger instance, or a whole card.",
        )
    if len(used) < 2 and not with_others:
        return
    if error := machine.libraries.nccl_error:
        fix = fixes.steps("Install it:", fixes.pip("install", "nvidia-nccl-cu12"))
        yield warning("nccl-missing", "NCCL, which joins the GPUs, does not load.", f"{error}.", fix)
    if host.shared_memory_bytes is not None and host.shared_memory_bytes < _SMALL_SHARED_MEMORY_BYTES:
        evidence = f"/dev/shm has {size(host.shared_memory_bytes)} free."
        yield warning(
            "shared-memory-small", "NCCL may run out of shared memory.", evidence, fixes.more_shared_memory(host)
        )
    if not _names_an_interface(host):
        yield warning(
            "nccl-interface",
            "NCCL_SOCKET_IFNAME names no network interface of this machine, so NCCL cannot start.",
            f"NCCL_SOCKET_IFNAME={host.variables['NCCL_SOCKET_IFNAME']}. There are: {', '.join(host.interfaces)}.",
            "Name the one that reaches the other machines, or unset it.",
        )
    if len({card.name for card in used}) > 1:
        yield warning(
            "cards-differ",
            "The GPUs are not alike, so the slowest sets the pace and the smallest the batch size.",
            f"{', '.join(map(str, used))}.",
            "If one is much the weaker, leave it out with --gpus.",
        )


def _names_an_interface(host: Host) -> bool:
    """The variable lists prefixes, or whole names after "=". After "^" it lists those to avoid."""
    typed = host.variables.get("NCCL_SOCKET_IFNAME", "")
    if not typed or typed.startswith("^") or not host.interfaces:
        return True
    names = tuple(typed.removeprefix("=").split(","))
    return any(each in names if typed.startswith("=") else each.startswith(names) for each in host.interfaces)
