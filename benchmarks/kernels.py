"""What each of our CPU kernels gains in a whole training run, against stock operations in its place.

    python benchmarks/kernels.py AN4_FOLDER

Each run is `train` itself, and the figure is the CPU time of an epoch. The runs that are compared share one core at
the same time, so that a drift in the machine's speed touches them alike.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

from deepspeech_tf import api
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.models import layers
from deepspeech_tf.ops import convolution, ctc, native, normalization, recurrent

# The options of each run, and the kernels that it uses.
RUNS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "DeepSpeech 512": ({"n_hidden": 512, "train_batch_size": 16}, ("recurrent", "ctc", "dropout")),
    "DeepSpeech 512, bfloat16": ({"n_hidden": 512, "train_batch_size": 16, "precision": "bfloat16"}, ("dropout",)),
    "an4": ({"config": "an4", "speed_factors": "1"}, ("recurrent", "ctc", "convolution", "batch norm")),
    "small-corpus": (
        {"config": "small-corpus", "speed_factors": "1"},
        ("ctc", "convolution", "depthwise", "batch norm"),
    ),
}


def with_stock_ops(owner: Any, name: str, only_if: Any = lambda *_: True) -> Any:
    """Patches a function so that it traces standard ops, and not a kernel of ours."""
    original = getattr(owner, name)

    def patched(*arguments: Any, **named: Any) -> Any:
        with native.plain_ops() if only_if(*arguments) else contextlib.nullcontext():
            return original(*arguments, **named)

    return mock.patch.object(owner, name, patched)


def stock_norm(x: Any, *arguments: Any, filters: Any = (), **named: Any) -> Any:
    for each in filters:
        x = each(x)
    with native.plain_ops():
        return normalization.normalize(x, *arguments, **named)


def stock_dropout(x: Any, ceiling: float, rate: float, seed: Any) -> Any:
    return tf.nn.experimental.stateless_dropout(tf.minimum(tf.nn.relu(x), ceiling), rate, seed)


@contextlib.contextmanager
def without(kernel: str) -> Iterator[None]:
    patches = {
        "": [],
        "recurrent": [mock.patch.object(recurrent._Recurrent, "_tuned", recurrent._Recurrent._looped)],
        "ctc": [mock.patch.object(ctc, "native", mock.Mock(wraps=native, usable=lambda: False))],
        "dropout": [mock.patch.object(layers, "clipped_relu_with_dropout", stock_dropout)],
        "convolution": [
            with_stock_ops(convolution.Filter, "stage", lambda each: each.kernel.shape.rank == 3),
            with_stock_ops(layers, "convolve_2d"),
        ],
        "depthwise": [with_stock_ops(convolution.Filter, "stage", lambda each: each.kernel.shape.rank == 2)],
        "batch norm": [mock.patch.object(layers, "normalize", stock_norm)],
    }
    with contextlib.ExitStack() as stack:
        for patch in patches[kernel]:
            stack.enter_context(patch)
        yield


def epoch_seconds(train_file: Path, options: dict[str, Any], epochs: int, kernel: str) -> float:
    """The median, without the first epoch, which traces the step."""
    ends, append = [], runlog.append

    def note_the_time(folder: Path, event: str, **record: Any) -> None:
        append(folder, event, **record)
        if event == "epoch":
            ends.append(time.process_time())

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(runlog, "append", note_the_time), without(kernel):
        api.train(
            train_files=train_file, checkpoint_dir=folder, summary_dir=folder, feature_cache=f"{folder}/features",
            epochs=epochs + 1, **options,
        )  # fmt: skip
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder with train.csv")
    parser.add_argument("--clips", type=int, default=64, help="taken evenly from the training set")
    parser.add_argument("--epochs", type=int, default=5, help="timed in each run")
    arguments = parser.parse_args()
    header, *rows = (arguments.corpus / "train.csv").read_text().splitlines()
    print("| Run | Kernel | Seconds an epoch | With stock ops | Gain |\n|---|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        subset, chosen = Path(folder, "train.csv"), rows[:: max(1, len(rows) // arguments.clips)][: arguments.clips]
        subset.write_text("\n".join([header, *(f"{arguments.corpus.resolve()}/{row}" for row in chosen)]))
        for title, (options, kernels) in RUNS.items():
            timed = functools.partial(epoch_seconds, subset, options, arguments.epochs)
            with multiprocessing.get_context("spawn").Pool(len(kernels) + 1) as pool:
                ours, *others = pool.map(timed, ["", *kernels], chunksize=1)
            for kernel, stock in zip(kernels, others, strict=True):
                print(f"| {title} | {kernel} | {ours:.2f} | {stock:.2f} | {stock / ours - 1:.0%} |", flush=True)


if __name__ == "__main__":
    main()
