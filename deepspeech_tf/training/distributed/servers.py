"""The weights and the optimiser on the parameter servers, and the graphs that move them, as the chief holds them."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.errors import UserError
from deepspeech_tf.training.optimizers import build_optimizer
from deepspeech_tf.training.packing import packed, unpacked
from deepspeech_tf.training.step import TrainStep, move_averages

_CHIEF = "/job:chief/replica:0/task:0/device:CPU:0"
_MOST_BYTES = 2e9  # in one tensor between processes, which protobuf limits


class _Shard:
    """What one server holds. Each weight's optimiser state lies beside it."""

    def __init__(self, strategy: Any, weights: dict[str, Any], step: TrainStep, precision: str) -> None:
        self.weights = weights
        first = next(iter(weights.values()))
        self.device = first.device
        self._trained = {name: weights[name] for name in step.optimizer.weights if name in weights}
        self._averages = {name: weight for name, weight in weights.items() if name in step.averages}
        with strategy.scope(), strategy.extended.colocate_vars_with(first):
            # An optimiser takes its last weight's layer for the output layer, which may lie on another server.
            last = {f"{list(step.optimizer.weights)[-1]}/stand_in": tf.Variable(0.0, trainable=False)}
            self._optimizer = build_optimizer(self._trained | last, step.optimizer.options, precision)
        self.moving = self._trained | self._averages
        self.state = weights | {name: kept for name, kept in self._optimizer.state.items() if "/stand_in/" not in name}

    def apply(self, vector: tf.Tensor, rate: tf.Tensor) -> None:
        parts, trained = unpacked(vector, _shapes(self.moving)), len(self._trained)
        self._optimizer.apply([*parts[:trained], tf.zeros([])], rate, tf.constant(True))
        move_averages(list(self._averages.values()), parts[trained:], tf.constant(True))


def _shapes(variables: Mapping[str, Any]) -> list[tf.TensorShape]:
    return [variable.shape for variable in variables.values()]


class Servers:
    def __init__(self, strategy: Any, weights: Mapping[str, Any], step: TrainStep, precision: str) -> None:
        """Laid out like the chief's own `weights` and `step`, which `load` copies there and `fetch` brings back."""
        self._own, self._names = {**weights, **step.optimizer.state}, list(weights)
        self._moving = {**step.optimizer.weights, **step.averages}
        by_device: dict[str, dict[str, Any]] = {}
        with strategy.scope():
            # The strategy deals them out in turn, so this order gives each server about as much.
            for name in sorted(weights, key=lambda name: -weights[name].shape.num_elements()):
                variable = tf.Variable(functools.partial(tf.zeros, weights[name].shape), trainable=False)
                by_device.setdefault(variable.device, {})[name] = variable
        self._shards = [
            _Shard(strategy, {name: held[name] for name in weights if name in held}, step, precision)
            for held in by_device.values()
        ]
        sizes = [4 * sum(shape.num_elements() for shape in _shapes(shard.state)) for shard in self._shards]
        if max(sizes) > _MOST_BYTES:
            enough = max(len(sizes) + 1, math.ceil(sum(sizes) / _MOST_BYTES))
            raise UserError(
                f"A parameter server can hold {_MOST_BYTES / 1e9:g} GB of weights and optimiser state, and there "
                f"are {sum(sizes) / 1e9:.1f} GB. Use --parameter_servers {enough}, or --strategy multi_worker."
            )
        self._updated = [shard for shard in self._shards if shard.moving]
        self._state_functions = [self._state_graphs(shard) for shard in self._shards]
        vectors = [tf.TensorSpec([None])] * len(self._updated)
        self._apply = tf.function(self._apply_graph, input_signature=[vectors, tf.TensorSpec([])], autograph=False)

    @staticmethod
    def _state_graphs(shard: _Shard) -> tuple[Any, Any]:
        def read() -> tf.Tensor:
            with tf.device(shard.device):
                vector = packed(list(shard.state.values()))
            with tf.device(_CHIEF):
                return tf.identity(vector)

        def write(vector: tf.Tensor) -> None:
            with tf.device(shard.device):
                for variable, value in zip(shard.state.values(), unpacked(vector, _shapes(shard.state)), strict=True):
                    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)

        return tf.function(read, autograph=False), tf.function(write, autograph=False)

    def load(self) -> None:
        for shard, (_, write) in zip(self._shards, self._state_functions, strict=True):
            write(tf.constant(np.concatenate([np.ravel(self._own[name].numpy()) for name in shard.state])))

    def fetch(self) -> None:
        for shard, (read, _) in zip(self._shards, self._state_functions, strict=True):
            ends = np.cumsum([shape.num_elements() for shape in _shapes(shard.state)])
            for name, part in zip(shard.state, np.split(read().numpy(), ends[:-1]), strict=True):
                self._own[name].assign(part.reshape(self._own[name].shape))

    def apply(self, vectors: Sequence[tf.Tensor], rate: float) -> None:
        """What an `errand` has left on the servers."""
        self._apply(list(vectors), rate)

    def _apply_graph(self, vectors: list[tf.Tensor], rate: tf.Tensor) -> None:
        for shard, vector in zip(self._updated, vectors, strict=True):
            with tf.device(shard.device):
                shard.apply(vector, rate)

    def errand(self, worker: int, token: str) -> Any:
        """A graph that takes a job's text to a worker, with the weights straight from the servers.

        `token` names the Python function there that answers, with a report and an update. The graph returns the
        report, and the update's parts, which go straight to their servers and stay there.
        """
        device = f"/job:worker/replica:0/task:{worker}/device:CPU:0"

        def errand(job: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
            values: dict[str, tf.Tensor] = {}
            for shard in self._shards:
                with tf.device(shard.device):
                    vector = packed(list(shard.weights.values()))
                with tf.device(device):
                    values |= zip(shard.weights, unpacked(vector, _shapes(shard.weights)), strict=True)
            with tf.device(device):
                weights = vector if len(self._shards) == 1 else packed([values[name] for name in self._names])
                report, update = tf.raw_ops.PyFunc(input=[job, weights], token=token, Tout=[tf.string, tf.float32])
                parts = dict(zip(self._moving, unpacked(update, _shapes(self._moving)), strict=True))
                vectors = [packed([parts[name] for name in shard.moving]) for shard in self._updated]
            for number, shard in enumerate(self._updated):
                with tf.device(shard.device):
                    vectors[number] = tf.identity(update if len(self._shards) == 1 else vectors[number])
            with tf.device(_CHIEF):
                return tf.identity(report), vectors

        return tf.function(errand, autograph=False).get_concrete_function(tf.TensorSpec([], tf.string))
