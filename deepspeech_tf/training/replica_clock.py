"""How long each replica computes for.

Replicas in step all finish together, so only the time until each has its gradient tells them apart.
"""

import time

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.kernels import native

_GPU_TIMED_EVERY = 20  # steps; timing one makes the host wait for the cards


class ReplicaClock:
    def __init__(self, local_replicas: int) -> None:
        self.busy_seconds = np.zeros(local_replicas)  # in the latest timed update
        self._pass_began = 0.0
        self._timed_every = _GPU_TIMED_EVERY if native.has_gpu() else 1

    def start_update(self, step: int) -> None:
        if step % self._timed_every == 0:
            self.busy_seconds[:] = 0

    def start_pass(self) -> None:
        self._pass_began = time.perf_counter()

    def timed(self, losses: tf.Tensor, last_gradient: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        """`losses`, once this replica's time is noted. Unlike `tf.timestamp`, it waits for no other replica."""

        def note(replica: np.ndarray, _: np.ndarray) -> np.ndarray:
            self.busy_seconds[replica % len(self.busy_seconds)] += time.perf_counter() - self._pass_began
            return np.zeros([], np.float32)

        inputs = [tf.distribute.get_replica_context().replica_id_in_sync_group, tf.reshape(last_gradient, [-1])[:1]]

        def noted() -> tf.Tensor:
            with tf.device("/CPU:0"):
                zero = tf.ensure_shape(tf.numpy_function(note, inputs, tf.float32, stateful=False), [])
            return losses + zero

        if self._timed_every == 1:
            return noted()
        with tf.device("/CPU:0"):
            ordinary = step % self._timed_every != 0
        return tf.cond(ordinary, lambda: losses, noted)
