"""Trains on AN4 with this project and with Coqui STT 1.4, in turn, and compares speed, memory and dev loss.

    python benchmarks/train_speed.py AN4_FOLDER --python37 /path/to/python3.7

Both whole trainers run on the CPU, in float32, at batch 16, with a feature cache and otherwise at their
defaults. Both get the same WAV files, in a whole number of batches, since Coqui drops a partial one.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import soundfile

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import deepspeech_tf  # noqa: E402
from deepspeech_tf import files  # noqa: E402
from deepspeech_tf.errors import UserError  # noqa: E402
from deepspeech_tf.manifests.csv import write_csv  # noqa: E402
from deepspeech_tf.manifests.read import read_manifest  # noqa: E402
from measure import Measured, describe_cpu, describe_python, measure  # noqa: E402

BATCH_SIZE = 16
SAMPLE_RATE = 16_000
COQUI_PACKAGES = ("coqui-stt-training==1.4.0", "protobuf<3.21")
COQUI, OURS = "coqui", "ours"


@dataclass(frozen=True)
class Part:
    n_hidden: int
    epochs: int
    batches: int = 0  # 0: the whole training set
    validate: bool = False


PARTS = {
    "512": Part(n_hidden=512, epochs=3),
    # One of Coqui's steps takes about half a minute at this width, on two cores.
    "2048": Part(n_hidden=2048, epochs=2, batches=3),
    "256": Part(n_hidden=256, epochs=10, validate=True),
    "smoke": Part(n_hidden=16, epochs=2, batches=2, validate=True),
}


@dataclass(frozen=True)
class Clip:
    path: Path
    transcript: str
    duration_s: float


@dataclass(frozen=True)
class Run:
    epoch_seconds: list[float]
    audio_seconds_per_second: float
    dev_losses: list[float]
    wall_seconds: float
    peak_bytes: int
    tree_peak_bytes: int
    process_peak_bytes: int
    allocated_peak_bytes: int


@dataclass(frozen=True)
class Comparison:
    part: Part
    clips: int
    audio_seconds: float
    coqui: Run
    ours: Run


def convert_to_wav(manifest: Path, folder: Path) -> list[Clip]:
    """The clips, shortest first. Coqui batches by file size, which follows duration only in a WAV."""
    folder.mkdir(parents=True)
    clips = []
    for index, sample in enumerate(read_manifest(str(manifest))):
        samples = sample.read(SAMPLE_RATE).samples
        path = folder / f"{index}.wav"
        soundfile.write(path, np.round(samples * 32767).clip(-32768, 32767).astype(np.int16), SAMPLE_RATE)
        clips.append(Clip(path, sample.transcript, len(samples) / SAMPLE_RATE))
    return sorted(clips, key=lambda clip: clip.duration_s)


def whole_batches(clips: list[Clip], count: int) -> list[Clip]:
    """`count` of the batches that Coqui forms from sorted clips (0: all), evenly spread from short to long.

    Random clips would make batches with far more padding than those of a real epoch.
    """
    available = len(clips) // BATCH_SIZE
    if not available:
        raise UserError(f"train.csv holds {len(clips)} clips, fewer than one batch of {BATCH_SIZE}.")
    count = min(count or available, available)
    starts = [int((index + 0.5) * available / count) * BATCH_SIZE for index in range(count)]
    return [clip for start in starts for clip in clips[start : start + BATCH_SIZE]]


def write_clips(path: Path, clips: list[Clip]) -> Path:
    write_csv(path, [(clip.path, clip.transcript) for clip in clips])
    return path


def coqui_epochs(measured: Measured) -> tuple[list[float], list[float]]:
    """Each epoch's training seconds, without its checkpoint or validation, and its dev loss."""
    starts = [at for at, line in measured.lines if line.startswith("I Training epoch")]
    ends = [at for at, line in measured.lines if line.startswith("I Finished training epoch")]
    losses = [re.match(r"I Finished validating epoch .* - loss: (\S+)", line) for _, line in measured.lines]
    seconds = [end - start for start, end in zip(starts, ends, strict=False)]
    return seconds, [float(found[1]) for found in losses if found]


