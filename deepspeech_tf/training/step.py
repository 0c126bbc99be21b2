"""One update of the weights, from one or more batches on each of one or more replicas."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.pipeline import Batch, batch_spec
from deepspeech_tf.devices.runtime import on_replicas
from deepspeech_tf.models.build import freeze, named_weights, training_pass
from deepspeech_tf.ops.ctc import ctc_loss
from deepspeech_tf.training.loss_scale import LossScale
from deepspeech_tf.training.optimizers import build_optimizer
from deepspeech_tf.training.replica_clock import ReplicaClock


class TrainPass(NamedTuple):
    seed: tf.Tensor
    updates: dict[str, tf.Tensor]


class Share(NamedTuple):
    """What one replica computes in one pass."""

    batch: Batch
    counts: Any = True  # false for a filler, which keeps a replica in step when the clips have run out


Pass = Sequence[Share]  # one for each replica of this process


class StepResult(NamedTuple):
    """Left on the device until somebody needs it."""

    losses: tf.Tensor  # [clips], pass by pass and replica by replica, fillers included
    applied: tf.Tensor  # false if the gradient was not finite, and the weights were left alone
    rescaled: tf.Tensor  # true if float16's loss scale may be to blame for that, and has been lowered


class Sums(NamedTuple):
    """All that an update needs. Adding two gives that of both their batches."""

    clips: tf.Tensor  # with a finite loss
    frames: tf.Tensor
    gradients: list[tf.Tensor]
    statistics: list[tf.Tensor]  # batch norm's, times `frames`


class Means(NamedTuple):
    """An update, ready to be applied."""

    go: tf.Tensor  # false if nothing may change, and then the gradients are zero
    rescaled: tf.Tensor
    gradients: list[tf.Tensor]  # for each clip, and clipped
    statistics: list[tf.Tensor]


def move_averages(averages: Sequence[Any], statistics: Sequence[tf.Tensor], go: tf.Tensor) -> None:
    for average, value in zip(averages, statistics, strict=True):
        tf.raw_ops.AssignVariableOp(resource=average.handle, value=tf.where(go, value, average))


class TrainStep:
    """Traced once, for every batch size and length. Layers named in `frozen` get no backward pass."""

    def __init__(
        self, model: keras.Model, spec: ModelSpec, strategy: Any, config: Config, frozen: Collection[str] = ()
    ) -> None:
        self.model, self.spec, self.strategy = model, spec, strategy
        self.frozen = tuple(frozen)
        freeze(model, frozen)
        self._options, self._seed = config.optimizer, config.training.random_seed
        moving = {name: w for name, w in named_weights(model).items() if name.partition("/")[0] not in frozen}
        trainable = named_weights(model, trainable_only=True)
        self.averages = {name: weight for name, weight in moving.items() if name not in trainable}
        self._averages = list(self.averages.values())
        with strategy.scope():
            self.optimizer = build_optimizer(
                {n: w for n, w in moving.items() if n in trainable}, config.optimizer, model.compute_dtype
            )
            self.loss_scale = LossScale(needed=model.compute_dtype == "float16")
        self._held: Any = None  # `Sums` of variables, made when an update first takes several passes
        self.times_replicas = strategy.num_replicas_in_sync > 1
        self.clock = ReplicaClock(len(strategy.extended.worker_devices))

        shares = [Share(batch_spec(spec.features), tf.TensorSpec([], tf.bool))] * len(strategy.extended.worker_devices)
        step, rate, commit = (tf.TensorSpec([], dtype) for dtype in (tf.int64, tf.float32, tf.bool))
        self.function = tf.function(self._whole, input_signature=[shares, step, rate, commit], autograph=False)
        self._hold_pass = tf.function(self._hold, input_signature=[shares, step, step], autograph=False)
        self._apply_held = tf.function(self._release, input_signature=[rate, commit], autograph=False)

    def __call__(self, passes: Sequence[Pass], step: int, rate: float, commit: bool = True) -> StepResult:
        """Without `commit` it does all the same work, and changes nothing."""
        ending = (tf.constant(rate, tf.float32), tf.constant(commit))
        self.clock.start_update(step)
        if len(passes) == 1:
            return self.function(self._begin(passes[0]), tf.constant(step, tf.int64), *ending)
        self._make_held()
        losses = [
            self._hold_pass(self._begin(shares), tf.constant(step, tf.int64), tf.constant(number, tf.int64))
            for number, shares in enumerate(passes)
        ]
        return StepResult(tf.concat(losses, axis=0), *self._apply_held(*ending))

    @property
    def state(self) -> dict[str, Any]:
        """The variables that a checkpoint needs besides the weights."""
        return self.optimizer.state | self.loss_scale.state

    def load(self, stored: Any) -> list[str]:
        """Returns the layers whose optimiser state starts afresh."""
        self.loss_scale.load(stored)
        return self.optimizer.load(stored)

    @property
    def normalizes_batches(self) -> bool:
        return bool(self._averages)

    @property
    def traces(self) -> int:
        return max(function.experimental_get_tracing_count() for function in (self.function, self._hold_pass))

    def operation_types(self) -> set[str]:
        """Of the traced step, those inside its loops and functions included."""
        graph = self.function.get_concrete_function().graph.as_graph_def()
        nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
        return {node.op for node in nodes}

    def train_pass(self, step: tf.Tensor, number: Any = 0) -> TrainPass:
        """For pass `number` of an update, on this replica."""
        context = tf.distribute.get_replica_context()
        share = tf.cast(context.replica_id_in_sync_group, tf.int64) + number * context.num_replicas_in_sync
        return TrainPass(tf.stack([self._seed + share * 2**32, step]), {})

    def logits(self, batch: Batch, train_pass: TrainPass) -> tf.Tensor:
        logits, _, updates = training_pass(self.model, batch.features, batch.lengths, train_pass.seed)
        train_pass.updates.update(updates)
        return tf.transpose(logits, [1, 0, 2])

    def losses(self, batch: Batch, train_pass: TrainPass) -> tf.Tensor:
        lengths = self.spec.output_frames(batch.lengths)
        return ctc_loss(self.logits(batch, train_pass), lengths, batch.labels, batch.label_lengths)

    def gradients(self, batch: Batch, train_pass: TrainPass, factor: Any = 1.0) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Each clip's loss, and the gradient of `factor` times the sum of the finite ones."""
        weights = list(self.optimizer.weights.values())
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            losses = self.losses(batch, train_pass)
        return losses, tape.gradient(losses, weights, tf.fill(tf.shape(losses), factor))

    def _begin(self, shares: Pass) -> list[Share]:
        self.clock.start_pass()
        return list(shares)

    def _whole(self, shares: Pass, step: tf.Tensor, rate: tf.Tensor, commit: tf.Tensor) -> StepResult:
        def on_replica(share: Share) -> StepResult:
            losses, sums = self._sums(share, step)
            return StepResult(losses, *self._update(sums, rate, commit))

        results = on_replicas(self.strategy, on_replica, shares)
        return results[0]._replace(losses=tf.concat([result.losses for result in results], axis=0))

    def _make_held(self) -> None:
        def local(shape: Any) -> Any:  # each replica's own
            when, how = tf.VariableSynchronization.ON_READ, tf.VariableAggregation.SUM
            return tf.Variable(tf.zeros(shape), trainable=False, synchronization=when, aggregation=how)

        if self._held is None:
            with self.strategy.scope():
                gradients = [local(weight.shape) for weight in self.optimizer.weights.values()]
                self._held = Sums(local([]), local([]), gradients, [local(each.shape) for each in self._averages])

    def _hold(self, shares: Pass, step: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        def on_replica(share: Share) -> tf.Tensor:
            losses, sums = self._sums(share, step, number)
            kept = tf.cast(number > 0, tf.float32)  # the first pass clears what an earlier update left
            for held, value in zip(tf.nest.flatten(self._held), tf.nest.flatten(sums), strict=True):
                held.assign(tf.math.multiply_no_nan(held, kept) + value)
            return losses

        return tf.concat(on_replicas(self.strategy, on_replica, shares), axis=0)

    def _release(self, rate: tf.Tensor, commit: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        def on_replica() -> tuple[tf.Tensor, tf.Tensor]:
            return self._update(tf.nest.map_structure(tf.convert_to_tensor, self._held), rate, commit)

        return self.strategy.experimental_local_results(self.strategy.run(on_replica))[0]

    def _sums(self, share: Share, step: tf.Tensor, number: Any = 0) -> tuple[tf.Tensor, Sums]:
        counts, train_pass = tf.cast(share.counts, tf.float32), self.train_pass(step, number)
        losses, gradients = self.gradients(share.batch, train_pass, counts * self.loss_scale.factor)
        clips = counts * tf.reduce_sum(tf.cast(tf.math.is_finite(losses), tf.float32))
        frames = counts * tf.reduce_sum(tf.cast(share.batch.lengths, tf.float32))
        if self.times_replicas:
            losses = self.clock.timed(losses, gradients[0])
        return losses, Sums(clips, frames, gradients, [train_pass.updates[name] * frames for name in self.averages])

    def _update(self, sums: Sums, rate: tf.Tensor, commit: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # Summed over the replicas first, so that the mean and the clipping see the whole batch.
        context = tf.distribute.get_replica_context()
        if context.num_replicas_in_sync > 1:
            sums = tf.nest.pack_sequence_as(sums, context.all_reduce("SUM", tf.nest.flatten(sums)))
        return self._apply(self._means(sums, commit), rate)

    def _means(self, sums: Sums, commit: tf.Tensor) -> Means:
        scale = 1 / (sums.clips * self.loss_scale.factor)
        norm = tf.linalg.global_norm(sums.gradients) * scale
        finite = tf.math.is_finite(norm)
        go = finite & commit
        if limit := self._options.gradient_clip_norm:
            scale *= limit / tf.maximum(norm, limit)
        scale = tf.where(go, scale, 0.0)
        gradients = [tf.math.multiply_no_nan(gradient, scale) for gradient in sums.gradients]
        statistics = [total / sums.frames for total in sums.statistics]
        return Means(go, self.loss_scale.adapt(finite, commit), gradients, statistics)

    def _apply(self, means: Means, rate: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        self.optimizer.apply(means.gradients, rate, means.go)
        move_averages(self._averages, means.statistics, means.go)
        return means.go, means.rescaled
