"""One update of the weights, from one or more micro-batches on one or more replicas."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.stored import ModelSpec, layer_of
from deepspeech_tf.config.training import OptimizerOptions
from deepspeech_tf.console import log
from deepspeech_tf.data.pipeline import Batch, batch_spec
from deepspeech_tf.devices.runtime import on_replicas
from deepspeech_tf.models.build import freeze, named_weights, training_pass
from deepspeech_tf.ops import native
from deepspeech_tf.ops.ctc import ctc_loss
from deepspeech_tf.training.metrics import GpuTimer
from deepspeech_tf.training.optimizers import LossScale, assign, build_optimizer, pack, unpack


class ReplicaBatch(NamedTuple):
    batch: Batch
    is_real: Any = True  # false for a filler, which keeps a replica in step when the clips have run out


MicroBatch = Sequence[ReplicaBatch]  # one for each replica of this process


class Sums(NamedTuple):
    """What a replica adds to an update. The sums of micro-batches, and of replicas, are simply added."""

    clips: tf.Tensor  # with a finite loss
    frames: tf.Tensor
    gradients: list[tf.Tensor]  # of the summed loss, times the loss scale
    statistics: list[tf.Tensor]  # the change in each non-trainable weight, times `frames`


class StepResult(NamedTuple):
    """These stay on the device until they are logged, since reading one waits for it."""

    losses: tf.Tensor  # [clips], by micro-batch and then by replica, fillers included
    applied: tf.Tensor  # false if the gradient was not finite, and the weights were left alone
    rescaled: tf.Tensor  # true if float16's loss scale may be to blame for that, and has been lowered


class TrainStep:
    """Two graphs, each traced once for all batch sizes and lengths: one computes gradients, and one applies them.

    Only the second involves other processes. The layers named in `frozen` get no backward pass.
    """

    def __init__(
        self,
        network: keras.Model,
        spec: ModelSpec,
        strategy: Any,
        options: OptimizerOptions,
        seed: int,
        frozen: Sequence[str] = (),
    ) -> None:
        self.network, self.spec, self.strategy, self._seed = network, spec, strategy, seed
        self.frozen = frozen
        freeze(network, frozen)
        self.weights = named_weights(network, trainable_only=True)
        self.statistics = {  # what a forward pass may change, such as batch norm's moving averages
            name: variable
            for name, variable in named_weights(network).items()
            if name not in self.weights and layer_of(name) not in frozen and variable.dtype == tf.float32
        }
        self.output_layer = layer_of(list(self.weights)[-1])
        with strategy.scope():
            self.optimizer = build_optimizer(self.weights, options, self.output_layer, network.compute_dtype)
            self.optimizer.pretrained_layers = spec.family.pretrained_layers
            self.loss_scale = LossScale(enabled=network.compute_dtype == "float16")
        replicas = len(strategy.extended.worker_devices)
        self.timer = GpuTimer(replicas) if native.has_gpu() and strategy.num_replicas_in_sync > 1 else None

        number, flag, scalar = (tf.TensorSpec([], dtype) for dtype in (tf.int64, tf.bool, tf.float32))
        sums = Sums(scalar, scalar, _specs(self.weights), _specs(self.statistics))
        self._micro_batch_spec = [ReplicaBatch(batch_spec(network.inputs[0].shape[-1]), flag)] * replicas
        self.gradient_graph = self._graph(self._compute_gradients, self._micro_batch_spec, number, number)
        self.update_graph = self._graph(self._apply_gradients, [sums] * replicas, scalar, flag)
        self._packed_graph = self._graph(self._pack_update, [sums] * replicas)
        signature = [self._micro_batch_spec, number, scalar, flag]
        self._fused_graph = tf.function(self._fused_step, input_signature=signature, autograph=False)
        self._add_graph = self._graph(lambda pair: tf.nest.map_structure(tf.add, *pair), [(sums, sums)] * replicas)

    def __call__(
        self, micro_batches: Sequence[MicroBatch], number: int, rate: float, dry_run: bool = False
    ) -> StepResult:
        """Step `number` of the run. A dry run takes the same memory, but changes nothing and waits for no worker."""
        if len(micro_batches) == 1 and self.strategy.num_replicas_in_sync == 1:
            return self._fused_graph(list(micro_batches[0]), number, rate, dry_run)
        losses, sums = self.accumulate(micro_batches, number)
        if dry_run and self.strategy.num_replicas_in_sync > len(sums):
            return StepResult(losses, tf.constant(False), tf.constant(False))
        return StepResult(losses, *self.apply(sums, rate, dry_run))

    def accumulate(self, micro_batches: Sequence[MicroBatch], number: int) -> tuple[tf.Tensor, list[Sums]]:
        """The clips' losses, and each local replica's sums over the micro-batches."""
        losses: list[tf.Tensor] = []
        totals: list[Sums] = []
        for index, micro_batch in enumerate(micro_batches):
            if self.timer:
                self.timer.start(number, index)
            more_losses, sums = zip(*self.gradient_graph(list(micro_batch), number, index), strict=True)
            losses += more_losses
            totals = self._add_graph(list(zip(totals, sums, strict=True))) if totals else list(sums)
            del sums  # or they would take memory during the next micro-batch
        return tf.concat(losses, axis=0), totals

    def apply(self, sums: list[Sums], rate: float, dry_run: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """Update the weights, in step with all other replicas. Returns `applied` and `rescaled`."""
        return self.update_graph(sums, rate, dry_run)[0]

    def packed_update(self, sums: list[Sums]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """In place of `apply`, for parameter servers: also returns the gradients and statistics, as one vector."""
        return self._packed_graph(sums)[0]

    def _fused_step(self, inputs: MicroBatch, number: tf.Tensor, rate: tf.Tensor, dry_run: tf.Tensor) -> StepResult:
        """Both graphs as one, which lets TensorFlow scale the gradients in place."""
        ((losses, sums),) = self.gradient_graph(inputs, number, 0)
        return StepResult(losses, *self.apply([sums], rate, dry_run))

    def _compute_gradients(self, inputs: ReplicaBatch, number: tf.Tensor, index: tf.Tensor) -> tuple[tf.Tensor, Sums]:
        batch, is_real = inputs.batch, tf.cast(inputs.is_real, tf.float32)
        weights = list(self.weights.values())
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            logits, lengths, new_values = self._forward(batch, number, index)
            losses = ctc_loss(logits, lengths, batch.labels, batch.label_lengths)  # no gradient where infinite
        loss_weights = tf.fill(tf.shape(losses), is_real * self.loss_scale.factor)
        gradients = tape.gradient(losses, weights, loss_weights, unconnected_gradients="zero")
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]  # an embedding's is sparse
        clips = is_real * tf.reduce_sum(tf.cast(tf.math.is_finite(losses), tf.float32))
        frames = is_real * tf.reduce_sum(tf.cast(batch.lengths, tf.float32))
        if self.timer:
            losses = self.timer.stop_after(gradients[0], losses)
        changes = [(new_values.get(name, old) - old) * frames for name, old in self.statistics.items()]
        return losses, Sums(clips, frames, gradients, changes)

    def _forward(self, batch: Batch, number: Any = 0, index: Any = 0) -> tuple[tf.Tensor, tf.Tensor, dict[str, Any]]:
        """Time-major logits, their lengths, and new statistics. Dropout follows from step, micro-batch and replica."""
        context = tf.distribute.get_replica_context()
        stream = tf.cast(context.replica_id_in_sync_group, tf.int64) + index * context.num_replicas_in_sync
        seed = tf.stack([self._seed + stream * 2**32, number])
        logits, lengths, new_values = training_pass(self.network, batch.features, batch.lengths, seed)
        return tf.transpose(logits, [1, 0, 2]), lengths, new_values

    def _mean_gradients(self, sums: Sums, dry_run: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, list[Any], list[Any]]:
        """Whether to apply the update, whether the loss scale fell, the clipped mean gradients, and the statistics."""
        context = tf.distribute.get_replica_context()
        if context.num_replicas_in_sync > 1:  # sum first, so that the mean and the clipping see the whole batch
            parts = tf.nest.flatten(sums)
            sums = tf.nest.pack_sequence_as(sums, unpack(context.all_reduce("SUM", pack(parts)), parts))
        scale = 1 / (sums.clips * self.loss_scale.factor)
        norm = tf.linalg.global_norm(sums.gradients) * scale
        finite = tf.math.is_finite(norm)
        should_apply = finite & ~dry_run
        if limit := self.optimizer.options.gradient_clip_norm:
            scale *= limit / tf.maximum(norm, limit)
        scale = tf.where(should_apply, scale, 0.0)
        gradients = [tf.math.multiply_no_nan(gradient, scale) for gradient in sums.gradients]
        changes = zip(self.statistics.values(), sums.statistics, strict=True)
        statistics = [old + change / sums.frames for old, change in changes]
        return should_apply, self.loss_scale.update(finite, dry_run), gradients, statistics

    def _apply_gradients(self, sums: Sums, rate: tf.Tensor, dry_run: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        should_apply, rescaled, gradients, statistics = self._mean_gradients(sums, dry_run)
        self.optimizer.apply(gradients, rate, should_apply)
        for variable, value in zip(self.statistics.values(), statistics, strict=True):
            assign(variable, tf.where(should_apply, value, variable))
        return should_apply, rescaled

    def _pack_update(self, sums: Sums) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        should_apply, rescaled, gradients, statistics = self._mean_gradients(sums, tf.constant(False))
        return should_apply, rescaled, pack([*gradients, *statistics])

    def _graph(self, function: Callable[..., Any], *signature: Any) -> Any:
        """Trace `function` to run on every local replica. Its first argument and its result are lists, by replica."""

        def run(per_replica: Sequence[Any], *shared: tf.Tensor) -> list[Any]:
            return list(on_replicas(self.strategy, lambda own: function(own, *shared), per_replica))

        return tf.function(run, input_signature=signature, autograph=False)

    def unfrozen(self, network: keras.Model) -> "TrainStep":
        """A step that trains every layer, and goes on from this one's optimiser state."""
        step = TrainStep(network, self.spec, self.strategy, self.optimizer.options, self._seed)
        log.info("From here on, %s train too.", ", ".join(step.load_state(self.state)))
        return step

    @property
    def state(self) -> dict[str, Any]:
        """The variables that a checkpoint needs besides the network's."""
        return self.optimizer.state | self.loss_scale.state

    def load_state(self, stored: Any) -> list[str]:
        """Returns the layers whose optimiser state starts afresh."""
        self.loss_scale.load(stored)
        return self.optimizer.load(stored)

    def phase_graphs(self) -> dict[str, Callable[[MicroBatch], Any]]:
        """Ever longer beginnings of the step, to be timed. They change nothing."""

        def losses(inputs: ReplicaBatch) -> tf.Tensor:
            logits, lengths, _ = self._forward(inputs.batch)
            return ctc_loss(logits, lengths, inputs.batch.labels, inputs.batch.label_lengths)

        return {
            "forward": self._graph(lambda inputs: self._forward(inputs.batch)[0], self._micro_batch_spec),
            "loss": self._graph(losses, self._micro_batch_spec),
            "backward": lambda micro_batch: self.gradient_graph(micro_batch, 0, 0),
        }

    def operation_types(self) -> set[str]:
        """The ops that compute the gradients, those inside loops and functions included."""
        graph = self.gradient_graph.get_concrete_function().graph.as_graph_def()
        nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
        return {node.op for node in nodes}


def _specs(variables: dict[str, Any]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(variable.shape) for variable in variables.values()]