def our_epochs(checkpoints: Path, audio_seconds: float) -> tuple[list[float], list[float]]:
    records = map(json.loads, files.read_text(checkpoints / "metrics.jsonl").splitlines())
    epochs = [record for record in records if record["event"] == "epoch"]
    for epoch in epochs:
        if abs(epoch["audio_seconds"] / audio_seconds - 1) > 0.001 or epoch["precision"] != "float32":
            raise UserError(f"Expected {audio_seconds:.0f} s of audio in float32, but the epoch was {epoch}.")
    losses = [epoch["dev_loss"] for epoch in epochs if epoch.get("dev_loss") is not None]
    return [epoch["train_seconds"] for epoch in epochs], losses


def train(trainer: str, command: list[str], flags: dict[str, object], audio_seconds: float, folder: Path) -> Run:
    checkpoints, log = folder / "checkpoints", folder / "log.txt"
    checkpoints.mkdir(parents=True)
    flags = flags | {
        "checkpoint_dir": checkpoints,
        "summary_dir": folder / "summaries",
        "feature_cache": folder / "features",
    }
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    print(f"Training {trainer} at width {flags['n_hidden']}; its log is {log}", file=sys.stderr)
    try:
        measured = measure([*command, *words], log, env={"CUDA_VISIBLE_DEVICES": ""})
    except subprocess.CalledProcessError as error:
        raise UserError(f"The trainer failed with exit code {error.returncode}. See {log}.") from None
    seconds, losses = coqui_epochs(measured) if trainer == COQUI else our_epochs(checkpoints, audio_seconds)
    if len(seconds) != flags["epochs"]:
        raise UserError(f"The trainer finished {len(seconds)} of {flags['epochs']} epochs. See {log}.")
    shutil.rmtree(checkpoints)  # gigabytes at width 2048
    steady = seconds[1:]  # the first epoch fills the cache and sets up the graph
    return Run(
        epoch_seconds=seconds,
        audio_seconds_per_second=audio_seconds * len(steady) / sum(steady),
        dev_losses=losses,
        wall_seconds=measured.wall_seconds,
        peak_bytes=measured.peak_bytes,
        tree_peak_bytes=measured.tree_peak_bytes,
        process_peak_bytes=measured.process_peak_bytes,
        allocated_peak_bytes=measured.allocated_peak_bytes,
    )


def compare(part: Part, sets: dict[str, list[Clip]], alphabet: Path, coqui_python: str, folder: Path) -> Comparison:
    clips = whole_batches(sets["train"], part.batches)
    audio_seconds = sum(clip.duration_s for clip in clips)
    flags: dict[str, object] = {
        "train_files": write_clips(folder / "train.csv", clips),
        "alphabet_config_path": alphabet,
        "n_hidden": part.n_hidden,
        "epochs": part.epochs,
        "train_batch_size": BATCH_SIZE,
        "show_progressbar": "false",
    }
    if part.validate:
        flags["dev_files"] = write_clips(folder / "dev.csv", sets["dev"])
        # Coqui reports the mean of batch means, which is the mean per clip only if all batches are equal.
        flags["dev_batch_size"] = max(n for n in range(1, BATCH_SIZE + 1) if len(sets["dev"]) % n == 0)
    commands = {
        COQUI: [coqui_python, "-m", "coqui_stt_training.train", "--skip_batch_test", "true"],
        OURS: [sys.executable, str(ROOT / "bin" / "train.py"), "--device", "cpu"],
    }
    runs = {name: train(name, words, flags, audio_seconds, folder / name) for name, words in commands.items()}
    return Comparison(part, len(clips), audio_seconds, runs[COQUI], runs[OURS])


