"""What all of training's monitoring costs, as a share of the time spent on steps.

Runs the real trainer in this process, in two ways:
- clocked: every monitoring call of the loop is timed (reading results back, the monitor with its memory and GPU
  samples and its hints, TensorBoard summaries);
- compared: epochs of the real loop alternate with the same batches through a bare loop that only calls the step.
The first is exact on a CPU, where a step has ended when it returns. The second would also catch a cost that is paid
elsewhere, such as a stalled GPU, but carries the machine's noise.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from deepspeech_tf.cli.main import main as deepspeech_tf
from runs import describe_cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder with train.csv")
    parser.add_argument("--n_hidden", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=9)
    args = parser.parse_args()

    from deepspeech_tf.training import batches, metrics, signals
    from deepspeech_tf.training.trainer import Trainer

    spent_s = 0.0
    rows: list[tuple[float, float, float]] = []  # monitoring, real epoch, bare epoch

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            nonlocal spent_s
            start = time.perf_counter()
            result = function(*arguments)
            spent_s += time.perf_counter() - start
            return result

        return wrapper

    watched = {
        Trainer: ("_read_steps",),
        signals.StopRequests: ("check",),
        metrics.ReplicaRecorder: ("add_step", "add_input_wait"),
    }
    for owner, names in watched.items():
        for name in names:
            setattr(owner, name, clocked(getattr(owner, name)))
    real_epoch = Trainer._train_epoch

    def both_ways(trainer: Trainer, clips: Any, plan: list[Any]) -> None:
        def bare() -> None:
            setup = trainer.setup
            for update in batches.load_updates(
                setup.pipeline, trainer.engine.runtime, setup.batches, clips, plan, None
            ):
                setup.step(update.micro_batches, 0, trainer.progress.learning_rate)

        before_s = spent_s
        ways = {"real": lambda: real_epoch(trainer, clips, plan), "bare": bare}
        order = sorted(ways, reverse=len(rows) % 2 == 0)
        seconds = {name: metrics.seconds_taken(ways[name]) for name in order}
        rows.append((spent_s - before_s, seconds["real"], seconds["bare"]))

    Trainer._train_epoch = both_ways
    with tempfile.TemporaryDirectory() as work:
        flags = [f"--train_files={args.corpus / 'train.csv'}", f"--n_hidden={args.n_hidden}", f"--epochs={args.epochs}"]
        flags += [f"--{name}={work}/{name}" for name in ("checkpoint_dir", "summary_dir", "feature_cache")]
        if code := deepspeech_tf(["train", "--train_batch_size=16", *flags]):
            sys.exit(code)
    steady = rows[1:]
    differences = [real / bare - 1 for _, real, bare in steady]
    print(f"{describe_cpu()}; width {args.n_hidden}, batch 16, {len(steady)} steady epochs")
    print(f"Clocked:  {sum(row[0] for row in steady) / sum(row[1] for row in steady):.2%}")
    print(f"Compared: median {statistics.median(differences):+.1%}, {min(differences):+.1%} to {max(differences):+.1%}")


if __name__ == "__main__":
    main()
