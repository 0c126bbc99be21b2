"""The `train` command, unchanged but for a pause after each epoch: python ours.py FOLDER FLAGS...

The seconds are those of the run's own record. They include reading and augmenting the input, and leave out the save.
"""

import dataclasses
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))

from deepspeech_tf.models.jasper import rows_of

import turns
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.cli.main import main
from deepspeech_tf.data.features import CONTEXT_FRAMES
from deepspeech_tf.models.build import count_parameters
from deepspeech_tf.tools.speed.measure import Bench
from deepspeech_tf.training import feed, loop
from deepspeech_tf.training.setup import Setup

PRODUCT_SIZE = 2560


def describe(setup: Setup) -> dict[str, Any]:
    model = setup.spec.model
    return {
        "model": dataclasses.asdict(model),
        "optimizer": dataclasses.asdict(setup.config.optimizer),
        "rows": [row._asdict() for row in rows_of(model)] if model.model == "quartznet" else [],
        "dropout_rate": setup.config.dropout.dropout_rate,
        "feature_size": setup.spec.extractor.size,
        "context_frames": CONTEXT_FRAMES,
        "classes": setup.spec.alphabet.num_classes,
        "precision": setup.precision,
        "parameters": count_parameters(setup.model),
    }


def product_flops(precision: str) -> float:
    """The rate of one large matrix product."""
    matrix, seconds = tf.cast(tf.random.normal([PRODUCT_SIZE] * 2), precision), []
    for _ in range(3):
        started = time.perf_counter()
        tf.matmul(matrix, matrix)
        seconds.append(time.perf_counter() - started)
    return 2 * PRODUCT_SIZE**3 / min(seconds)


def run(folder: Path, flags: list[str]) -> int:
    updates, append = feed.updates, runlog.append

    def append_and_pause(where: Path, event: str, **record: Any) -> None:
        append(where, event, **record)
        if event != "epoch":
            return
        setup = trainer.call_args.args[0].setup
        again = updates(*fed.call_args.args, **fed.call_args.kwargs)
        batches = [share.batch for update in again for shares in update.passes for share in shares]
        batches = [batch._replace(lengths=setup.spec.output_frames(batch.lengths)) for batch in batches]
        turns.write_job(folder, describe(setup))
        turns.write_batches(folder, [[part.numpy() for part in batch] for batch in batches])
        frames = sum(int(tf.reduce_sum(batch.lengths)) for batch in batches) * setup.spec.family.output_stride
        turns.end_turn(
            record["train_seconds"],
            loss=record["train_loss"],
            flop=Bench(setup).flop_per_frame() * frames,
            product_flops=product_flops(setup.precision),
            **{name: record[name] for name in ("audio_seconds", "input_wait_seconds", "padding_share", "precision")},
        )

    with (
        mock.patch.object(loop.Trainer, "__init__", autospec=True, side_effect=loop.Trainer.__init__) as trainer,
        mock.patch.object(feed, "updates", wraps=updates) as fed,
        mock.patch.object(runlog, "append", append_and_pause),
    ):
        return main(["train", *flags])


if __name__ == "__main__":
    sys.exit(run(Path(sys.argv[1]), sys.argv[2:]))
