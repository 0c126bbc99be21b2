"""Exact times of a step's phases. Taking them waits for the device, so it is done only on request."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from deepspeech_tf.backend import tf
from deepspeech_tf.data.pipeline import Batch, batch_spec
from deepspeech_tf.devices.runtime import on_replicas
from deepspeech_tf.training.step import Pass, TrainPass, TrainStep


def seconds_taken(function: Callable[[], Any]) -> float:
    """Until the device has finished, not just until the work was handed to it."""
    start = time.perf_counter()
    function()
    tf.test.experimental.sync_devices()
    return time.perf_counter() - start


class PhaseTimer:
    """Runs ever longer beginnings of the step on one batch, without changing any weight."""

    def __init__(self, step: TrainStep) -> None:
        self.step = step

        def traced(part: Callable[[Batch, TrainPass], Any]) -> Any:
            def on_replica(batch: Batch) -> Any:
                return part(batch, step.train_pass(tf.constant(0, tf.int64)))

            signature = [batch_spec(step.spec.features)] * len(step.strategy.extended.worker_devices)
            return tf.function(
                lambda batches: on_replicas(step.strategy, on_replica, batches),
                input_signature=[signature],
                autograph=False,
            )

        self._parts = {
            "forward": traced(step.logits),
            "loss": traced(step.losses),
            "backward": traced(step.gradients),
        }
        self._warm = False

    def phases(self, passes: Sequence[Pass], whole_step_s: float) -> dict[str, float]:
        """Seconds of forward, loss, backward and update, given those of the whole step on these passes."""
        if not self._warm:
            self._warm = True
            self.phases(passes, whole_step_s)
        inputs = [[share.batch for share in shares] for shares in passes]
        ends = {name: seconds_taken(lambda: list(map(part, inputs))) for name, part in self._parts.items()}  # noqa: B023
        seconds, reached = {}, 0.0
        for name, end in {**ends, "update": whole_step_s}.items():
            seconds[name] = max(0.0, min(end, whole_step_s) - reached)
            reached += seconds[name]
        return seconds
