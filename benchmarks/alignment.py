"""How many lines `align` places rightly, in a long recording with a rough text.

    python benchmarks/alignment.py CORPUS_FOLDER RUN --minutes 5

It joins the clips of the corpus's test.csv, with pauses of 0.2 to 2 s and noise, and runs the real command. A tenth of
the clips get no line. For every five lines, one that was never spoken is put in, from train.csv. A line is right if
both its times lie within 0.5 s of those of its speech, which are found in the clean clip by their loudness.

With `--logits FILE.npz` (logits_0..., texts, paths), stored logits take the place of RUN, and only the alignment is run
and timed. If the clips do not fill `--minutes`, they are drawn again and again.
"""

import argparse
import csv
import resource
import shlex
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from runs import command  # isort: skip. It puts the checkout on the path

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.audio.reading import read_audio
from deepspeech_tf.data.manifests.csv import read_csv
from deepspeech_tf.inference.align_search import hear
from deepspeech_tf.inference.align_text import Line
from deepspeech_tf.inference.alignment import align

RATE, TOLERANCE_S, NOISE_DB = 16000, 0.5, 30
Times = tuple[float, float]


class Clip(NamedTuple):
    text: str
    samples: np.ndarray
    speech: Times
    logits: np.ndarray | None = None


def read_clip(path: str, text: str, logits: np.ndarray | None = None) -> Clip:
    """Its speech lies from the first to the last 0.1 s that is near the top level, and well above the background."""
    samples, size = read_audio(path, RATE).samples, RATE // 50
    level_db = 10 * np.log10(samples[: len(samples) // size * size].reshape(-1, size).var(axis=1) + 1e-12)
    background_db, top_db = np.quantile(level_db, (0.1, 0.95))
    is_loud = level_db > np.clip(background_db + 10, top_db - 25, top_db - 15)
    is_loud[:5] = is_loud[-5:] = False  # the click of a recorder's button
    loud = np.flatnonzero(np.convolve(is_loud, np.ones(5), "valid") == 5)
    return Clip(text, samples, (loud[0] / 50, (loud[-1] + 5) / 50), logits)


def drawn(clips: Sequence[Clip], minutes: float, random: np.random.Generator) -> list[Clip]:
    return [clips[index] for _ in range(int(minutes) + 1) for index in random.permutation(len(clips))]


def lay_out(clips: Sequence[Clip], minutes: float, random: np.random.Generator) -> list[tuple[float, Clip]]:
    """Each clip with its start."""
    laid, time_s = [], 1.0
    for clip in clips:
        if time_s + len(clip.samples) / RATE > minutes * 60:
            break
        laid.append((time_s, clip))
        time_s += len(clip.samples) / RATE + round(random.uniform(0.2, 2), 2)
    return laid


def rough_text(
    laid: Sequence[tuple[float, Clip]], others: Sequence[str], random: np.random.Generator
) -> list[tuple[str, Times | None]]:
    """Each line with its true times, or None if it was never spoken."""
    kept = np.sort(random.permutation(len(laid))[round(len(laid) / 10) :])
    lines = [(clip.text, (at + clip.speech[0], at + clip.speech[1])) for at, clip in (laid[each] for each in kept)]
    for _ in range(round(len(lines) / 5)):
        lines.insert(random.integers(len(lines) + 1), (others[random.integers(len(others))], None))
    return lines


def score(lines: Sequence[tuple[str, Times | None]], rows: Sequence[tuple[int, float, float]]) -> dict[str, int]:
    """`rows` are the clips to train on: the number of the line, its start and its end."""
    found: dict[int, Times] = {}
    for number, start_s, end_s in rows:
        found[number] = (found.get(number, (start_s,))[0], end_s)
    spoken = {number: times for number, (_, times) in enumerate(lines, 1) if times}
    errors = np.array([np.subtract(found[number], times) for number, times in spoken.items() if number in found])
    errors = errors.reshape(-1, 2)
    return {
        "spoken lines": len(spoken),
        "placed": len(errors),
        f"within {TOLERANCE_S} s": int((np.abs(errors) <= TOLERANCE_S).all(axis=1).sum()),
        "cut by over 0.1 s": int((errors * [1, -1] > 0.1).any(axis=1).sum()),
        "unspoken lines": len(lines) - len(spoken),
        "of them kept": len(found.keys() - spoken.keys()),
    }


def by_command(
    run: str,
    more_flags: Sequence[str],
    laid: Sequence[tuple[float, Clip]],
    texts: Sequence[str],
    folder: Path,
    random: np.random.Generator,
) -> list[tuple[int, float, float]]:
    audio = np.zeros(round(laid[-1][0] * RATE) + len(laid[-1][1].samples) + RATE, np.float32)
    for start_s, clip in laid:
        audio[round(start_s * RATE) :][: len(clip.samples)] = clip.samples
    level = np.median([clip.samples.std() for _, clip in laid])
    for second in np.split(audio, range(RATE, len(audio), RATE)):
        second += random.normal(0, level / 10 ** (NOISE_DB / 20), len(second))
    folder.mkdir(parents=True, exist_ok=True)
    soundfile.write(folder / "talk.wav", audio.clip(-1, 1), RATE)
    (folder / "talk.txt").write_text("\n".join(texts), encoding="utf-8")
    flags = ("--checkpoint_dir", run, "--text", folder / "talk.txt", "--output_dir", folder)
    command("align", folder / "align.log", *flags, *more_flags, folder / "talk.wav")
    with (folder / "talk.csv").open(encoding="utf-8") as file:
        return [(int(row["line"]), float(row["start"]), float(row["end"])) for row in csv.DictReader(file)]


def from_logits(
    alphabet: Alphabet, laid: Sequence[tuple[float, Clip]], texts: Sequence[str], frame_s: float
) -> list[tuple[int, float, float]]:
    heard = hear(((at, at + len(clip.samples) / RATE, clip.logits) for at, clip in laid), alphabet, frame_s)
    alignment = align([Line(*each) for each in enumerate(texts, 1)], heard, alphabet, TextOptions(), 20)
    return [(each.line, each.start_s, each.end_s) for each in alignment.placed if not each.problem]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("run", nargs="?")
    parser.add_argument("--logits")
    parser.add_argument("--flags", default="", help="more flags for align")
    parser.add_argument("--split", default="test")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="keep the recording and the results here")
    options = parser.parse_args()
    if bool(options.run) == bool(options.logits):
        parser.error("name either a run or --logits")
    random = np.random.default_rng(options.seed)
    if options.logits:
        stored = np.load(options.logits)
        pairs = enumerate(zip(stored["paths"].tolist(), stored["texts"].tolist(), strict=True))
        clips = [read_clip(path, text, stored[f"logits_{index}"]) for index, (path, text) in pairs]
        clips = drawn(clips, options.minutes, random)
    else:
        clips = [read_clip(row.path, row.transcript) for row in read_csv(str(options.corpus / f"{options.split}.csv"))]
        if sum(len(clip.samples) for clip in clips) < options.minutes * 60 * RATE:
            clips = drawn(clips, options.minutes, random)
    laid = lay_out(clips, options.minutes, random)
    lines = rough_text(laid, [row.transcript for row in read_csv(str(options.corpus / "train.csv"))], random)
    texts = [text for text, _ in lines]
    if options.logits:
        alphabet = Alphabet(tuple(stored["labels"].tolist()))
        frame_s = round(float(np.median([len(clip.samples) / RATE / len(clip.logits) for _, clip in laid])), 2)
        from_logits(alphabet, laid[:2], texts[:2], frame_s)  # loads the kernels
        started, before_kb = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        rows = from_logits(alphabet, laid, texts, frame_s)
        grown_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kb
        print(f"CPU time: {time.process_time() - started:.1f} s\npeak memory grew by: {grown_kb / 1000:.0f} MB")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            rows = by_command(
                options.run, shlex.split(options.flags), laid, texts, options.folder or Path(scratch), random
            )
    for name, figure in score(lines, rows).items():
        print(f"{name}: {figure}")


if __name__ == "__main__":
    main()
