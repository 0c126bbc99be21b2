"""What gets in the way only when several GPUs work together."""

from collections.abc import Iterator, Sequence

from deepspeech_tf.tools.doctor.finding import Finding, size
from deepspeech_tf.tools.doctor.machine import Machine
from deepspeech_tf.tools.doctor.probes.all_reduce import AllReduce
from deepspeech_tf.tools.doctor.probes.cuda import CudaCard
from deepspeech_tf.tools.doctor.probes.host import Host
from deepspeech_tf.tools.doctor.rules import fixes

_SMALL_SHARED_MEMORY_BYTES = 256 * 2**20  # Docker gives 64 MiB
_SLOW_BYTES_PER_S = 1e9  # a tenth of what PCIe 3 carries
_ONE_CARD = "Until then, train on one card with --gpus 0."


def findings(machine: Machine, used: Sequence[CudaCard], with_others: bool) -> Iterator[Finding]:
    """`used` are the cards that training takes, `with_others` if other processes take more."""
    host, offered = machine.host, len(machine.cuda.cards)
    instances = sum(card.mig_instances or 0 for card in machine.nvml.cards)
    if instances > offered and "CUDA_VISIBLE_DEVICES" not in host.variables:
        yield Finding(
            "mig-instances-unused",
            "warning",
            "Not every MIG instance can be used by one process.",
            f"NVML lists {instances} instances, and CUDA offers {offered}.",
            "Use one larger instance, or a whole card.",
        )
    if len(used) < 2 and not with_others:
        return
    nccl = machine.libraries.nccl
    if nccl and nccl.error:
        fix = fixes.steps("Install it:", fixes.pip("install", "nvidia-nccl-cu12"))
        yield Finding("nccl-missing", "warning", "NCCL, which joins the GPUs, does not load.", f"{nccl.error}.", fix)
    if host.shared_memory_bytes is not None and host.shared_memory_bytes < _SMALL_SHARED_MEMORY_BYTES:
        evidence = f"/dev/shm has {size(host.shared_memory_bytes)} free."
        yield Finding(
            "shared-memory-small", "warning", "NCCL may run out of shared memory.", evidence, _more_room(host)
        )
    if not _names_an_interface(host):
        yield Finding(
            "nccl-interface",
            "warning",
            "NCCL_SOCKET_IFNAME names no network interface of this machine, so NCCL cannot start.",
            f"NCCL_SOCKET_IFNAME={host.variables['NCCL_SOCKET_IFNAME']}. There are: {', '.join(host.interfaces)}.",
            "Name the one that reaches the other machines, or unset it.",
        )
    if len({card.name for card in used}) > 1:
        yield Finding(
            "cards-differ",
            "warning",
            "The GPUs are not alike, so the slowest sets the pace and the smallest the batch size.",
            f"{', '.join(map(str, used))}.",
            "If one is much the weaker, leave it out with --gpus.",
        )


def _more_room(host: Host) -> str:
    if host.container:
        return "Start the container with --shm-size=1g --ulimit memlock=-1."
    return fixes.steps("Free some of it, or enlarge it:", "sudo mount -o remount,size=1G /dev/shm")


def _names_an_interface(host: Host) -> bool:
    """The variable lists prefixes, or whole names after "=". After "^" it lists those to avoid."""
    typed = host.variables.get("NCCL_SOCKET_IFNAME", "")
    if not typed or typed.startswith("^") or not host.interfaces:
        return True
    names = tuple(typed.removeprefix("=").split(","))
    return any(each in names if typed.startswith("=") else each.startswith(names) for each in host.interfaces)


def of_all_reduce(tried: AllReduce, host: Host) -> Iterator[Finding]:
    """One card can still train, but the default is all, so a failure is an error."""
    devices, evidence = " and ".join(tried.devices), str(tried.failure)
    if tried.failure and tried.failure.hung:
        fix = fixes.steps(
            "Direct copies between cards often hang in a virtual machine, or with ACS or the IOMMU on. Try:",
            "export NCCL_P2P_DISABLE=1",
        )
        yield Finding("all-reduce-hangs", "error", f"{devices} hang when joined.", evidence, f"{fix}\n{_ONE_CARD}")
    elif tried.failure and ("SIGBUS" in evidence or "/dev/shm/nccl" in tried.log):
        yield Finding("shared-memory-small", "error", "NCCL has run out of shared memory.", evidence, _more_room(host))
    elif tried.failure or not tried.correct:
        warnings = [line.partition("NCCL WARN ")[2] for line in tried.log.splitlines() if "NCCL WARN " in line]
        evidence = evidence if tried.failure else "The all-reduce gave a wrong sum."
        evidence += f' NCCL logged "{warnings[0][:300]}".' if warnings else ""
        fix = fixes.steps("Try without direct copies between the cards:", "export NCCL_P2P_DISABLE=1")
        yield Finding("all-reduce-fails", "error", f"{devices} cannot work together.", evidence, f"{fix}\n{_ONE_CARD}")
    elif not tried.with_nccl:
        fix = fixes.steps("Install the CUDA packages again:", fixes.pip("install", *fixes.GPU_PACKAGES))
        yield Finding("nccl-unused", "warning", "The GPUs are joined without NCCL.", "The graph has no NCCL op.", fix)
    elif tried.bytes_per_second < _SLOW_BYTES_PER_S:
        yield Finding(
            "all-reduce-slow",
            "warning",
            "The link between the GPUs is slow, so more of them may not train faster.",
            f"Summing {size(tried.size_bytes)} takes {tried.seconds * 1e3:.0f} ms.",
            'See the links with "nvidia-smi topo -m": a x1 riser is a common cause. --gradient_accumulation 4 sums '
            "a quarter as often.",
        )
