"""Trains the same networks on AN4 with this project, PyTorch, stock Keras and Coqui STT 1.4, and compares their speed.

    python benchmarks/train_speed.py AN4_FOLDER --python37 /path/to/python3.7

All run on the CPU and take turns, an epoch each, so that a drift in the machine's speed touches them alike. Ours and
Coqui are whole trainers with a feature cache. PyTorch and Keras get the batches that ours has just trained on, ready in
memory. The limit is the networks' products, without padding, at the rate of one large matrix product.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peers
from contenders.turns import REPORT
from deepspeech_tf import files
from deepspeech_tf.errors import UserError
from peers import BATCH_SIZE, ROOT, Clip, with_spread
from runs import as_flags, script
from speed_chart import NAMES, draw_chart

FORMAT_VERSION = 3
PEERS = ("pytorch", "keras", "coqui")
SLOW_PEERS = ("keras", "coqui")  # they sit out every other round
FIRST_STEP = "The first step took"


@dataclass(frozen=True)
class Row:
    title: str
    flags: str
    batches: int  # of BATCH_SIZE clips; 0: the whole training set
    peers: tuple[str, ...] = ("pytorch",)
    untimed_epochs: int = 1  # which trace the step and fill the cache


_BATCH, _MIXED = f"--train_batch_size {BATCH_SIZE}", "--automatic_mixed_precision"
ROWS = {
    "512": Row("DeepSpeech 512", f"--n_hidden 512 {_BATCH}", 12, PEERS),
    "512-bfloat16": Row("DeepSpeech 512, bfloat16", f"--n_hidden 512 {_BATCH} {_MIXED}", 12),
    "2048": Row("DeepSpeech 2048", f"--n_hidden 2048 {_BATCH}", 2, PEERS),
    "2048-bfloat16": Row("DeepSpeech 2048, bfloat16", f"--n_hidden 2048 {_BATCH} {_MIXED}", 2),
    "deepspeech2": Row("DeepSpeech 2", f"--model deepspeech2 {_BATCH}", 1),
    # Each epoch draws one of a clip's three speeds, so the cache takes several to fill.
    "small-corpus": Row("small-corpus", "--config small-corpus", 0, untimed_epochs=5),
    "quartznet5x5": Row("QuartzNet 5x5", f"--model quartznet --blocks 5 --sub_blocks 5 {_BATCH}", 4),
    "smoke": Row("DeepSpeech 16", f"--n_hidden 16 {_BATCH}", 2, PEERS),
}
STARTS = {"the defaults": "", "--config small-corpus": "--config small-corpus"}


class Process:
    """A command whose output goes to a log. Leaving the context ends it."""

    def __init__(self, command: list[str], log: Path) -> None:
        self._log = log
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **peers.NO_GPU, "PYTHONUNBUFFERED": "1"},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Coqui has workers
        )
        self._paused = False

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def read_until(self, mark: str) -> str:
        """The rest of the line that holds `mark`."""
        with self._log.open("a", encoding="utf-8", buffering=1) as log:
            for line in self._process.stdout or ():
                log.write(line)
                if mark in line:
                    return line.partition(mark)[2]
        raise UserError(f"A contender ended early. See {self._log}.")

    def epoch(self) -> dict[str, Any]:
        if self._paused:
            print(file=self._process.stdin, flush=True)
        self._paused = True
        return json.loads(self.read_until(REPORT))


def commands(
    row: Row, clips: list[Clip], alphabet: Path, pythons: dict[str, str], folder: Path
) -> dict[str, list[str]]:
    train_files, scripts = peers.write_clips(folder / "train.csv", clips), ROOT / "benchmarks" / "contenders"

    def trainer_flags(name: str) -> list[str]:
        state = folder / "state" / name
        state.mkdir(parents=True)
        return row.flags.split() + as_flags(
            train_files=train_files,
            alphabet_config_path=alphabet,
            epochs=100,
            max_to_keep=1,
            show_progressbar="false",
            checkpoint_dir=state / "checkpoints",
            summary_dir=state / "summaries",
            feature_cache=state / "features",
        )

    shared = str(folder / "state")
    return {
        "ours": [sys.executable, str(scripts / "ours.py"), shared, "--device", "cpu", *trainer_flags("ours")],
        "pytorch": [pythons.get("pytorch", ""), str(scripts / "pytorch.py"), shared],
        "keras": [sys.executable, str(scripts / "stock_keras.py"), shared],
        "coqui": [
            pythons.get("coqui", ""),
            str(scripts / "coqui.py"),
            "--skip_batch_test",
            "true",
            *trainer_flags("coqui"),
        ],
    }


def race(row: Row, contenders: dict[str, list[str]], rounds: int, folder: Path) -> dict[str, Any] | None:
    """Every timed epoch of each contender. None if this processor has no bfloat16 for a row that needs it."""
    epochs: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    with contextlib.ExitStack() as stack:
        running = {}
        for name, command in contenders.items():
            print(f"{row.title}: starting {NAMES[name]}, with its log in {folder}", file=sys.stderr)
            running[name] = stack.enter_context(Process(command, folder / f"{name}.log"))
            untimed = [running[name].epoch() for _ in range(row.untimed_epochs if name == "ours" else 1)]
            if name == "ours" and _MIXED in row.flags and untimed[0]["precision"] != "bfloat16":
                print(f"Skipped {row.title}: this processor has no bfloat16.", file=sys.stderr)
                return None
        for number in range(rounds):
            for name, process in running.items():
                if name not in SLOW_PEERS or number % 2 == 0:
                    epoch = process.epoch()
                    epochs[name].append({"round": number, **epoch})
                    epochs[name][-1]["audio_seconds"] = epochs["ours"][-1]["audio_seconds"]
    epochs["limit"] = [
        {
            "round": each["round"],
            "seconds": each["flop"] / each["product_flops"],
            "audio_seconds": each["audio_seconds"],
        }
        for each in epochs["ours"]
    ]
    return {
        "title": row.title,
        "flags": row.flags,
        "epochs": epochs,
        "speeds": {name: [each["audio_seconds"] / each["seconds"] for each in own] for name, own in epochs.items()},
    }


def seconds_to_first_step(flags: str, corpus: Path, folder: Path) -> list[float]:
    """Of a first and a second run of one command, on the corpus as it is."""
    where = as_flags(train_files=corpus / "train.csv", alphabet_config_path=corpus / "alphabet.txt")
    command = script("train", "--device", "cpu", *flags.split(), *where)
    seconds = []
    for _ in range(2):
        started = time.monotonic()
        with Process([*command, *as_flags(checkpoint_dir=folder / "state")], folder / "start.log") as process:
            process.read_until(FIRST_STEP)
            seconds.append(time.monotonic() - started)
    shutil.rmtree(folder / "state")
    return seconds


def render(results: dict[str, Any]) -> str:
    speeds = [
        "| Network | Trainer | Audio seconds per second | Ours, as a multiple | Peak MiB (mapped files) |",
        "|---|---|---:|---:|---:|",
    ]
    inputs = [
        "| Network | Precision | Audio an epoch | Waiting for input | Padding | Large product |",
        "|---|---|---:|---:|---:|---:|",
    ]
    for row in results["rows"].values():
        ours = row["epochs"]["ours"]
        for name, epochs in row["epochs"].items():
            ratios = [epoch["seconds"] / ours[epoch["round"]]["seconds"] for epoch in epochs]
            cells = (
                row["title"] if name == "ours" else "",
                NAMES[name],
                with_spread(row["speeds"][name]),
                "" if name == "ours" else with_spread(ratios, ".2f"),
                "" if name == "limit" else peers.peak_memory(epochs[-1]),
            )
            speeds.append(f"| {' | '.join(cells)} |")
        audio_s, padding, flops = (
            statistics.median(epoch[key] for epoch in ours)
            for key in ("audio_seconds", "padding_share", "product_flops")
        )
        waiting = with_spread([epoch["input_wait_seconds"] / epoch["seconds"] for epoch in ours], ".1%")
        figures = f"{audio_s:,.0f} s | {waiting} | {padding:.1%} | {flops / 1e9:,.0f} GFLOP/s"
        inputs.append(f"| {row['title']} | {ours[0]['precision']} | {figures} |")
    notes = [f"- {NAMES.get(name, name)}: {value}" for name, value in results["setup"].items()]
    notes.append("- Medians, with the lowest and the highest. A multiple compares epochs of the same round.")
    for name, (first, second) in results["seconds_to_first_step"].items():
        notes.append(
            f"- From the command to the end of the first step, with {name}: {first:.1f} s, then {second:.1f} s."
        )
    return "\n".join([*speeds, "", *inputs, "", *notes])


def run_benchmark(arguments: argparse.Namespace) -> None:
    corpus, work = arguments.corpus.resolve(), arguments.work.resolve()
    if arguments.rounds < 1:
        raise UserError("--rounds must be 1 or more.")
    rows = {name: ROWS[name] for name in arguments.rows if name != "start"}
    wanted = {peer for row in rows.values() for peer in row.peers if peer in arguments.peers}
    given = {"pytorch": (arguments.torch_python, sys.executable), "coqui": (arguments.coqui_python, arguments.python37)}
    pythons = {peer: peers.python_with(peer, *given[peer], work) for peer in given if peer in wanted}
    folder = work / time.strftime("train_speed-%Y%m%d-%H%M%S")
    path = arguments.results or folder / "results.json"
    results: dict[str, Any] = {"version": FORMAT_VERSION, "setup": {}, "rows": {}, "seconds_to_first_step": {}}
    if path.exists():
        results = json.loads(path.read_text(encoding="utf-8"))
        if results.get("version") != FORMAT_VERSION:
            raise UserError(f"{path} was not written by this version of the benchmark. Give --results a new file.")
    results["setup"] |= peers.describe_setup(pythons)
    clips = peers.convert_to_wav(corpus, folder / "wav")

    def save() -> None:  # after each row, so that a later failure loses nothing
        files.write_text(path, json.dumps(results, indent=1) + "\n")

    for name, row in rows.items():
        (folder / name).mkdir()
        chosen = peers.whole_batches(clips, row.batches)
        everyone = commands(row, chosen, corpus / "alphabet.txt", pythons, folder / name)
        contenders = {each: everyone[each] for each in ("ours", *row.peers) if each in {"ours", *wanted}}
        try:
            if result := race(row, contenders, arguments.rounds, folder / name):
                results["rows"][name] = result
                save()
        finally:
            shutil.rmtree(folder / name / "state")  # gigabytes at width 2048
    if "start" in arguments.rows:
        for name, flags in STARTS.items():
            results["seconds_to_first_step"][name] = seconds_to_first_step(flags, corpus, folder)
        save()
    shutil.rmtree(folder / "wav")
    print(render(results))
    if arguments.chart:
        files.write_text(arguments.chart, draw_chart(results))
    print(f"Every epoch's figures are in {path}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    peers.add_arguments(parser)
    parser.add_argument("--torch_python", help="a Python that has PyTorch (default: install it under --work)")
    parser.add_argument(
        "--rows",
        nargs="*",
        choices=[*ROWS, "start"],
        default=[*(name for name in ROWS if name != "smoke"), "start"],
        help="default: all but smoke, a quick trial. start is the time to the first step",
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    parser.add_argument("--rounds", type=int, default=4, help="timed epochs; Keras and Coqui run half as many")
    parser.add_argument("--results", type=Path, help="the JSON file. Rows already in it are kept unless run again")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the results in")
    peers.run(run_benchmark, parser)


if __name__ == "__main__":
    main()
