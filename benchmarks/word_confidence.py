"""How well a word's confidence tells right words from wrong ones. The target is an area under the ROC curve of 0.85.

    python benchmarks/word_confidence.py CORPUS_FOLDER RUN

It calibrates on dev.csv and scores test.csv. Their logits are kept as RUN-dev.npz and RUN-test.npz.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from deepspeech_tf import preflight
from deepspeech_tf.checkpoints import sources
from deepspeech_tf.config.load import Config
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.decoding.run import decoder_for_run
from deepspeech_tf.inference import confidence


def logits_of(run: Path, corpus: Path, split: str) -> tuple[list[np.ndarray], list[str]]:
    path = Path(f"{run}-{split}.npz")
    if not path.exists():
        from deepspeech_tf import job
        from deepspeech_tf.devices import runtime

        config, listings = preflight.check(Config.of(checkpoint_dir=run, test_files=corpus / f"{split}.csv"))
        evaluator, sets = job.evaluator_for(
            config, listings, runtime.start(config.devices), *sources.load_for_use(config)
        )
        [clips] = sets.sets
        arrays = {f"logits_{index}": logits for index, logits, _ in evaluator.logits(clips, 8)}
        np.savez(path, texts=[sample.transcript for sample in clips.samples], **arrays)
    with np.load(path) as stored:
        texts = stored["texts"].tolist()
        return [stored[f"logits_{index}"] for index in range(len(texts))], texts


def area_under_roc(values: np.ndarray, right: np.ndarray) -> float:
    """The chance that a right word has a higher value than a wrong one. Ties count half."""
    wrong = np.sort(values[~right])
    below, not_above = (np.searchsorted(wrong, values[right], side) for side in ("left", "right"))
    return float((below + not_above).mean() / 2 / len(wrong))


def calibration_error(values: np.ndarray, right: np.ndarray) -> float:
    """The mean distance between confidence and the share of right words, in ten bins of equal width."""
    return float(np.abs(np.bincount(np.minimum(10 * values, 9).astype(int), values - right)).sum() / len(values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--scorer_path", help="in place of the run's own")
    args = parser.parse_args()
    config = Config.of(checkpoint_dir=args.run, scorer_path=args.scorer_path)
    spec, weights = sources.load_for_use(config)
    dev, test = (logits_of(args.run, args.corpus, split) for split in ("dev", "test"))
    decoders = (GreedyDecoder(spec.alphabet), decoder_for_run(config, spec, weights))

    print("| Decoder | Words | Wrong | Area under ROC | Uncalibrated | Calibration error | Uncalibrated |")
    print("|---|---|---|---|---|---|---|")
    for decoder in {each.identity: each for each in decoders}.values():
        raters, rows, verdicts = (confidence.fit(decoder, *dev), confidence.Confidence(decoder)), [], []
        for logits, text in zip(*test, strict=True):
            search = decoder.start()
            search.feed(logits)
            hypothesis = search.best()
            words = confidence.word_spans(hypothesis.labels, spec.alphabet)
            rated = [rater.of_labels(logits, hypothesis) for rater in raters]
            rows += [[values[word.start] for values in rated] for word in words]
            verdicts += confidence.are_right(words, text, spec.alphabet).tolist()
        right = np.array(verdicts)
        figures = [f(values, right) for f in (area_under_roc, calibration_error) for values in np.array(rows).T]
        cells = [decoder.description, len(right), f"{1 - right.mean():.0%}", *(f"{each:.3f}" for each in figures)]
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
