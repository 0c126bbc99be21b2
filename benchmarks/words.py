"""Word errors with a run's scorer, how well its confidences find the wrong words, and what `audit` finds.

    python benchmarks/words.py --case CORPUS_FOLDER RUN TRAINING.csv [--case ...] \\
        --pyctcdecode_python VENV/bin/python --audit WORK_FOLDER

The scorer has the training text alone. It is tuned and calibrated on dev.csv as `train` does it, and scored on
test.csv. Their logits are kept as RUN-dev.npz and RUN-test.npz, so the network runs only if those are missing.
pyctcdecode's Python needs kenlm, rapidfuzz and scipy too. It gets the same n-grams of words, as an ARPA file.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import planted_errors
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.scorer import ScorerOptions
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.manifests.read import iterate_manifest
from deepspeech_tf.decoding import run_scorer, tuning
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.decoding.edits import count_edits
from deepspeech_tf.decoding.lm.build import from_corpus
from deepspeech_tf.decoding.lm.corpus import Transcripts, read_corpus
from deepspeech_tf.decoding.lm.ngrams import NgramModel
from deepspeech_tf.inference import confidence

Row = dict[str, str]  # a table's cells, by their headings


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


def halves(dev_path: Path, folder: Path) -> list[Path]:
    """The even and the odd clips of the dev set, in the place of dev and test."""
    clips, paths = read_logits(dev_path), [folder / "even.npz", folder / "odd.npz"]
    for start, path in enumerate(paths):
        texts, logits = zip(*clips[start::2], strict=True)
        arrays = {f"logits_{number}": each for number, each in enumerate(logits)}
        np.savez(path, texts=texts, labels=np.load(dev_path)["labels"], **arrays)
    return paths


def arpa_text(model: NgramModel) -> str:
    lines = ["\\data\\", *(f"ngram {length}={len(level.keys)}" for length, level in enumerate(model.levels, 1))]
    ngrams, size = [""], len(model.words)
    for length, level in enumerate(model.levels, 1):
        ngrams = [f"{model.words[key % size]} {ngrams[key // size]}".strip() for key in level.keys.tolist()]
        backoffs = [f"\t{each}" if length < len(model.levels) else "" for each in level.backoffs]
        lines += ["", f"\\{length}-grams:", *map("{}\t{}{}".format, level.log_probs, ngrams, backoffs)]
    return "\n".join([*lines, "", "\\end\\", ""])


def rates_of(test: tuning.Clips, results: list[str]) -> np.ndarray:
    """WER and CER, in percent."""
    edits = np.sum([count_edits(text, result) for (text, _), result in zip(test, results, strict=True)], axis=0)
    return 100 * edits[:2] / edits[2:]


def decoded(test: tuning.Clips, decoder: Decoder) -> tuple[list[str], float]:
    """The texts, and the CPU seconds that they took."""
    decoder.decode(test[0][1])  # loads the compiled code
    started = time.process_time()
    return [decoder.decode(logits) for _, logits in test], time.process_time() - started


def pyctcdecode(python: str, model: NgramModel, paths: list[Path], folder: Path) -> tuple[list[str], float]:
    (folder / "lm.arpa").write_text(arpa_text(model), encoding="utf-8")
    command = [python, Path(__file__).parent / "contenders" / "pyctc.py", folder / "lm.arpa", *paths]
    theirs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return theirs["texts"], theirs["seconds"]


def area_under_roc(values: np.ndarray, right: np.ndarray) -> float:
    """The chance that a right word has a higher value than a wrong one. Ties count half."""
    wrong = np.sort(values[~right])
    below, not_above = (np.searchsorted(wrong, values[right], side) for side in ("left", "right"))
    return float((below + not_above).mean() / 2 / len(wrong))


def calibration_error(values: np.ndarray, right: np.ndarray) -> float:
    """The mean distance between confidence and the share of right words, in ten bins of equal width."""
    return float(np.abs(np.bincount(np.minimum(10 * values, 9).astype(int), values - right)).sum() / len(values))


def confidence_row(decoder: Decoder, dev: tuning.Clips, test: tuning.Clips) -> Row:
    texts, logits = zip(*dev, strict=True)
    rater, rated, verdicts = confidence.fit(decoder, logits, texts), [], []
    for text, clip in test:
        search = decoder.start()
        search.feed(clip)
        hypothesis = search.best()
        words, of_labels = confidence.word_spans(hypothesis.labels, decoder.alphabet), rater.of_labels(clip, hypothesis)
        rated += [of_labels[word.start] for word in words]
        verdicts += confidence.are_right(words, text, decoder.alphabet).tolist()
    values, right = np.array(rated), np.array(verdicts)
    return {
        "Words": f"{len(right):,}",
        "Wrong": f"{1 - right.mean():.0%}",
        "Area under the ROC curve": f"{area_under_roc(values, right):.3f}",
        "Calibration error": f"{calibration_error(values, right):.3f}",
    }


def measure(paths: list[Path], train: Path, python: str | None, folder: Path) -> tuple[list[tuple[str, Row]], float]:
    """Rows, each with its table's title, and the share of the word errors that the scorer removes."""
    dev, test = map(read_logits, paths)
    alphabet = Alphabet(tuple(np.load(paths[0])["labels"].tolist()))
    text = Transcripts(str(train), [each.transcript for each in iterate_manifest(str(train))])
    corpus = read_corpus(ScorerOptions(), alphabet, TextOptions(), text, [each for each, _ in [*dev, *test]])
    model, content = from_corpus(corpus, ScorerOptions(), alphabet, quiet=True)
    untuned, tuned, started = folder / "untuned.scorer", folder / "run.scorer", time.process_time()
    untuned.write_bytes(content)
    run_scorer.keep_if_it_helps(content, tuned, "benchmark", dev, alphabet)
    times = {"Test frames": f"{sum(len(each) for _, each in test):,}", "Tuning": f"{time.process_time() - started:.0f}"}

    scorers = {"Greedy": "", "Default weights": str(untuned), "Scorer": str(tuned) if tuned.exists() else ""}
    decoders = {name: build_decoder(DecodingOptions(scorer_path=path), alphabet) for name, path in scorers.items()}
    results = {name: decoded(test, decoder) for name, decoder in decoders.items()}
    if python:
        results["pyctcdecode"] = pyctcdecode(python, model, paths, folder)
    rates = {name: rates_of(test, texts) for name, (texts, _) in results.items()}
    gain = 1 - rates["Scorer"][0] / rates["Greedy"][0]
    errors = {name: f"{wer:.1f} ({cer:.1f})" for name, (wer, cer) in rates.items()}
    rows = [
        ("WER (CER)", errors | {"Fewer word errors than greedy": f"{gain:.0%}"}),
        ("CPU seconds", times | {name: f"{seconds:.1f}" for name, (_, seconds) in results.items()}),
    ]
    for name in ("Greedy", "Scorer"):
        rows.append(("Confidence", {"Decoder": name} | confidence_row(decoders[name], dev, test)))
    return rows, gain


