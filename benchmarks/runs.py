"""Running the product's commands as a user does, and reading what they recorded."""

import json
import resource
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from deepspeech_tf.checkpoints.runlog import read_run
from deepspeech_tf.devices import machine


def describe_cpu() -> str:
    return f"{machine.cpu_name()}, {machine.usable_cores()} cores"


def script(name: str, *words: object) -> list[str]:
    """The command line of bin/NAME.py."""
    return [sys.executable, str(ROOT / "bin" / f"{name}.py"), *map(str, words)]


def as_flags(**flags: object) -> list[str]:
    return [word for name, value in flags.items() for word in (f"--{name}", str(value))]


def command(name: str, log: Path, *words: object) -> str:
    """Returns its standard output. Its notices are added to `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as notices:
        done = subprocess.run(script(name, *words), stdout=subprocess.PIPE, stderr=notices, text=True)
    if done.returncode:
        sys.exit(f"{name} failed; see {log}")
    return done.stdout


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(folder: Path, corpus: Path, flags: str, train_csv: Path | None = None) -> dict[str, Any]:
    """Its times and dev figures. It never sees the test set. A finished run is not repeated."""
    record = folder / "benchmark.json"
    if not record.exists():
        print(f"Training {folder.name}; see {folder}.log", file=sys.stderr, flush=True)
        resumed, started, cpu_before = folder.exists(), time.monotonic(), _cpu_seconds()
        command(
            *("train", Path(f"{folder}.log"), *shlex.split(flags), "--max_to_keep", 1),
            *("--train_files", train_csv or corpus / "train.csv", "--dev_files", corpus / "dev.csv"),
            *("--alphabet_config_path", corpus / "alphabet.txt"),
            *("--save_checkpoint_dir", folder, "--summary_dir", folder / "summaries"),
        )
        best = [entry for entry in read_run(folder).entries if entry.get("best")][-1]
        figures = {
            "minutes": None if resumed else (time.monotonic() - started) / 60,
            "cpu_minutes": None if resumed else (_cpu_seconds() - cpu_before) / 60,
            "precision": read_run(folder).events("epoch")[-1]["precision"],
            **{key: best[key] for key in ("dev_wer", "dev_cer")},
        }
        record.write_text(json.dumps(figures))
    return json.loads(record.read_text())


def test(folder: Path, corpus: Path, scorer: Path | None = None) -> dict[str, float]:
    """The WER and CER of the run's best checkpoint. The test set is scored only once."""
    results = folder / ("test-scorer.json" if scorer else "test-greedy.json")
    if not results.exists():
        command(
            *("evaluate", Path(f"{folder}.log"), "--checkpoint_dir", folder, "--test_files", corpus / "test.csv"),
            *(
                "--test_batch_size",
                8,
                "--test_output_file",
                results,
                *(("--scorer_path", scorer) if scorer else ("--greedy",)),
            ),
        )
    clips = json.loads(results.read_text())
    return {
        name: sum(clip[f"{unit}_distance"] for clip in clips) / sum(clip[f"{unit}_length"] for clip in clips)
        for name, unit in (("wer", "word"), ("cer", "char"))
    }
