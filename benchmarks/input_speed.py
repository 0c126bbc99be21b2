"""How fast the input pipeline runs alone, and how much its batches are padded.

    python benchmarks/input_speed.py an4/train.csv ru_festvox/train.csv en_librispeech/train.csv

Speed is measured on the first corpus, which should be FLAC or WAV, and padding on all. Linux only.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the commands do
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np

from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.data import batching
from deepspeech_tf.data.alphabet import build_alphabet
from deepspeech_tf.data.manifests.check import check_corpus
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.listing import read_listings, transcripts
from deepspeech_tf.data.pipeline import Draws, Pipeline
from deepspeech_tf.devices import machine

LOGMEL = {"feature_type": "logmel", "feature_normalization": "band", "feature_win_len": 20, "feature_win_step": 10}
MASKS = {"augment": "spec_augment"}
SPEEDS = {"speed_factors": "0.9,1,1.1"}
BATCH_SIZE = 16
BATCH_SECONDS = (20, 60, 120)
PLANNED_EPOCHS = 10


def opened(csv: str, folder: Path | None = None, **options: object) -> tuple[ClipSet, Pipeline]:
    config = Config.of(train_files=csv, **options)
    listings = read_listings(config.data)
    spec = ModelSpec(config.model, config.features, build_alphabet(transcripts(listings)))
    clips = check_corpus(listings, spec.alphabet, config.features, config.data).sets[0]
    return clips, Pipeline(spec, config.data, config.augmentation, folder)


def read_epoch(clips: ClipSet, pipeline: Pipeline, epoch: int) -> tuple[float, float]:
    """Audio seconds for each second of wall time, and for each second of processor time."""
    wall, processor = time.perf_counter(), time.process_time()
    played = pipeline.for_epoch(clips, 0, epoch)
    plan = batching.plan_epoch(played.frames, BATCH_SIZE, 0, epoch)
    for _ in pipeline.batches(played, plan, Draws(0, epoch, 0.0, 0.0)):
        pass
    audio_s = float(played.seconds.sum())
    return audio_s / (time.perf_counter() - wall), audio_s / (time.process_time() - processor)


def confine(cores: list[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        try:
            os.sched_setaffinity(int(thread), cores)
        except ProcessLookupError:  # a reader of the last epoch, which has just ended
            continue


def print_speeds(csv: str, folder: Path, repeats: int) -> None:
    rows = {
        "cached log-mel, SpecAugment": opened(csv, feature_cache=folder / "logmel", **LOGMEL, **MASKS),
        "cached log-mel, SpecAugment, 3 speeds": opened(csv, folder, **LOGMEL, **MASKS, **SPEEDS),
        "cached MFCC, SpecAugment": opened(csv, feature_cache=folder / "mfcc", **MASKS),
        "no cache, log-mel": opened(csv, **LOGMEL),
        "no cache, MFCC": opened(csv),
    }
    allowed = sorted(os.sched_getaffinity(0))[: machine.usable_cores()]
    counts = sorted({len(allowed), *(n for n in (1, 2, 4, 8) if n < len(allowed))})
    epochs: dict[tuple[str, int], Callable[[], tuple[float, float]]] = {}
    for name, (clips, pipeline) in rows.items():
        read_epoch(clips, pipeline, 1)  # fills the cache with all that a repeat of this epoch reads
        epochs |= {(name, count): functools.partial(read_epoch, clips, pipeline, 1) for count in counts}
    rates: dict[tuple[str, int], list[tuple[float, float]]] = {key: [] for key in epochs}
    for _ in range(repeats):  # interleaved, so that a busy spell hits every row alike
        for (name, count), run in epochs.items():
            confine(allowed[:count])
            rates[name, count].append(run())
    confine(allowed)
    print(f"{csv}, batch {BATCH_SIZE}, {machine.cpu_name()}: audio seconds per second, median (range) of {repeats}\n")
    print("| Input | Cores | Wall time | Processor time |\n|---|---:|---:|---:|")
    for (name, count), pairs in rates.items():
        wall, processor = zip(*pairs, strict=True)
        spread = f"{statistics.median(wall):,.0f} ({min(wall):,.0f} to {max(wall):,.0f})"
        print(f"| {name} | {count} | {spread} | {statistics.median(processor):,.0f} |")


def padding(clips: ClipSet, pipeline: Pipeline, batch_s: int) -> str:
    batch_frames = batch_s * 1000 // pipeline.spec.features.feature_win_step
    shares, shapes = [], set()
    for epoch in range(1, PLANNED_EPOCHS + 1):
        frames = pipeline.for_epoch(clips, 0, epoch).frames
        plan = batching.plan_epoch(frames, BATCH_SIZE, 0, epoch, batch_frames)
        shares.append(batching.padding_share(frames, plan))
        shapes |= {(len(batch), batching.padded_frames(frames[batch].max())) for batch in plan}
    return f"{np.mean(shares):.1%} ({len(shapes)})"


def print_padding(csvs: list[str]) -> None:
    print(f"\nPadding (distinct shapes) over {PLANNED_EPOCHS} epochs\n")
    print(f"| Corpus | Features | {BATCH_SIZE} clips | {' | '.join(f'{s} s' for s in BATCH_SECONDS)} |")
    print("|---|---|" + "---:|" * (1 + len(BATCH_SECONDS)))
    for csv in csvs:
        for name, options in {"20 ms": {}, "10 ms": LOGMEL, "10 ms, 3 speeds": LOGMEL | SPEEDS}.items():
            clips, pipeline = opened(csv, **options)
            cells = " | ".join(padding(clips, pipeline, batch_s) for batch_s in (0, *BATCH_SECONDS))
            print(f"| {Path(csv).resolve().parent.name} | {name} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csvs", nargs="+", metavar="CSV")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    machine.keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        print_speeds(arguments.csvs[0], Path(folder), arguments.repeats)
    print_padding(arguments.csvs)


if __name__ == "__main__":
    main()
