"""How reading and checking a corpus grow with its rows: CPU time and memory, with an empty and a filled cache.

    python benchmarks/corpus_scale.py [--rows 10000 100000 1000000] [--train]

Every row has a path of its own, but the paths lead through links to the same 1,000 files of demo speech. So the
disk's own time is not measured: the operating system keeps those files in memory.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import soundfile

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from deepspeech_tf.config.data import DataOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.data import batching
from deepspeech_tf.data.manifests import probe
from deepspeech_tf.data.manifests.cache import ClipCache
from deepspeech_tf.data.manifests.check import check_corpus
from deepspeech_tf.data.manifests.csv import iterate_csv, read_csv, write_csv
from deepspeech_tf.data.manifests.listing import alphabet_from_data, read_listings
from runs import script

FILES = 1000
RATE = 16000
BATCH_SIZE = 32
TRAINING_S = 20
MOST_ROWS_DECODED = 100_000  # beyond this the cache is filled directly, to keep the run short


def make_clips(folder: Path) -> list[tuple[str, str]]:
    """WAV files, and the name and transcript of each."""
    (folder / "audio").mkdir()
    demo = read_csv(str(ROOT / "data" / "en" / "train.csv"))[:100]
    sounds = [(sample.read(RATE).samples, sample.transcript) for sample in demo]
    clips = []
    for number, (samples, transcript) in zip(range(FILES), itertools.cycle(sounds)):
        clips.append((f"common_voice_en_{number:08}.wav", transcript))
        soundfile.write(folder / "audio" / clips[-1][0], samples.clip(-1, 1), RATE)
    write_csv(folder / "clips.csv", [(folder / "audio" / name, transcript) for name, transcript in clips])
    return clips


def make_corpus(folder: Path, clips: list[tuple[str, str]], rows: int) -> Path:
    path = folder / f"{rows}.csv"
    with path.open("w") as file:
        file.write("wav_filename,wav_filesize,transcript\n")
        for start in range(0, rows, FILES):
            (folder / f"{rows}-{start}").symlink_to("audio")
            file.writelines(f"{rows}-{start}/{name},0,{words}\n" for name, words in clips[: rows - start])
    return path


def fill_cache(corpus: Path) -> None:
    results = probe.probe_clips(iterate_csv(str(corpus.with_name("clips.csv"))), RATE)
    records = itertools.cycle([result.packed() for _, result in results if isinstance(result, probe.Probe)])
    rows = zip(iterate_csv(str(corpus)), records, strict=False)
    with contextlib.closing(probe.open_cache(RATE)) as cache:
        while chunk := list(itertools.islice(rows, 10_000)):
            cache.put(chunk)


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def start_up(corpus: Path) -> dict[str, float]:
    """All that `train` does to a corpus before its first step, and the plans of three epochs."""
    options, before, start = DataOptions(train_files=(str(corpus),)), resident_mb(), time.process_time()
    listings = read_listings(options)
    (clips,) = check_corpus(
        listings, alphabet_from_data(listings), FeatureOptions(), options, folder=corpus.parent
    ).sets
    clips.fingerprint()
    seconds, held = time.process_time() - start, resident_mb() - before
    start = time.process_time()
    for epoch in range(1, 4):
        batching.plan_epoch(clips.frames, BATCH_SIZE, 0, epoch)
    return {
        "clips": len(clips),
        "seconds": seconds,
        "held": held,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6 - before,
        "plan": (time.process_time() - start) / 3,
    }


def training_memory(corpus: Path) -> str:
    """Of a real `train` with a tiny network. The cache must be filled."""
    flags = f"--n_hidden 16 --train_batch_size {BATCH_SIZE} --device cpu --summary_dir {corpus.stem}.summaries".split()
    command = script("train", "--train_files", corpus, "--checkpoint_dir", f"{corpus}.run")
    with subprocess.Popen([*command, *flags], cwd=corpus.parent, stderr=subprocess.PIPE, text=True) as process:

        def megabytes(name: str) -> float:
            return int(re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024 / 1e6

        try:
            if not any(line.startswith("The first step took") for line in process.stderr or ()):
                sys.exit("Training ended before its first step.")
            first = megabytes("VmRSS")
            time.sleep(TRAINING_S)
            later, peak = megabytes("VmRSS"), megabytes("VmHWM")
            return f"{first:.0f} MB at step 1, {later:.0f} MB after {TRAINING_S} s, and {peak:.0f} MB at most"
        finally:
            process.kill()


def cache_rate(folder: Path) -> float:
    """Audio seconds of MFCCs that the cache gives for each second of CPU time."""
    samples, options = read_csv(str(folder / "clips.csv")), FeatureOptions()
    seconds = [soundfile.info(sample.path).duration for sample in samples]
    frame = bytes(4 * options.extractor.size)
    with contextlib.closing(ClipCache(folder / "features.sqlite", "")) as cache:
        frames = (int(each * RATE / options.hop_samples) for each in seconds)
        cache.put((sample, frame * count) for sample, count in zip(samples, frames, strict=True))
        start = time.process_time()
        served = sum(
            each for _ in range(10) for sample, each in zip(samples, seconds, strict=True) if cache.get(sample)
        )
        return served / (time.process_time() - start)


def in_new_process(function: Callable[[Path], Any], path: Path) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, (path,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--train", action="store_true", help="only measure the memory of a real training run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        clips = make_clips(folder)
        if arguments.train:
            for rows in arguments.rows:
                os.environ["XDG_CACHE_HOME"] = str(folder / f"cache-{rows}")
                fill_cache(corpus := make_corpus(folder, clips, rows))
                print(f"{rows:,} rows: {training_memory(corpus)}", flush=True)
            return
        print("| Rows | First start | Later starts | An epoch's plan | Memory held | Peak | The CSV |")
        print("|---:|---:|---:|---:|---:|---:|---:|")
        for rows in arguments.rows:
            os.environ["XDG_CACHE_HOME"] = str(folder / f"cache-{rows}")
            corpus, first = make_corpus(folder, clips, rows), "not run"
            if rows <= MOST_ROWS_DECODED:
                first = f"{in_new_process(start_up, corpus)['seconds']:.1f} s"
            else:
                in_new_process(fill_cache, corpus)
            later = in_new_process(start_up, corpus)
            print(
                f"| {later['clips']:,} | {first} | {later['seconds']:.2f} s | {later['plan']:.3f} s | "
                f"{later['held']:.0f} MB | {later['peak']:.0f} MB | {corpus.stat().st_size / 1e6:.0f} MB |",
                flush=True,
            )
        print(f"The feature cache gives {cache_rate(folder):,.0f} audio seconds a second.")


if __name__ == "__main__":
    main()
