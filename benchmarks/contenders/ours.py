"""The `train` command, unchanged but for a pause after each epoch: python ours.py FOLDER FLAGS...

The seconds are those of the run's own record. They include reading and augmenting the input, and leave out the save.
"""

import dataclasses
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))

import turns
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.cli.main import main
from deepspeech_tf.tools.speed.measure import flop_per_frame
from deepspeech_tf.training import batches, trainer
from deepspeech_tf.training.setup import Setup

PRODUCT_SIZE = 2560


def describe(setup: Setup) -> dict[str, Any]:
    model, family = setup.spec.model, setup.spec.family
    return {
        "model": dataclasses.asdict(model),
        "optimizer": dataclasses.asdict(setup.config.optimizer),
        "rows": [row._asdict() for row in getattr(family, "rows", [])],
        "dropout_rate": setup.config.dropout.dropout_rate,
        "feature_size": setup.spec.extractor.size,
        "context_frames": family.context_frames,
        "classes": setup.spec.alphabet.num_classes,
        "precision": setup.network.compute_dtype,
        "parameters": setup.parameters,
    }


def product_flops(precision: str, clock: Callable[[], float] = time.perf_counter) -> float:
    """The rate of one large matrix product."""
    matrix, seconds = tf.cast(tf.random.normal([PRODUCT_SIZE] * 2), precision), []
    for _ in range(3):
        started = clock()
        tf.matmul(matrix, matrix)
        seconds.append(clock() - started)
    return 2 * PRODUCT_SIZE**3 / min(seconds)


def run(folder: Path, flags: list[str]) -> int:
    load_updates, append = batches.load_updates, runlog.append

    def append_and_pause(where: Path, event: str, **record: Any) -> None:
        append(where, event, **record)
        if event != "epoch":
            return
        setup = trainer_made.call_args.args[0].setup
        again = load_updates(*loaded.call_args.args)
        epoch = [each.batch for update in again for micro_batch in update.micro_batches for each in micro_batch]
        epoch = [batch._replace(lengths=setup.spec.output_frames(batch.lengths)) for batch in epoch]
        turns.write_job(folder, describe(setup))
        turns.write_batches(folder, [[part.numpy() for part in batch] for batch in epoch])
        frames = sum(int(tf.reduce_sum(batch.lengths)) for batch in epoch) * setup.spec.family.output_stride
        turns.end_turn(
            record["train_seconds"],
            loss=record["train_loss"],
            flop=flop_per_frame(setup.step) * frames,
            product_flops=product_flops(setup.network.compute_dtype),
            **{name: record[name] for name in ("audio_seconds", "input_wait_seconds", "padding_share", "precision")},
        )

    with (
        mock.patch.object(
            trainer.Trainer, "__init__", autospec=True, side_effect=trainer.Trainer.__init__
        ) as trainer_made,
        mock.patch.object(batches, "load_updates", wraps=load_updates) as loaded,
        mock.patch.object(runlog, "append", append_and_pause),
    ):
        return main(["train", *flags])


if __name__ == "__main__":
    sys.exit(run(Path(sys.argv[1]), sys.argv[2:]))
