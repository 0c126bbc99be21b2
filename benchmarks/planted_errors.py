"""How many planted errors `audit` puts in the top tenth of its list. The target is 85%.

    python benchmarks/planted_errors.py CORPUS/train.csv WORK_FOLDER --run RUN
    python benchmarks/planted_errors.py CORPUS/train.csv WORK_FOLDER --train "--config small-corpus"

5% of the clips get an error, of four kinds in turn. --train first trains a model on them, errors and all. --run will do
only for a head on a frozen encoder, since `audit` then trains fresh heads and uses nothing that the run learnt.
"""

import argparse
import csv
import dataclasses
import random
import shlex
from pathlib import Path

import runs
from deepspeech_tf.data.manifests.csv import read_csv, write_csv
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.tools.audit.mismatch import ADDED, CUT, MISSING, OTHER_TEXT

KINDS = (OTHER_TEXT, MISSING, ADDED, CUT)
SHARE = 0.05


def spoilt(sample: Sample, kind: str, corpus: list[Sample], rng: random.Random) -> Sample:
    """One to three words in a row go or come, or the last 25 to 50% of the audio goes."""
    if kind == CUT:
        seconds = len(sample.read(16000).samples) / 16000
        start = sample.start or 0.0
        return dataclasses.replace(sample, start=start, end=round(start + seconds * rng.uniform(0.5, 0.75), 2))
    other = rng.choice([each.transcript for each in corpus if each.transcript != sample.transcript])
    words, number = sample.transcript.split(), rng.randint(1, 3)
    if kind == OTHER_TEXT:
        words = other.split()
    elif kind == MISSING:
        number = min(number, len(words) - 1)
        place = rng.randint(0, len(words) - number)
        del words[place : place + number]
    else:
        place, first = rng.randint(0, len(words)), rng.randint(0, max(0, len(other.split()) - number))
        words[place:place] = other.split()[first : first + number]
    return dataclasses.replace(sample, transcript=" ".join(words))


def plant(samples: list[Sample], seed: int) -> tuple[list[Sample], dict[int, str]]:
    """The corpus with errors, and the kind of error at each of their indices."""
    rng = random.Random(seed)
    several_words = [index for index, sample in enumerate(samples) if " " in sample.transcript]
    chosen = rng.sample(several_words, round(SHARE * len(samples)))
    kinds = {index: KINDS[number % len(KINDS)] for number, index in enumerate(chosen)}
    return [spoilt(each, kinds[at], samples, rng) if at in kinds else each for at, each in enumerate(samples)], kinds


def write_planted(corpus: Path, planted: Path, seed: int) -> dict[int, str]:
    samples, kinds = plant(read_csv(str(corpus)), seed)
    write_csv(planted, samples)
    return kinds


def audit(run: Path, planted: Path, kinds: dict[int, str], flags: str = "") -> dict[str, tuple[int, int, int]]:
    """For each kind and for "all": the errors planted, those in the top tenth, and those with the right reason."""
    table = planted.with_name("suspects.csv")
    paths = runs.as_flags(checkpoint_dir=run, train_files=planted, output=table)
    runs.command("audit", planted.with_name("audit.log"), *paths, *shlex.split(flags))
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    reasons = {int(row["line"]) - 2: row["reason"] for row in rows[: len(rows) // 10]}
    counts = {}
    for name in (*KINDS, "all"):
        indices = [index for index, kind in kinds.items() if name in (kind, "all")]
        named = sum(reasons.get(index) == kinds[index] for index in indices)
        counts[name] = (len(indices), sum(index in reasons for index in indices), named)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("work", type=Path)
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--run", type=Path)
    model.add_argument("--train", help="flags of `train`")
    parser.add_argument("--audit", default="", help="more flags of `audit`")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    planted, run = args.work / "planted.csv", args.run or args.work / "run"
    kinds = write_planted(args.corpus, planted, args.seed)
    if args.train:
        runs.train(run, args.corpus.parent, args.train, planted)
    print("| Error | Planted | In the top tenth | With that reason |\n|---|---|---|---|")
    for name, (number, found, named) in audit(run, planted, kinds, args.audit).items():
        print(f"| {name} | {number} | {found} ({found / max(1, number):.0%}) | {named} |")


if __name__ == "__main__":
    main()
