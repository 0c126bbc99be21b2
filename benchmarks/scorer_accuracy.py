"""Decodes a run's test logits greedily, with scorers made from its training text alone, and with pyctcdecode.

    python benchmarks/scorer_accuracy.py CORPUS_FOLDER RUN --train train_1h.csv --pyctcdecode_python venv/bin/python

That Python needs pyctcdecode, kenlm, rapidfuzz and scipy. It gets the same n-grams of words, as an ARPA file. All
weights are tuned on dev.csv, ours as `train` does it. Logits are kept beside the run, as RUN-dev.npz and RUN-test.npz.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.scorer import ScorerOptions
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.manifests.read import iterate_manifest
from deepspeech_tf.decoding import run_scorer, tuning
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.decoding.lm.build import from_corpus
from deepspeech_tf.decoding.lm.corpus import Transcripts, read_corpus
from deepspeech_tf.decoding.lm.ngrams import NgramModel


def store_logits(run: Path, csv: Path, path: Path) -> None:
    from deepspeech_tf import job, preflight
    from deepspeech_tf.checkpoints import sources
    from deepspeech_tf.config.load import Config
    from deepspeech_tf.devices import runtime

    config, listings = preflight.check(Config.of(checkpoint_dir=run, test_files=csv))
    devices = runtime.start(config.devices)
    spec, weights = sources.load_for_use(config)
    evaluator, corpus = job.evaluator_for(config, listings, devices, spec, weights)
    logits = {f"logits_{index}": each for index, each, _ in evaluator.logits(corpus.sets[0], 8)}
    np.savez(path, texts=[each.transcript for each in corpus.sets[0].samples], labels=spec.alphabet.labels, **logits)


def read_logits(path: Path) -> tuning.Clips:
    stored = np.load(path)
    return [(text, stored[f"logits_{number}"]) for number, text in enumerate(stored["texts"].tolist())]


def arpa_text(model: NgramModel) -> str:
    lines = ["\\data\\", *(f"ngram {length}={len(level.keys)}" for length, level in enumerate(model.levels, 1))]
    ngrams, size = [""], len(model.words)
    for length, level in enumerate(model.levels, 1):
        ngrams = [f"{model.words[key % size]} {ngrams[key // size]}".strip() for key in level.keys.tolist()]
        backoffs = [f"\t{each}" if length < len(model.levels) else "" for each in level.backoffs]
        lines += ["", f"\\{length}-grams:", *map("{}\t{}{}".format, level.log_probs, ngrams, backoffs)]
    return "\n".join([*lines, "", "\\end\\", ""])


def show(name: str, test: tuning.Clips, results: list[str], seconds: float) -> None:
    texts = [text for text, _ in test]
    words = [text.split() for text in texts]
    wer = sum(map(Levenshtein.distance, words, map(str.split, results))) / sum(map(len, words))
    cer = sum(map(Levenshtein.distance, texts, results)) / sum(map(len, texts))
    print(f"| {name} | {wer:.1%} | {cer:.1%} | {seconds:.2f} |", flush=True)


def measure(name: str, test: tuning.Clips, options: DecodingOptions, alphabet: Alphabet) -> None:
    decoder = build_decoder(options, alphabet)
    decoder.decode(test[0][1])  # loads the compiled code
    started = time.process_time()
    results = [decoder.decode(logits) for _, logits in test]
    show(name, test, results, time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--train", default="train.csv", help="the CSV that the run was trained on")
    parser.add_argument("--pyctcdecode_python")
    args = parser.parse_args()
    paths = {name: Path(f"{args.run}-{name}.npz") for name in ("dev", "test")}
    for name, path in paths.items():
        if not path.exists():
            store_logits(args.run, args.corpus / f"{name}.csv", path)
    dev, test = map(read_logits, paths.values())
    alphabet = Alphabet(tuple(np.load(paths["dev"])["labels"].tolist()))
    text = Transcripts(args.train, [each.transcript for each in iterate_manifest(str(args.corpus / args.train))])
    corpus = read_corpus(ScorerOptions(), alphabet, TextOptions(), text, [each for each, _ in [*dev, *test]])
    model, content = from_corpus(corpus, ScorerOptions(), alphabet, quiet=True)

    print(f"{len(test)} clips, {sum(len(logits) for _, logits in test):,} frames\n")
    print("| Decoder | WER | CER | CPU seconds |\n|---|---|---|---|")
    measure("greedy", test, DecodingOptions(), alphabet)
    with tempfile.TemporaryDirectory() as folder:
        untuned, tuned, arpa = (Path(folder, name) for name in ("untuned.scorer", "run.scorer", "lm.arpa"))
        untuned.write_bytes(content)
        measure("default weights", test, DecodingOptions(scorer_path=str(untuned)), alphabet)
        started = time.process_time()
        run_scorer.keep_if_it_helps(content, tuned, "benchmark", dev, alphabet)
        name = f"tuned, in {time.process_time() - started:.0f} s"
        measure(name, test, DecodingOptions(scorer_path=str(tuned) if tuned.exists() else ""), alphabet)
        if args.pyctcdecode_python:
            arpa.write_text(arpa_text(model), encoding="utf-8")
            command = [
                args.pyctcdecode_python,
                Path(__file__).parent / "contenders" / "pyctc.py",
                arpa,
                *paths.values(),
            ]
            theirs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            show(f"pyctcdecode, {theirs['weights']}", test, theirs["texts"], theirs["seconds"])


if __name__ == "__main__":
    main()
