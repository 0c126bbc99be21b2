"""Do two workers train twice as fast as one?

Trains `--config small-corpus` on up to 40 minutes of a corpus folder's train.csv, on the CPU, with each worker
pinned to a core of its own. A parameter server and its chief share the workers' cores. The speed is that of the
steady steps after the first epoch, with cached features. Efficiency is the speed over that of as many lone processes.
Two unconnected runs at once show what the machine itself allows, since cores share caches and memory. Linux only.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from deepspeech_tf.checkpoints.runlog import read_run
from deepspeech_tf.data.manifests.csv import read_csv, write_csv
from runs import describe_cpu, script

ALONE = "one process"
# The flags, the cores of each command, and how many commands run at once.
ROWS = {
    ALONE: ("", 1, 1),
    "two workers, synchronous": ("--local_workers 2", 2, 1),
    "two unconnected runs": ("", 1, 2),
    "one worker, asynchronous": ("--local_workers 1 --strategy parameter_server", 1, 1),
    "two workers, asynchronous": ("--local_workers 2 --strategy parameter_server", 2, 1),
}


def subset(corpus: Path, minutes: float, path: Path) -> None:
    samples, rows, seconds = read_csv(str(corpus / "train.csv")), [], 0.0
    random.Random(0).shuffle(samples)
    for sample in samples:
        if seconds < 60 * minutes:
            rows.append((os.path.abspath(sample.path), sample.transcript))
            seconds += len(sample.read(16000).samples) / 16000
    write_csv(path, rows)


def train(row: str, common: list[str], work: Path) -> tuple[float, float]:
    """Clips per second in all, and the seconds that a worker computes for in a step."""
    flags, cores, commands = ROWS[row]
    available, runs = sorted(os.sched_getaffinity(0)), []
    for number in range(commands):
        folder, pinned = Path(tempfile.mkdtemp(dir=work)), ",".join(map(str, available[number : number + cores]))
        words = [*common, *flags.split(), "--checkpoint_dir", str(folder), "--summary_dir", str(folder)]
        command = ["taskset", "-c", pinned, *script("train", *words)]
        runs.append((folder, subprocess.Popen(command, stderr=subprocess.PIPE, text=True)))
    speeds, steps = [], []
    for folder, process in runs:
        said = process.communicate()[1]
        if process.returncode:
            sys.exit(f"{row} failed:\n{said}")
        epochs = read_run(folder).events("epoch")[1:]
        speeds.append(sum(epoch["clips"] for epoch in epochs) / sum(epoch["train_seconds"] for epoch in epochs))
        steps += [worker["step_seconds"] for epoch in epochs for worker in epoch["workers"]]
    return sum(speeds), statistics.fmean(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--minutes", type=float, default=40, help="of audio to train on")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--precision", default="", help="in place of the recipe's")
    options = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2 or options.epochs < 2:
        parser.error("this needs two cores, and at least two epochs")

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        subset(options.corpus, options.minutes, work / "train.csv")
        common = [
            *("--config", "small-corpus", "--device", "cpu", "--log_level", "2", "--epochs", str(options.epochs)),
            *("--train_files", str(work / "train.csv"), "--feature_cache", str(work / "features")),
            *("--precision", options.precision) * bool(options.precision),
        ]
        train("two workers, synchronous", common, work)  # fills the caches of features and kernels
        precision = read_run(next(work.glob("*/metrics.jsonl")).parent).events("epoch")[0]["precision"]
        results: dict[str, list[tuple[float, float]]] = {row: [] for row in ROWS}
        for row in (*ROWS, ALONE):  # the base twice, against the machine's drift
            results[row].append(train(row, common, work))
            print(f"{row}: {results[row][-1][0]:.1f} clips/s", file=sys.stderr)

    base = statistics.fmean(speed for speed, _ in results[ALONE])
    print(f"{describe_cpu()}, {precision}\n")
    print("| Run | Computing, ms a step | Clips per second | Efficiency |\n|---|---:|---:|---:|")
    for row, (_, cores, commands) in ROWS.items():
        speed, step = map(statistics.fmean, zip(*results[row], strict=True))
        print(f"| {row} | {1000 * step:.0f} | {speed:.1f} | {speed / (base * cores * commands):.0%} |")


if __name__ == "__main__":
    main()
