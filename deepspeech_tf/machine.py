"""The processor and memory of this machine."""

import contextlib
import ctypes
import os
import platform
import sys
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores that this process may use, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups 2 and 1
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or the quota is "max"
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
            if quota > 0:
                return max(1, min(cores, round(quota / period)))
    return cores


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def total_memory_bytes() -> int | None:
    """The machine's memory, or its container's limit if that is lower."""
    if sys.platform == "win32":
        return None
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return total


def _kernel_figure(path: str, name: str) -> int | None:
    """From one of Linux's "name: number [kB]" tables, in bytes."""
    with contextlib.suppress(OSError):
        for words in map(str.split, Path(path).read_text().splitlines()):
            if words and words[0].rstrip(":") == name:
                return int(words[1]) * (1024 if words[-1] == "kB" else 1)
    return None


def resident_bytes() -> int | None:
    return _kernel_figure("/proc/self/status", "VmRSS")


def available_memory_bytes() -> int | None:
    """What this process could take on top of what it has, within its container's limit."""
    free, total = _kernel_figure("/proc/meminfo", "MemAvailable"), total_memory_bytes()
    if free is None or total is None:
        return None
    return min(free, total - (_kernel_figure("/sys/fs/cgroup/memory.stat", "anon") or 0))


def peak_memory_bytes() -> int | None:
    """The most that this process has held, since it began or since `forget_peak_memory`."""
    if (peak := _kernel_figure("/proc/self/status", "VmHWM")) or sys.platform == "win32":
        return peak
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def forget_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def cpu_has_bfloat16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and bool({"avx512_bf16", "amx_bf16"} & set(info.read_text().split()))


def keep_freed_memory() -> None:
    """Make glibc reuse freed tensors' pages. By default every step hands them back and faults them in again."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)  # the largest that it takes
        mallopt(arena_max, max(1, usable_cores() // 4))
