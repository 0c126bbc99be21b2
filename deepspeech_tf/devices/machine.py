"""The processor and memory of this machine, and what a process that we start on it needs."""

import contextlib
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

_ROOT = Path("/")
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from malloc.h
# Only `keep_freed_memory` makes this real, so a program that imports us keeps its allocator as it is.
_mallopt: Callable[[int, int], object] = lambda *_: None  # noqa: E731


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's control group and those above it, of both versions. Slurm and systemd nest them."""
    mount = root / "sys/fs/cgroup"
    yield from (mount, mount / controller)
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                yield from ((mount / controller if controllers else mount) / each for each in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Empty if there is no such file, or its limit is "max"."""
    try:
        return [int(word) for name in names for word in (group / name).read_text().split()]
    except (OSError, ValueError):
        return []


def cpu_quota(root: Path) -> float | None:
    """In cores."""
    groups = _cgroups("cpu", root)
    pairs = (_numbers(each, "cpu.max") or _numbers(each, "cpu.cfs_quota_us", "cpu.cfs_period_us") for each in groups)
    return min((pair[0] / pair[1] for pair in pairs if len(pair) == 2 and min(pair) > 0), default=None)


def usable_cores() -> int:
    """The cores that this process may use, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, round(cpu_quota(_ROOT) or cores)))


def python_path() -> str:
    """PYTHONPATH for a new interpreter, so that it meets the same packages as this one, ours included."""
    return os.pathsep.join([*map(os.path.abspath, sys.path), str(Path(__file__).resolve().parents[2])])


def _memory_limits() -> Iterator[tuple[int, Path]]:
    for group in _cgroups("memory", _ROOT):
        for limit in _numbers(group, "memory.max") or _numbers(group, "memory.limit_in_bytes"):
            yield limit, group


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def total_memory_bytes() -> int | None:
    """The machine's memory, or its container's or Slurm job's limit if that is lower."""
    if sys.platform == "win32":
        return None
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([total, *(limit for limit, _ in _memory_limits())])


def _kernel_figure(path: str | Path, name: str) -> int | None:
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
    free = _kernel_figure("/proc/meminfo", "MemAvailable")
    if free is None:
        return None
    for limit, group in _memory_limits():
        held = (_kernel_figure(group / "memory.stat", name) or 0 for name in ("anon", "total_rss"))
        free = min(free, limit - max(held))
    return free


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
    global _mallopt
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        _mallopt = ctypes.CDLL(None).mallopt
        _mallopt(_TRIM_THRESHOLD, 2**30)
        _mallopt(_MMAP_THRESHOLD, 2**25)  # the largest that it takes
        _mallopt(_ARENA_MAX, max(1, usable_cores() // 4))


@contextlib.contextmanager
def large_tensors_reused() -> Iterator[None]:
    """Extends `keep_freed_memory` to tensors over its limit, such as those of a convolution over raw samples."""
    _mallopt(_MMAP_MAX, 0)
    try:
        yield
    finally:
        _mallopt(_MMAP_MAX, 2**16)  # glibc's default


def return_freed_memory() -> None:
    """After something large is gone for good."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
