"""Kill a run with SIGKILL at random moments, type the same command each time, and compare with an unbroken run.

The run is on the demo speech, with augmentation, a schedule and averaging. Its epochs are so short that much of its
time goes on saving. Each start is a fork of this process, which has imported TensorFlow to save time.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from runs import ROOT

FLAGS = (
    "--config small-corpus --blocks 1 --sub_blocks 1 --channels 32 --train_batch_seconds 4 --limit_train 12 "
    "--limit_dev 2 --checkpoint_secs 1 --max_to_keep 2 --device cpu"
)


def start(folder: Path, epochs: int) -> int:
    if child := os.fork():
        return child
    from deepspeech_tf.cli.main import main

    os.dup2(os.open(f"{folder}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    sets = [f"--{role}_files={ROOT / 'data' / 'en' / role}.csv" for role in ("train", "dev")]
    folders = [f"--checkpoint_dir={folder}", f"--summary_dir={folder / 'summaries'}"]
    os._exit(main(["train", *FLAGS.split(), *sets, *folders, f"--epochs={epochs}"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    import deepspeech_tf.job  # noqa: F401
    from deepspeech_tf.checkpoints.runlog import read_run
    from deepspeech_tf.checkpoints.store import CheckpointStore

    draw, epochs, in_saves = random.Random(args.seed), 8 * args.kills, 0
    with tempfile.TemporaryDirectory() as work:
        killed, unbroken = Path(work, "killed"), Path(work, "unbroken")
        log = killed.with_suffix(".log")
        for kill in range(args.kills):
            log.write_text("")
            child = start(killed, epochs)
            in_start_up = kill % 5 == 0
            while not in_start_up and "The first step took" not in log.read_text():
                if os.waitpid(child, os.WNOHANG)[0]:
                    sys.exit(f"After {kill} kills the run did not resume:\n{log.read_text()}")
                time.sleep(0.01)
            time.sleep(draw.uniform(0, 2.0 if in_start_up else 0.8))
            os.kill(child, signal.SIGKILL)
            if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
                sys.exit(f"The run ended before kill {kill + 1}:\n{log.read_text()}")
            in_saves += any(killed.glob(".*.npz*"))
        for folder in (killed, unbroken):
            if os.waitpid(start(folder, epochs), 0)[1]:
                sys.exit(folder.with_suffix(".log").read_text())
        one, other = (CheckpointStore(folder).open("best").model.weights for folder in (killed, unbroken))
        same = all(np.array_equal(one[name], other[name]) for name in one)
        once = [epoch["epoch"] for epoch in read_run(killed).events("epoch")] == list(range(1, epochs + 1))
    print(f"{args.kills} kills, {in_saves} of them within a save. Same final weights: {same}. Each epoch once: {once}.")
    sys.exit(not (same and once))


if __name__ == "__main__":
    main()
