"""How the trainers in this folder take turns: each trains one epoch, reports it, and sleeps until it is told to go on.

Ours goes first. It leaves the network's description and each epoch's batches in a folder, for the peers to train on.
This file also runs on Python 3.7.
"""

from __future__ import annotations

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

REPORT = "TURN "


def end_turn(seconds: float, **figures: Any) -> None:
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    # Mostly the libraries' code, which the system can drop and processes share.
    mapped_bytes = int(Path("/proc/self/status").read_text().partition("RssFile:")[2].split()[0]) * 1024
    report = json.dumps({"seconds": seconds, "peak_bytes": peak_bytes, "mapped_bytes": mapped_bytes, **figures})
    print(f"\n{REPORT}{report}", file=sys.__stdout__, flush=True)
    if not sys.stdin.readline():
        os._exit(0)


def write_job(folder: Path, job: dict[str, Any]) -> None:
    (folder / "job.json").write_text(json.dumps(job))


def read_plain_job(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "job.json").read_text())


def read_job(folder: Path, count_parameters: Any, build: Any) -> tuple[dict[str, Any], Any]:
    """The job, and the peer's network for it, which must be as large as ours."""
    job = read_plain_job(folder)
    network = build(job)
    if count_parameters(network) != job["parameters"]:
        sys.exit(f"This network has {count_parameters(network):,} parameters, and ours has {job['parameters']:,}.")
    return job, network


def write_batches(folder: Path, batches: list[list[np.ndarray]]) -> None:
    """Each is features, the logits' lengths, labels, and the labels' lengths."""
    np.savez(folder / "batches.npz", *(array for batch in batches for array in batch))


def read_batches(folder: Path) -> list[list[np.ndarray]]:
    with np.load(folder / "batches.npz") as stored:
        return [[stored[f"arr_{at + n}"] for n in range(4)] for at in range(0, len(stored), 4)]


def read_batch(folder: Path) -> list[np.ndarray]:
    return read_batches(folder)[0]


def read_clips(folder: Path) -> list[list[np.ndarray]]:
    with np.load(folder / "clips.npz") as stored:
        return [list(stored.values())]


def take_turns(
    folder: Path, works: dict[str, Callable[..., Any]], read: Callable[[Path], Any], limits: Any = lambda _: {}
) -> None:
    """In each turn, times every work on the arguments that `read` gives, and stores any result. It never returns."""
    clock = time.process_time if read_plain_job(folder)["cpu_time"] else time.perf_counter
    while True:
        arguments, seconds = read(folder), {}
        for name, work in works.items():
            started = clock()
            result = work(*arguments)
            seconds[name] = clock() - started
            if result is not None:
                np.save(folder / f"{name}.npy", result)
        end_turn(sum(seconds.values()), each={**seconds, **limits(clock)})
