"""Does fine-tuning beat training from scratch on ten minutes of a new language, and with which settings?

The source is a finished run, such as the one that `accuracy.py en_librispeech small-corpus` leaves. The target is a
folder with train.csv, dev.csv, test.csv and alphabet.txt. Each row is the `finetune` recipe with some flags. The dev
set picks each row's checkpoint, and the best row, which the recipe follows. Only that and the run from scratch are
tested.
"""

import argparse
import random
from pathlib import Path

import runs
from deepspeech_tf.data.manifests.csv import read_csv, write_csv

_MASKS = "spec_augment[freq_masks=2,freq_width=6,time_masks_per_second=0.7,time_width=120]"
_AUGMENTED = f"--learning_rate 0.005 --speed_factors 0.9,1,1.1 --augment {_MASKS}"
ROWS = {
    "augmented": _AUGMENTED,
    "augmented, drop 3": f"{_AUGMENTED} --drop_source_layers 3",
    "augmented, freeze 3": f"{_AUGMENTED} --freeze_source_layers 3",
    "augmented, rate 0.015": f"{_AUGMENTED} --learning_rate 0.015",
    "augmented, AdamW": f"{_AUGMENTED} --optimizer adamw --learning_rate 0.003 --weight_decay 0.01",
    "plain": "--learning_rate 0.005 --speed_factors= --augment=",
    "plain, rate 0.002": "--learning_rate 0.002 --speed_factors= --augment=",
    "masks": f"--learning_rate 0.005 --speed_factors= --augment {_MASKS}",
}


def subset(corpus: Path, minutes: float, path: Path) -> None:
    samples = list(read_csv(str(corpus / "train.csv")))
    random.Random(0).shuffle(samples)
    rows, seconds = [], 0.0
    while samples and seconds < minutes * 60:
        sample = samples.pop()
        rows.append((sample.path, sample.transcript))
        seconds += len(sample.read(16000).samples) / 16000
    write_csv(path, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a save folder")
    parser.add_argument("target", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--dev_only", action="store_true", help="leave the test set alone, while settings are open")
    parser.add_argument("--work", type=Path, default=runs.ROOT / "benchmarks" / "work" / "transfer")
    args = parser.parse_args()

    few = args.work / "target.csv"
    subset(args.target, args.minutes, few)
    flags = {name: f"--config finetune --load_checkpoint_dir '{args.source}' {more}" for name, more in ROWS.items()}
    flags["from scratch"] = "--config small-corpus --train_batch_seconds 20 --epochs 60"
    folders = {name: args.work / name.replace(",", "").replace(" ", "-") for name in flags}
    cache = f"--feature_cache '{args.work / 'features'}'"
    rows = {name: runs.train(folders[name], args.target, f"{flags[name]} {cache}", few) for name in flags}
    best = min(ROWS, key=lambda name: rows[name]["dev_cer"])
    tested = {name: runs.test(folders[name], args.target) for name in ("from scratch", best) if not args.dev_only}

    print(f"{runs.describe_cpu()}\n\n| Run | Dev CER | Test CER | Test WER | Against scratch |\n" + "|---" * 5 + "|")
    for name, row in rows.items():
        cells = ["", "", ""]
        if test := tested.get(name):
            cells = [
                f"{test['cer']:.1%}",
                f"{test['wer']:.1%}",
                f"{test['cer'] / tested['from scratch']['cer'] - 1:+.0%}",
            ]
        print(f"| {name} | {row['dev_cer']:.1%} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
