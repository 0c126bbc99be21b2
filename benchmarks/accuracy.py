"""Train a recipe from scratch on a corpus, and score its test set once.

The corpus is a folder with train.csv, dev.csv, test.csv and alphabet.txt. Every choice is made on dev: the checkpoint,
and with --scorer the weights of a language model that is built from the training text. The time is that of the whole
`train` command, from an empty feature cache.
"""

import argparse
import statistics
from pathlib import Path

import runs
from deepspeech_tf.data.manifests.csv import read_csv


def tuned_scorer(folder: Path, corpus: Path) -> Path:
    text, scorer, log = folder / "text.txt", folder / "train.scorer", Path(f"{folder}.log")
    if not (folder / "test-scorer.json").exists():
        text.write_text("".join(f"{sample.transcript}\n" for sample in read_csv(str(corpus / "train.csv"))), "utf-8")
        runs.command(
            "build_scorer",
            log,
            "--input_txt",
            text,
            "--alphabet_config_path",
            corpus / "alphabet.txt",
            "--package",
            scorer,
        )
        flags = ("--checkpoint_dir", folder, "--dev_files", corpus / "dev.csv", "--dev_batch_size", 8)
        (folder / "tuning.txt").write_text(runs.command("tune", log, *flags, "--scorer_path", scorer))
    return scorer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("recipe")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--scorer", action="store_true", help="also test with a language model")
    parser.add_argument("--flags", default="", help='more flags for train, as in --flags="--epochs 20"')
    parser.add_argument("--dev_only", action="store_true", help="leave the test set alone, while settings are open")
    parser.add_argument("--work", type=Path, default=runs.ROOT / "benchmarks" / "work" / "accuracy")
    args = parser.parse_args()

    rows = {}
    for seed in args.seeds:
        name = "-".join(word.strip("-") for word in (args.corpus.resolve().name, args.recipe, *args.flags.split()))
        folder = args.work / f"{name.replace('/', '_')}-seed{seed}"
        row = runs.train(folder, args.corpus, f"--config {args.recipe} --random_seed {seed} {args.flags}")
        if not args.dev_only:
            row |= {f"test_{key}": value for key, value in runs.test(folder, args.corpus).items()}
            if args.scorer:
                row["scorer_wer"] = runs.test(folder, args.corpus, tuned_scorer(folder, args.corpus))["wer"]
        rows[str(seed)] = row

    print(f"{runs.describe_cpu()}, in {row['precision']}\n")
    keys = [key for key in row if key != "precision" and all(each[key] is not None for each in rows.values())]
    rows["mean"] = {key: statistics.fmean(each[key] for each in rows.values()) for key in keys}
    print(f"| seed | {' | '.join(keys)} |\n" + "|---" * (len(keys) + 1) + "|")
    for name, row in rows.items():
        print(f"| {name} |", *(f"{row[key]:{'.1f' if 'minutes' in key else '.2%'}} |" for key in keys))


if __name__ == "__main__":
    main()