def audit_row(run: Path, train: Path, work: Path) -> Row:
    kinds = planted_errors.write_planted(train, work / "planted.csv", seed=0)
    counts = planted_errors.audit(run, work / "planted.csv", kinds)
    row = {name: f"{found} of {number}" for name, (number, found, _) in counts.items()}
    return row | {"with the right reason": str(counts["all"][2])}


def show(title: str, rows: list[Row]) -> None:
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print(f"{title}\n", *(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", nargs=3, type=Path, action="append", required=True, metavar=("CORPUS", "RUN", "CSV"))
    parser.add_argument("--pyctcdecode_python")
    parser.add_argument("--audit", type=Path, help="also audit planted errors, in this folder; takes minutes a case")
    parser.add_argument("--dev_only", action="store_true", help="tune on half of the dev set, and score the other")
    args = parser.parse_args()
    tables, gains = defaultdict(list), []
    for corpus, run, train in args.case:
        splits = ["dev"] if args.dev_only else ["dev", "test"]
        paths = [Path(f"{run}-{split}.npz") for split in splits]
        for split, path in zip(splits, paths, strict=True):
            if not path.exists():
                store_logits(run, corpus / f"{split}.csv", path)
        with tempfile.TemporaryDirectory() as folder:
            paths = halves(paths[0], Path(folder)) if args.dev_only else paths
            rows, gain = measure(paths, train, args.pyctcdecode_python, Path(folder))
        gains.append(gain)
        for title, row in rows:
            tables[title].append({"Run": run.name} | row)
    for title, rows in tables.items():
        show(title, rows)
    print(f"The scorer removes {np.mean(gains):.1%} of the word errors on average.\n", flush=True)
    if args.audit:
        rows = [{"Run": run.name} | audit_row(run, train, args.audit / run.name) for _, run, train in args.case]
        show("Planted errors in the top tenth of the audit", rows)


if __name__ == "__main__":
    main()
