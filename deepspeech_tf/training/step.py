"""One update of the weights."""

from collections.abc import Collection
from typing import Any, NamedTuple

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.config.schema import TrainingOptions
from deepspeech_tf.ctc import ctc_loss
from deepspeech_tf.models.build import named_weights
from deepspeech_tf.pipeline import BATCH_SPEC, Batch
from deepspeech_tf.training.adam import Adam


class StepResult(NamedTuple):
    """Left on the device until somebody needs it."""

    losses: tf.Tensor  # [batch]
    applied: tf.Tensor  # false if the gradient was not finite, and the weights were left alone


class TrainStep:
    """Traced once, for every batch size and length. Layers named in `frozen` get no backward pass."""

    def __init__(
        self, model: keras.Model, strategy: Any, options: TrainingOptions, frozen: Collection[str] = ()
    ) -> None:
        self.model = model
        self.strategy = strategy
        self.options = options
        self.frozen = tuple(frozen)
        trained = {name: w for name, w in named_weights(model).items() if name.partition("/")[0] not in frozen}
        with strategy.scope():
            self.optimizer = Adam(trained, options)
        signature = [BATCH_SPEC, tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.float32)]
        self.function = tf.function(self._distributed, input_signature=signature, autograph=False)

    def __call__(self, batch: Batch, step: int, rate: float) -> StepResult:
        return self.function(batch, tf.constant(step, tf.int64), tf.constant(rate, tf.float32))

    def operation_types(self) -> set[str]:
        """Of the traced step, those inside its loops and functions included."""
        graph = self.function.get_concrete_function().graph.as_graph_def()
        nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
        return {node.op for node in nodes}

    def _distributed(self, batch: Batch, step: tf.Tensor, rate: tf.Tensor) -> StepResult:
        results = self.strategy.experimental_local_results(self.strategy.run(self._update, (batch, step, rate)))
        return StepResult(tf.concat([result.losses for result in results], axis=0), results[0].applied)

    def logits(self, batch: Batch, step: tf.Tensor) -> tf.Tensor:
        replica = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int64)
        seed = tf.stack([self.options.random_seed + replica * 2**32, step])
        return self.model(batch.features, batch.lengths, seed=seed)

    def losses(self, batch: Batch, step: tf.Tensor) -> tf.Tensor:
        return ctc_loss(self.logits(batch, step), batch.lengths, batch.labels, batch.label_lengths)

    def gradients(self, batch: Batch, step: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Each clip's loss, and the gradient of the sum of the finite ones."""
        weights = list(self.optimizer.weights.values())
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            losses = self.losses(batch, step)
        return losses, tape.gradient(losses, weights)

    def _update(self, batch: Batch, step: tf.Tensor, rate: tf.Tensor) -> StepResult:
        losses, gradients = self.gradients(batch, step)
        clips = tf.reduce_sum(tf.cast(tf.math.is_finite(losses), tf.float32))
        # Summed over the replicas first, so that the mean and the clipping see the whole batch.
        clips, *gradients = tf.distribute.get_replica_context().all_reduce("SUM", [clips, *gradients])
        norm = tf.linalg.global_norm(gradients) / clips
        go = tf.math.is_finite(norm)
        scale = 1 / clips
        if limit := self.options.gradient_clip_norm:
            scale *= limit / tf.maximum(norm, limit)
        scale = tf.where(go, scale, 0.0)
        self.optimizer.apply([tf.math.multiply_no_nan(gradient, scale) for gradient in gradients], rate, go)
        return StepResult(losses, go)
