"""Trains on data/en on the GPU and on the CPU, and checks that the GPU learns as well and runs faster.

    python benchmarks/gpu_check.py

The demo's narrow network gives the error rates. A wide one gives the speeds, since a narrow one
leaves a GPU idle. Exit code 0 confirms the GPU, 1 means that a check failed, 2 that a run did.
"""

import argparse
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.errors import UserError
from runs import as_flags, script

WIDTH = 1024
# Two runs that differ only in rounding drift apart, and the test set is a hundred clips.
WER_MARGIN = 0.05
LEARNT_WER = 0.5
LEAST_SPEEDUP = 1.5


@dataclass(frozen=True)
class Side:
    device: str
    kernel: str
    wer: float
    cer: float
    audio_seconds_per_second: float
    versions: dict[str, str]


def train(device: str, folder: Path, **options: object) -> runlog.RunRecord:
    folder.mkdir(parents=True)
    options |= {"checkpoint_dir": folder, "summary_dir": folder / "summaries", "feature_cache": folder / "features"}
    command = script("train", "--config", "data/en/demo.yaml", "--device", device, *as_flags(**options))
    log = folder.with_suffix(".log")
    print(f"Training on the {device.upper()}; the log is {log}", file=sys.stderr)
    with log.open("wb") as file:
        code = subprocess.run(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT).returncode
    if code:
        ending = log.read_text(encoding="utf-8", errors="replace").splitlines()[-15:]
        raise UserError("\n".join([f"The trainer failed with exit code {code}:", *ending]))
    return runlog.read_run(folder)


def measure(device: str, folder: Path, narrow: dict[str, int], width: int) -> Side:
    learnt = train(device, folder / "narrow", **narrow)
    # The first epoch fills the feature cache and tunes the kernels.
    timed = train(device, folder / "wide", n_hidden=width, epochs=2, learning_rate=0.0001)
    start, test = timed.events("start")[0], learnt.events("test")[0]
    return Side(
        device=", ".join(start["devices"]),
        kernel=start["lstm_kernel"],
        wer=test["wer"],
        cer=test["cer"],
        audio_seconds_per_second=timed.events("epoch")[-1]["audio_seconds_per_second"],
        versions=start["versions"],
    )


def checks(gpu: Side, cpu: Side) -> dict[str, bool]:
    speedup = gpu.audio_seconds_per_second / cpu.audio_seconds_per_second
    return {
        "the LSTM ran in cuDNN": gpu.kernel == "cuDNN",
        f"both learnt, to a WER under {LEARNT_WER:.0%}": max(gpu.wer, cpu.wer) < LEARNT_WER,
        f"the GPU's WER is at most {100 * WER_MARGIN:.0f} points above the CPU's": gpu.wer <= cpu.wer + WER_MARGIN,
        f"the GPU is at least {LEAST_SPEEDUP} times as fast (it is {speedup:.1f})": speedup >= LEAST_SPEEDUP,
    }


def render(gpu: Side, cpu: Side, width: int) -> str:
    rows = [
        f"| {side.device} | {side.kernel} | {side.wer:.1%} | {side.cer:.1%} | {side.audio_seconds_per_second:,.0f} |"
        for side in (gpu, cpu)
    ]
    return "\n".join(
        [
            f"| Device | LSTM kernel | Test WER | Test CER | Audio s/s at width {width} |",
            "|---|---|---:|---:|---:|",
            *rows,
            "",
            ", ".join(f"{name} {version}" for name, version in gpu.versions.items()),
            "",
            *(f"- {'ok' if passed else 'FAILED'}: {what}" for what, passed in checks(gpu, cpu).items()),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--smoke", action="store_true", help="try this script: tiny runs, all on the CPU, that fail")
    parser.add_argument("--work", type=Path, default=ROOT / "benchmarks" / "work", help="for logs and checkpoints")
    arguments = parser.parse_args()
    folder = arguments.work.resolve() / time.strftime("gpu_check-%Y%m%d-%H%M%S")
    narrow, width = ({"n_hidden": 16, "epochs": 1}, 16) if arguments.smoke else ({}, WIDTH)
    try:
        gpu = measure("cpu" if arguments.smoke else "gpu", folder / "gpu", narrow, width)
        cpu = measure("cpu", folder / "cpu", narrow, width)
    except UserError as error:
        parser.exit(2, f"{error}\n")
    print(render(gpu, cpu, width))
    if all(checks(gpu, cpu).values()):
        return 0
    print("`python bin/doctor.py` and `python bin/speed.py` look for the cause.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
