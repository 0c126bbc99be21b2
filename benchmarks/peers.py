"""What the comparisons with other tools share: the tools' Pythons, and WAV files that all of them can read."""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import deepspeech_tf
from deepspeech_tf.data.manifests.csv import write_csv
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.errors import UserError
from runs import describe_cpu

BATCH_SIZE = 16
SAMPLE_RATE = 16_000
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
# What each peer's Python needs, and the packages whose versions are recorded.
INSTALLS = {
    "pytorch": (("torch==2.13.0", "numpy"), ("torch",)),
    "transformers": (("transformers==5.27.1", "torch==2.13.0", "numpy"), ("torch", "transformers")),
    "coqui": (("coqui-stt-training==1.4.0", "stt==1.4.0", "protobuf<3.21"), ("coqui-stt-training", "tensorflow")),
}


@dataclass(frozen=True)
class Clip:
    path: Path
    transcript: str
    duration_s: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", type=Path, help="AN4's folder, with train.csv and alphabet.txt")
    parser.add_argument("--coqui_python", help="a Python that has " + ", ".join(INSTALLS["coqui"][0]))
    parser.add_argument("--python37", help="or a Python 3.7, with which to install those under --work")
    parser.add_argument("--work", type=Path, default=ROOT / "benchmarks" / "work", help="for logs and JSON")


def add_transformers_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", type=Path, help="a folder with train.csv, dev.csv and alphabet.txt")
    packages = " ".join(INSTALLS["transformers"][0])
    parser.add_argument("--torch_python", help=f"a Python after `pip install {packages}`. Else one is made in --work")
    parser.add_argument("--work", type=Path, default=ROOT / "benchmarks" / "work", help="for logs and JSON")


def run(benchmark: Callable[[argparse.Namespace], None], parser: argparse.ArgumentParser) -> None:
    """With the command line's arguments. A problem that the user can fix gives exit code 2, and no traceback."""
    try:
        benchmark(parser.parse_args())
    except UserError as error:
        parser.exit(2, f"{error}\n")


def python_with(peer: str, ready: str | None, base: str | None, work: Path) -> str:
    """`ready`, or else a new environment made by `base`."""
    if ready:
        return ready
    if not base:
        raise UserError("Coqui STT needs --coqui_python, or --python37 to install it.")
    python = str(work / peer / "bin" / "python")
    for command in (
        [base, "-m", "venv", str(work / peer)],
        [python, "-m", "pip", "install", "--quiet", "--upgrade", "pip", "setuptools", "wheel"],
        [python, "-m", "pip", "install", "--quiet", *INSTALLS[peer][0]],
    ):
        try:
            subprocess.run(command, stdout=sys.stderr, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise UserError(f"{INSTALLS[peer][0][0]} could not be installed with {base}. {error}") from None
    return python


def describe_python(python: str | Path, packages: tuple[str, ...]) -> str:
    """The versions of an interpreter and of some of its packages, such as "Python 3.7.16, numpy 1.18.5"."""
    program = (
        "import platform, sys\n"
        "try: from importlib.metadata import version\n"
        "except ImportError: from importlib_metadata import version\n"
        "versions = [name + ' ' + version(name) for name in sys.argv[1:]]\n"
        "print('Python ' + platform.python_version(), *versions, sep=', ')"
    )
    done = subprocess.run([python, "-c", program, *packages], capture_output=True, text=True, check=True)
    return done.stdout.strip()


def describe_setup(pythons: dict[str, str]) -> dict[str, str]:
    ours = describe_python(sys.executable, ("tensorflow", "keras", "numba"))
    setup = {"CPU": describe_cpu(), "ours": f"deepspeech-tf {deepspeech_tf.__version__}, {ours}"}
    for peer, python in pythons.items():
        try:
            setup[peer] = describe_python(python, INSTALLS[peer][1])
        except (OSError, subprocess.CalledProcessError):
            raise UserError(f"{python} is no Python with {INSTALLS[peer][0][0]}.") from None
    return setup


def convert_to_wav(corpus: Path, folder: Path) -> list[Clip]:
    """The training clips, shortest first. Coqui batches by file size, which follows duration only in a WAV."""
    for name in ("train.csv", "alphabet.txt"):
        if not (corpus / name).is_file():
            raise UserError(f"{corpus} has no {name}. Give the folder with AN4's CSVs and alphabet.")
    folder.mkdir(parents=True)
    clips = []
    for index, sample in enumerate(read_manifest(str(corpus / "train.csv"))):
        samples = sample.read(SAMPLE_RATE).samples
        path = folder / f"{index}.wav"
        soundfile.write(path, np.round(samples * 32767).clip(-32768, 32767).astype(np.int16), SAMPLE_RATE)
        clips.append(Clip(path, sample.transcript, len(samples) / SAMPLE_RATE))
    return sorted(clips, key=lambda clip: clip.duration_s)


def whole_batches(clips: list[Clip], count: int) -> list[Clip]:
    """`count` of the batches that Coqui forms from sorted clips (0: all), evenly spread from short to long.

    Random clips would make batches with far more padding than those of a real epoch, and Coqui drops a partial batch.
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


def with_spread(values: Sequence[float], form: str = ",.1f") -> str:
    """The median, then the lowest and the highest."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def peak_memory(turn: dict[str, Any]) -> str:
    """In MiB, with the part of it that is mapped files."""
    return f"{turn['peak_bytes'] / 2**20:,.0f} ({turn['mapped_bytes'] / 2**20:,.0f})"