def install_coqui(python37: str, venv: Path) -> str:
    python = str(venv / "bin" / "python")
    for command in (
        [python37, "-m", "venv", str(venv)],
        [python, "-m", "pip", "install", "--quiet", "--upgrade", "pip", "setuptools", "wheel"],
        [python, "-m", "pip", "install", "--quiet", *COQUI_PACKAGES],
    ):
        try:
            subprocess.run(command, stdout=sys.stderr, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise UserError(f"Coqui STT could not be installed; it needs Python 3.7. {error}") from None
    return python


def describe_setup(coqui_python: str) -> dict[str, str]:
    try:
        coqui = describe_python(coqui_python, ("coqui-stt-training", "tensorflow"))
    except (OSError, subprocess.CalledProcessError):
        raise UserError(f"{coqui_python} is no Python with Coqui STT. Use --python37 to set one up.") from None
    ours = describe_python(sys.executable, ("tensorflow", "keras"))
    return {"CPU": describe_cpu(), "Coqui": coqui, "deepspeech-tf": f"{deepspeech_tf.__version__}, {ours}"}


def render(setup: dict[str, str], comparisons: list[Comparison]) -> str:
    rows = ["| `n_hidden` | Measure | Coqui STT | deepspeech-tf | Ratio |", "|---:|---|---:|---:|---:|"]
    notes = [f"- {name}: {value}" for name, value in setup.items()]
    notes.append(f"- float32, batch {BATCH_SIZE}, cached features. Speeds leave out the first epoch.")
    for comparison in comparisons:
        part, runs = comparison.part, (comparison.coqui, comparison.ours)
        measures = {
            "audio seconds per second": [run.audio_seconds_per_second for run in runs],
            "peak memory, MiB": [run.peak_bytes / 2**20 for run in runs],
            "the same without mapped files, MiB": [run.allocated_peak_bytes / 2**20 for run in runs],
        }
        if part.validate:
            measures[f"dev loss per clip after {part.epochs} epochs"] = [run.dev_losses[-1] for run in runs]
        for name, (coqui, ours) in measures.items():
            rows.append(f"| {part.n_hidden} | {name} | {coqui:,.1f} | {ours:,.1f} | {ours / coqui:.2f} |")
        chosen = f"a subset, {part.batches} batches from short to long" if part.batches else "all full batches"
        notes.append(
            f"- Width {part.n_hidden}: {part.epochs} epochs of {comparison.clips} clips, "
            f"{comparison.audio_seconds:,.0f} s of audio ({chosen}), "
            f"{'with' if part.validate else 'without'} validation."
        )
    return "\n".join([*rows, "", *notes])


def run_benchmark(arguments: argparse.Namespace) -> None:
    corpus, work = arguments.corpus.resolve(), arguments.work.resolve()
    for name in ("train.csv", "dev.csv", "alphabet.txt"):
        if not (corpus / name).is_file():
            raise UserError(f"{corpus} has no {name}. Give the folder with AN4's CSVs and alphabet.")
    coqui_python = arguments.coqui_python or install_coqui(arguments.python37, work / "coqui")
    setup = describe_setup(coqui_python)
    folder = work / time.strftime("train_speed-%Y%m%d-%H%M%S")
    sets = {name: convert_to_wav(corpus / f"{name}.csv", folder / "wav" / name) for name in ("train", "dev")}
    comparisons = []
    for name in dict.fromkeys(arguments.parts):
        comparisons.append(compare(PARTS[name], sets, corpus / "alphabet.txt", coqui_python, folder / name))
        # Written after each part, so that a later failure loses nothing.
        record = {"version": 1, "setup": setup, "parts": [asdict(done) for done in comparisons]}
        files.write_text(folder / "results.json", json.dumps(record, indent=2) + "\n")
    shutil.rmtree(folder / "wav")
    print(render(setup, comparisons))
    print(f"Every epoch's figures are in {folder / 'results.json'}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path, help="folder with train.csv, dev.csv and alphabet.txt")
    peer = parser.add_mutually_exclusive_group(required=True)
    peer.add_argument("--coqui_python", help="a Python that has " + " and ".join(COQUI_PACKAGES))
    peer.add_argument("--python37", help="a Python 3.7, with which to install Coqui under --work")
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=["512", "2048", "256"],
        help="widths to run (default: all three; 256 compares dev loss), or smoke for a quick trial",
    )
    parser.add_argument("--work", type=Path, default=ROOT / "benchmarks" / "work", help="for logs and JSON")
    try:
        run_benchmark(parser.parse_args())
    except UserError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
