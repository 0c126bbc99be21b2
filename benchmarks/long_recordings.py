"""Join a set's clips into one recording, with pauses and noise, and compare `transcribe` on it with its clips.

The clips are cut from that same recording, noise included, and are read whole, in batches, as `evaluate` reads them.
They are timed twice: to their text alone, and to the words' times and confidences that `transcribe` gives as well.
Decoding is greedy. Times are CPU seconds from the audio file to the text, once the model is loaded and warmed up.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from rapidfuzz.distance import Levenshtein

import runs
from deepspeech_tf import api
from deepspeech_tf.data.audio.pauses import Piece
from deepspeech_tf.data.audio.reading import read_audio
from deepspeech_tf.data.manifests.csv import read_csv

Spans = list[tuple[int, int]]


def join(clips: list[np.ndarray], rate: int, pauses_s: list[float], snr_db: float) -> tuple[np.ndarray, Spans]:
    """Half of the noise is hiss, and half is 50 Hz hum with its harmonics."""
    random, parts, spans, position = np.random.default_rng(0), [], [], 0
    for clip in clips:
        pause = np.zeros(round(random.uniform(*pauses_s) * rate), np.float32)
        parts += [pause, clip]
        position += len(pause) + len(clip)
        spans.append((position - len(clip), position))
    recording = np.concatenate(parts)
    phase = 2 * np.pi * 50 / rate * np.arange(rate)
    hum = sum(np.sin(number * phase) / number for number in range(1, 10))
    level = np.median([np.std(clip) for clip in clips]) * 10 ** (-snr_db / 20) / np.sqrt(2)
    for second in np.split(recording, range(rate, len(recording), rate)):
        second += level * (hum[: len(second)] / np.std(hum) + random.normal(size=len(second)))
    return recording.clip(-1, 1), spans


def error_rates(reference: str, result: str) -> str:
    cer = Levenshtein.distance(reference, result) / len(reference)
    wer = Levenshtein.distance(reference.split(), result.split()) / len(reference.split())
    return f"{cer:.2%} | {wer:.2%}"


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.process_time()
    return work(), time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder with dev.csv and test.csv")
    parser.add_argument("run")
    parser.add_argument("--split", default="dev", help="the name of the CSV")
    parser.add_argument("--clips", type=int, help="use so many, evenly spread, and each several times if need be")
    parser.add_argument("--pauses", type=float, nargs=2, default=[0.3, 2.0], help="the shortest and longest, in s")
    parser.add_argument("--snr", type=float, default=30, help="speech over noise, in dB")
    args = parser.parse_args()

    model = api.load_model(args.run, greedy=True, automatic_mixed_precision=True)
    rate, samples = model.sample_rate, read_csv(str(args.corpus / f"{args.split}.csv"))
    samples = [samples[index] for index in np.linspace(0, len(samples) - 1, args.clips or len(samples), dtype=int)]
    recording, spans = join([each.read(rate).samples for each in samples], rate, args.pauses, args.snr)
    model.transcribe(recording[: spans[0][1]])

    with tempfile.TemporaryDirectory() as folder:
        for name, (start, end) in [("long", (0, len(recording))), *enumerate(spans)]:
            soundfile.write(f"{folder}/{name}.wav", recording[start:end], rate)
        whole, whole_s = timed(lambda: model.transcribe(f"{folder}/long.wav"))
        clips = (Piece(*span, read_audio(f"{folder}/{name}.wav", rate).samples) for name, span in enumerate(spans))
        logits, network_s = timed(lambda: list(model.runner.logits(clips)))
    texts, text_s = timed(lambda: [model.decoder.decode(each.logits) for each in logits])
    _, words_s = timed(lambda: [model.utterance(each) for each in logits])

    reference = " ".join(each.transcript for each in samples)
    as_clips = f"{len(spans)} | {error_rates(reference, ' '.join(filter(None, texts)))}"
    print(f"{runs.describe_cpu()}; {whole.duration_s:.0f} s; {model.shape}\n")
    print("| read as | pieces | CER | WER | CPU s |\n|---|---:|---:|---:|---:|")
    print(f"| clips, to text | {as_clips} | {network_s + text_s:.2f} |")
    print(f"| clips, to words | {as_clips} | {network_s + words_s:.2f} |")
    print(f"| one recording | {len(whole.utterances)} | {error_rates(reference, whole.text)} | {whole_s:.2f} |")


if __name__ == "__main__":
    main()
