"""The `pretrained` recipe from the command to the model: its test CER, time and memory, and the time that it stated.

    python benchmarks/pretrained.py mdw_mboshi --train train_10min.csv
    python benchmarks/pretrained.py ru_festvox --minutes 10

The encoder must be downloaded already. Unless --keep_cache is given, its outputs are computed afresh.
"""

import argparse
import json
import re
import resource
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import runs
from transfer import subset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder with train.csv, dev.csv, test.csv and alphabet.txt")
    parser.add_argument("--train", default="train.csv", help="the training file in that folder")
    parser.add_argument("--minutes", type=float, help="train on a random part of train.csv that is so long")
    parser.add_argument("--flags", default="--config pretrained")
    parser.add_argument("--keep_cache", action="store_true", help="use the encoder's outputs from earlier runs")
    parser.add_argument("--work", type=Path, default=runs.ROOT / "benchmarks/work/pretrained")
    arguments = parser.parse_args()
    corpus, train_file = arguments.corpus.resolve(), arguments.corpus.resolve() / arguments.train
    folder = arguments.work / f"{corpus.name}-{f'{arguments.minutes:g}min' if arguments.minutes else train_file.stem}"
    if arguments.minutes:
        train_file = Path(f"{folder}.csv")
        subset(corpus, arguments.minutes, train_file)
    cache = Path(f"{folder}-encoded")
    flags = arguments.flags if arguments.keep_cache else f"{arguments.flags} --feature_cache {cache}"
    figures = runs.train(folder, corpus, flags, train_file)
    figures["peak_gb"] = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    figures["stated"] = re.findall(r"take about [^:]*", Path(f"{folder}.log").read_text())
    figures |= {f"test_{name}": rate for name, rate in runs.test(folder, corpus).items()}
    shutil.rmtree(cache, ignore_errors=True)
    print(json.dumps({"run": folder.name, "machine": runs.describe_cpu(), **figures}, indent=1))


if __name__ == "__main__":
    main()
