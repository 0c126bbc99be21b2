"""The step in two halves. The first involves no other process, so it can fail, or be rehearsed, without them."""

import functools
from collections.abc import Sequence
from typing import Any

from deepspeech_tf.backend import tf
from deepspeech_tf.data.pipeline import batch_spec
from deepspeech_tf.devices.runtime import on_replicas
from deepspeech_tf.training.packing import packed, unpacked
from deepspeech_tf.training.step import Pass, Share, StepResult, Sums, TrainStep


def summed(vector: tf.Tensor) -> tf.Tensor:
    """Over the replicas that are in step with this one."""
    context = tf.distribute.get_replica_context()
    # A graph's input is on no device, and an all-reduce asks which.
    return context.all_reduce("SUM", tf.identity(vector)) if context.num_replicas_in_sync > 1 else vector


class HalvedStep(TrainStep):
    def __call__(self, passes: Sequence[Pass], step: int, rate: float, commit: bool = True) -> StepResult:
        """Only the first half, which is all that a rehearsal needs."""
        assert not commit
        losses, vectors = self.local_sums(passes, step)
        finite = tf.stack([tf.math.is_finite(vector[0]) for vector in vectors])
        return StepResult(losses, tf.reduce_all(finite), tf.constant(False))

    def local_sums(self, passes: Sequence[Pass], step: int) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """The losses, and each local replica's `Sums` over the passes, packed."""
        self.clock.start_update(step)
        losses, vectors = self._one_pass(self._begin(passes[0]), step, 0)
        for number, shares in enumerate(passes[1:], 1):
            more_losses, more = self._one_pass(self._begin(shares), step, number)
            losses, vectors = tf.concat([losses, more_losses], axis=0), self._add(vectors, more)
        return losses, list(vectors)

    def all_reduce_and_apply(self, vectors: list[tf.Tensor], rate: float) -> tuple[tf.Tensor, tf.Tensor]:
        """The second half, in step with all the others. Returns `applied` and `rescaled`."""
        return self._all_reduce_and_apply(vectors, rate)

    def packed_means(self, vectors: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The second half for a parameter server: `applied`, `rescaled`, and what it must apply, packed."""
        return self._packed_means(vectors)

    @property
    def _shapes(self) -> list[tf.TensorShape]:
        moving = (*self.optimizer.weights.values(), *self.averages.values())
        return [tf.TensorShape([])] * 2 + [each.shape for each in moving]

    def _sums_in(self, vector: tf.Tensor) -> Sums:
        clips, frames, *rest = unpacked(vector, self._shapes)
        return Sums(clips, frames, rest[: len(self.optimizer.weights)], rest[len(self.optimizer.weights) :])

    def _for_each_replica(self, spec: Any) -> list[Any]:
        return [spec] * len(self.strategy.extended.worker_devices)

    @property
    def _vectors_spec(self) -> list[tf.TensorSpec]:
        return self._for_each_replica(tf.TensorSpec([sum(shape.num_elements() for shape in self._shapes)]))

    @functools.cached_property
    def _one_pass(self) -> Any:
        def one_pass(shares: Pass, step: tf.Tensor, number: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
            def on_replica(share: Share) -> tuple[tf.Tensor, tf.Tensor]:
                losses, sums = self._sums(share, step, number)
                return losses, packed(tf.nest.flatten(sums))

            losses, vectors = zip(*on_replicas(self.strategy, on_replica, shares), strict=True)
            return tf.concat(losses, axis=0), list(vectors)

        share, whole = Share(batch_spec(self.spec.features), tf.TensorSpec([], tf.bool)), tf.TensorSpec([], tf.int64)
        return tf.function(one_pass, input_signature=[self._for_each_replica(share), whole, whole], autograph=False)

    @functools.cached_property
    def _add(self) -> Any:
        def add(some: list[tf.Tensor], more: list[tf.Tensor]) -> list[tf.Tensor]:
            return list(on_replicas(self.strategy, tf.add_n, [*map(list, zip(some, more, strict=True))]))

        return tf.function(add, input_signature=[self._vectors_spec] * 2, autograph=False)

    @functools.cached_property
    def _all_reduce_and_apply(self) -> Any:
        def apply(vectors: list[tf.Tensor], rate: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            def on_replica(vector: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                total = summed(vector)
                return self._apply(self._means(self._sums_in(total), tf.constant(True)), rate)

            return on_replicas(self.strategy, on_replica, vectors)[0]

        return tf.function(apply, input_signature=[self._vectors_spec, tf.TensorSpec([])], autograph=False)

    @functools.cached_property
    def _packed_means(self) -> Any:
        def means(vectors: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            def on_replica(vector: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
                total = summed(vector)
                found = self._means(self._sums_in(total), tf.constant(True))
                return found.go, found.rescaled, packed([*found.gradients, *found.statistics])

            return on_replicas(self.strategy, on_replica, vectors)[0]

        return tf.function(means, input_signature=[self._vectors_spec], autograph=False)
