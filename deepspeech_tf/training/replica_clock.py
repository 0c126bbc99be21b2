"""How long each replica computes for.

Replicas in step all finish together, so only the time until each has its gradient tells them apart.
"""

import time

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.ops import native

_GPU_TIMED_EVERY = 20  # steps; timing one makes the host wait for the cards
_FIRST_TIMED = 3


class ReplicaClock:
    def __init__(self, local_replicas: int) -> None:
        self.busy_seconds = np.zeros(local_replicas)  # in the latest timed update
        self._pass_began = 0.0
        self._step, self._steps_seen, self._is_due = -1, 0, True
        with tf.device("/CPU:0"):
            self._due = tf.Variable(True, trainable=False) if native.has_gpu() else None

    def start_update(self, step: int) -> None:
        """The first few are all timed, so that a rehearsal's figure or a slow first step's does not linger."""
        self._step, self._steps_seen = step, self._steps_seen + (step != self._step)
        due = self._steps_seen <= _FIRST_TIMED or self._steps_seen % _GPU_TIMED_EVERY == 0
        if self._due is not None and due != self._is_due:
            self._due.assign(due)
            self._is_due = due
        if self._is_due:
            self.busy_seconds[:] = 0

    def start_pass(self) -> None:
        self._pass_began = time.perf_counter()

    def timed(self, losses: tf.Tensor, last_gradient: tf.Tensor) -> tf.Tensor:
        """`losses`, once this replica's time is noted. Unlike `tf.timestamp`, it waits for no other replica."""

        def note(replica: np.ndarray, _: np.ndarray) -> np.ndarray:
            self.busy_seconds[replica % len(self.busy_seconds)] += time.perf_counter() - self._pass_began
            return np.zeros([], np.float32)

        inputs = [tf.distribute.get_replica_context().replica_id_in_sync_group, tf.reshape(last_gradient, [-1])[:1]]

        def noted() -> tf.Tensor:
            with tf.device("/CPU:0"):
                zero = tf.ensure_shape(tf.numpy_function(note, inputs, tf.float32, stateful=False), [])
            return losses + zero

        if self._due is None:
            return noted()
        with tf.device("/CPU:0"):
            ordinary = tf.logical_not(self._due)
        return tf.cond(ordinary, lambda: losses, noted)
