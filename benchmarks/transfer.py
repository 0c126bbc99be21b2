"""Does fine-tuning beat training from scratch on ten minutes of a new language?

Trains a source model on one corpus, then trains on a few minutes of another: from scratch, from the source with
each number of layers dropped, and from a published model with its lower layers frozen. Each corpus is a folder with
train.csv, dev.csv, test.csv and alphabet.txt. The dev set picks each run's epoch; the test set is scored once a run.
Finished runs are kept in --work and not repeated.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

from measure import describe_cpu

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from deepspeech_tf.manifests.csv import read_csv, write_csv  # noqa: E402
from deepspeech_tf.runlog import read_run  # noqa: E402

NETWORK = "--n_hidden 192 --layer_norm"
SOURCE = f"{NETWORK} --train_batch_size 12 --learning_rate 0.002 --dropout_rate 0.05"
# One schedule for every row of the small network, so that only the starting weights differ.
TARGET = (
    "--train_batch_size 4 --learning_rate 0.002 --dropout_rate 0.25 --epochs 60 --es_min_delta 0.5 "
    "--early_stop --es_epochs 6 --reduce_lr_on_plateau --plateau_epochs 3 --plateau_reduction 0.3"
)
PUBLISHED = (
    "--drop_source_layers 1 --freeze_source_layers 4 --train_batch_size 1 --learning_rate 0.0002 --dropout_rate 0.05 "
    "--dev_batch_size 16 --test_batch_size 16 --max_to_keep 1"
)


def subset(corpus: Path, minutes: float, path: Path) -> None:
    samples = read_csv(str(corpus / "train.csv"))
    random.Random(0).shuffle(samples)
    rows, seconds = [], 0.0
    while samples and seconds < minutes * 60:
        sample = samples.pop()
        rows.append((sample.path, sample.transcript))
        seconds += len(sample.read(16000).samples) / 16000
    write_csv(path, rows)


def train(folder: Path, corpus: Path, train_csv: Path, flags: str, source: Path | None = None) -> dict[str, Any]:
    if not (folder / "finished.json").exists():
        print(f"Training {folder.name}; see {folder}.log", file=sys.stderr, flush=True)
        paths = {
            "train_files": train_csv,
            "dev_files": corpus / "dev.csv",
            "test_files": corpus / "test.csv",
            "alphabet_config_path": corpus / "alphabet.txt",
            "load_checkpoint_dir": source or folder,
            "save_checkpoint_dir": folder,
            "summary_dir": folder / "summaries",
            "feature_cache": folder.parent / "features",
        }
        command = [sys.executable, str(ROOT / "bin" / "train.py"), "--dev_batch_size=8", "--test_batch_size=8"]
        with open(f"{folder}.log", "a") as log:
            command += [*flags.split(), *(f"--{name}={path}" for name, path in paths.items())]
            subprocess.run(command, stdout=log, stderr=log, check=True)
    run = read_run(folder)
    epochs, test = run.events("epoch"), run.events("test")[-1]
    best = [epoch for epoch in epochs if epoch["best"]][-1]
    return {
        "best_epoch": best["epoch"],
        "epochs": len(epochs),
        "dev_cer": best["dev_cer"],
        "test_cer": test["cer"],
        "test_wer": test["wer"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source_corpus", type=Path)
    parser.add_argument("target_corpus", type=Path)
    parser.add_argument("--published", type=Path, help="a full-size model: .tflite, .pb, .pbmm or a checkpoint")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--source_epochs", type=int, default=8)
    parser.add_argument("--published_epochs", type=int, default=4)
    parser.add_argument("--only", nargs="+", metavar="RUN", help="such as: source scratch drop1 published")
    parser.add_argument("--work", type=Path, default=ROOT / "benchmarks" / "work" / "transfer")
    args = parser.parse_args()

    few, source = args.work / "target.csv", args.work / "source"
    subset(args.target_corpus, args.minutes, few)
    target = (args.target_corpus, few)
    runs: dict[str, tuple[Any, ...]] = {
        "source": (args.source_corpus, args.source_corpus / "train.csv", f"{SOURCE} --epochs {args.source_epochs}"),
        "scratch": (*target, f"{TARGET} {NETWORK}"),
        **{f"drop{n}": (*target, f"{TARGET} --drop_source_layers {n}", source) for n in range(1, 6)},
        "drop1-freeze3": (*target, f"{TARGET} --drop_source_layers 1 --freeze_source_layers 3", source),
    }
    if args.published:
        runs["published"] = (*target, f"{PUBLISHED} --epochs {args.published_epochs}", args.published)
    results = {name: train(args.work / name, *run) for name, run in runs.items() if name in (args.only or runs)}
    (args.work / "results.json").write_text(json.dumps(results, indent=1))

    print(f"{describe_cpu()}\n")
    print("| Run | Best epoch, of | Dev CER | Test CER | Test WER | Test CER against scratch |\n" + "|---" * 6 + "|")
    for name, row in results.items():
        compared = "scratch" in results and name not in ("source", "scratch")
        change = f"{row['test_cer'] / results['scratch']['test_cer'] - 1:+.0%}" if compared else ""
        rates = " | ".join(f"{row[key]:.1%}" for key in ("dev_cer", "test_cer", "test_wer"))
        print(f"| {name} | {row['best_epoch']}, {row['epochs']} | {rates} | {change} |")


if __name__ == "__main__":
    main()
