"""Timing whole commands against each other."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from peers import NO_GPU, with_spread

Race = Mapping[str, Sequence[object]]  # each contender's command. The others are compared with the first


class Timed(NamedTuple):
    output: str
    wall_s: float
    cpu_s: float


def timed(command: Sequence[object]) -> Timed:
    variables = {**os.environ, **NO_GPU}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed program is compiled
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace", env=variables)
    wall_s, after = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\nExit code {done.returncode} from: {' '.join(map(str, command))}")
    return Timed(done.stdout, wall_s, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def print_races(races: Mapping[str, Race], rounds: int) -> dict[str, str]:
    """The contenders take turns, so that a change in the machine's load hits all. Returns what each last printed."""
    print("| Work | By | Seconds | CPU seconds | Times as fast | By CPU time |\n|---|---|---:|---:|---:|---:|")
    outputs = {}
    for work, race in races.items():
        turns = [{name: timed(command) for name, command in race.items()} for _ in range(rounds)]
        first = next(iter(race))
        for name in race:
            columns = (
                [turn[name].wall_s for turn in turns],
                [turn[name].cpu_s for turn in turns],
                [turn[first].wall_s / turn[name].wall_s for turn in turns],
                [turn[first].cpu_s / turn[name].cpu_s for turn in turns],
            )
            print("|", " | ".join([work, name, *(with_spread(each, ".2f") for each in columns)]), "|", flush=True)
            outputs[name] = turns[-1][name].output
    return outputs
