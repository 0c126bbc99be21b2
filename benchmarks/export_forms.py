"""The ONNX export of a run in float32 and in 8 bits: its size, its speed, and its CER here and in sherpa-onnx.

    python benchmarks/export_forms.py RUN corpus/dev.csv

RUN is anything that --checkpoint_dir takes. Decoding is greedy, and speed is CPU time on one thread.
"""

import argparse
import sys
import tempfile
import time
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import sherpa_onnx
from rapidfuzz.distance import Levenshtein

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from deepspeech_tf.checkpoints import exported
from deepspeech_tf.checkpoints.sources import load_for_use
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.export import sherpa
from deepspeech_tf.export.folder import waveform_graph
from deepspeech_tf.export.onnx.quantize import quantize
from deepspeech_tf.models.build import build_model

FORMS = ("float32", "8-bit")


def cer(truth: list[str], texts: list[str]) -> float:
    return sum(map(Levenshtein.distance, truth, texts)) / sum(map(len, truth))


def in_sherpa(model: Path, tokens: Path, clips: list[np.ndarray], rate: int) -> Iterator[str]:
    recognizer = sherpa_onnx.OfflineRecognizer.from_omnilingual_asr_ctc(str(model), str(tokens))
    for samples in clips:
        stream = recognizer.create_stream()
        stream.accept_waveform(rate, samples)
        recognizer.decode_stream(stream)
        yield " ".join(unicodedata.normalize("NFC", stream.result.text).split())


def main(arguments: argparse.Namespace, folder: Path) -> None:
    spec, weights = load_for_use(Config.of(checkpoint_dir=arguments.run))
    rate, decoder = spec.features.audio_sample_rate, GreedyDecoder(spec.alphabet)
    rows = read_manifest(arguments.dev_file)[:: arguments.every]
    clips, truth = [row.read(rate).samples for row in rows], [row.transcript for row in rows]
    seconds = sum(map(len, clips)) / rate
    exact, model, tokens = (
        waveform_graph(build_model(spec, weights), spec),
        folder / "model.onnx",
        folder / "tokens.txt",
    )
    tokens.write_bytes(sherpa.tokens(spec.alphabet))
    print(f"{spec.family.describe()}: {exact.size_bytes / 1e6:.1f} MB in float32. {len(clips)} clips, {seconds:.0f} s")
    print("| Weights | MB | Times real time | CER | CER in sherpa-onnx | Same text there |\n|---|--:|--:|--:|--:|--:|")
    for form in arguments.forms:
        with model.open("wb") as file:
            (exact if form == "float32" else quantize(exact)).write(file)
        session, start = exported.open_session(model, 1), time.process_time()
        texts = [decoder.decode(exported.logits(session, samples)) for samples in clips]
        speed = seconds / (time.process_time() - start)
        del session
        cells = [form, f"{model.stat().st_size / 1e6:.1f}", f"{speed:.1f}", f"{cer(truth, texts):.2%}", "", ""]
        if not arguments.without_sherpa:
            theirs = list(in_sherpa(model, tokens, clips, rate))
            cells[-2:] = f"{cer(truth, theirs):.2%}", f"{sum(map(str.__eq__, texts, theirs))} of {len(texts)}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("dev_file")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth clip")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--without_sherpa", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
