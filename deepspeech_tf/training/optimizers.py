"""Adam, AdamW, NovoGrad and Muon, on TensorFlow's fused ops: few passes over each weight.

Keras's optimisers make more, and cannot skip an update without a branch that waits for the GPU.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.config.training import OptimizerOptions
from deepspeech_tf.ops import native
from deepspeech_tf.training.packing import packed, unpacked

# Muon's quintic, from Keller Jordan's description of it. A fifth step would cost a quarter more.
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 4
_ADAM_STEP_SIZE = 0.2  # root mean square, at a rate of 1


def _layer(name: str) -> str:
    return name.partition("/")[0]


def _zeros(shape: Any) -> Any:
    return tf.Variable(tf.zeros(shape), trainable=False)


class Optimizer:
    def __init__(self, weights: Mapping[str, Any], options: OptimizerOptions) -> None:
        self.weights = dict(weights)
        self.options = options
        # Each layer counts its own updates, so that one that thaws late starts as a new one does.
        self._counters = {layer: _zeros([]) for layer in dict.fromkeys(map(_layer, weights))}
        self.state: dict[str, Any] = {}
        for name in weights:
            self.state |= {f"{name}/{slot}": _zeros(shape) for slot, shape in self._slots(name).items()}
            self.state[f"{name}/updates"] = self._counters[_layer(name)]

    def load(self, stored: Mapping[str, Any]) -> list[str]:
        """Returns the layers that had no stored state of this optimiser, and start afresh."""
        fresh = list(dict.fromkeys(_layer(name) for name in self.state if name not in stored))
        for name, variable in self.state.items():
            variable.assign(np.zeros(variable.shape, np.float32) if _layer(name) in fresh else stored[name])
        return fresh

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor, go: tf.Tensor) -> None:
        """Update this replica's copy of the weights. If `go` is false and the gradients zero, nothing moves."""
        options, updates = self.options, {}
        for layer, counter in self._counters.items():
            tf.raw_ops.AssignAddVariableOp(resource=counter.handle, value=tf.cast(go, tf.float32))
            updates[layer] = tf.maximum(counter, 1.0)
        rate, betas = tf.where(go, rate, 0.0), (tf.where(go, options.beta1, 1.0), tf.where(go, options.beta2, 1.0))
        for name, gradient in zip(self.weights, gradients, strict=True):
            self._update(name, gradient, rate, betas, updates[_layer(name)], go)

    def _slots(self, name: str) -> dict[str, Any]:
        """The name and shape of each variable that is kept for a weight."""
        raise NotImplementedError

    def _update(
        self, name: str, gradient: tf.Tensor, rate: tf.Tensor, betas: Any, updates: tf.Tensor, go: tf.Tensor
    ) -> None:
        raise NotImplementedError


class Adam(Optimizer):
    """By DeepSpeech's formula. AdamW first shrinks each weight by the rate times the decay."""

    def _slots(self, name: str) -> dict[str, Any]:
        return dict.fromkeys(("m", "v"), self.weights[name].shape)

    def _decay(self, weight: Any, rate: tf.Tensor) -> None:
        if self.options.optimizer != "adam" and self.options.weight_decay:
            tf.raw_ops.AssignVariableOp(resource=weight.handle, value=weight * (1 - rate * self.options.weight_decay))

    def _update(
        self, name: str, gradient: tf.Tensor, rate: tf.Tensor, betas: Any, updates: tf.Tensor, go: tf.Tensor
    ) -> None:
        options, weight = self.options, self.weights[name]
        self._decay(weight, rate)
        tf.raw_ops.ResourceApplyAdam(
            var=weight.handle,
            m=self.state[f"{name}/m"].handle,
            v=self.state[f"{name}/v"].handle,
            beta1_power=options.beta1**updates,
            beta2_power=options.beta2**updates,
            lr=rate,
            beta1=betas[0],
            beta2=betas[1],
            epsilon=options.epsilon,
            grad=gradient,
        )


class NovoGrad(Optimizer):
    """arXiv:1905.11286: momentum of each weight's gradient over its running norm, plus the decay."""

    def _slots(self, name: str) -> dict[str, Any]:
        return {"momentum": self.weights[name].shape, "squared_norm": []}

    def _update(
        self, name: str, gradient: tf.Tensor, rate: tf.Tensor, betas: Any, updates: tf.Tensor, go: tf.Tensor
    ) -> None:
        options, weight, running = self.options, self.weights[name], self.state[f"{name}/squared_norm"]
        kept = tf.where(go & (updates == 1), 0.0, betas[1])
        squared_norm = kept * running + (1 - kept) * 2 * tf.nn.l2_loss(gradient)
        tf.raw_ops.AssignVariableOp(resource=running.handle, value=squared_norm)
        decay = tf.where(go, options.weight_decay, 0.0)
        tf.raw_ops.ResourceApplyMomentum(
            var=weight.handle,
            accum=self.state[f"{name}/momentum"].handle,
            lr=rate,
            grad=gradient * tf.math.rsqrt(squared_norm + options.epsilon) + decay * weight,
            momentum=betas[0],
        )


class Muon(Adam):
    """Each hidden kernel moves along its momentum with all singular values made about equal; the rest is AdamW.

    The step is scaled to AdamW's usual size (arXiv:2502.16982), so that one rate and one decay serve both.
    """

    def __init__(self, weights: Mapping[str, Any], options: OptimizerOptions, dtype: str) -> None:
        self._dtype = dtype
        output = _layer(list(weights)[-1])
        self._matrices = {
            name: (math.prod(weight.shape[:-1]), weight.shape[-1])
            for name, weight in weights.items()
            if name.endswith(("/kernel", "/recurrent_kernel")) and _layer(name) != output
        }
        super().__init__(weights, options)

    def _slots(self, name: str) -> dict[str, Any]:
        return {"velocity": self.weights[name].shape} if name in self._matrices else super()._slots(name)

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor, go: tf.Tensor) -> None:
        super().apply(gradients, rate, go)
        named = dict(zip(self.weights, gradients, strict=True))
        rate, beta = tf.where(go, rate, 0.0), tf.where(go, self.options.beta1, 1.0)
        ahead = {}  # Nesterov's momentum
        for name, shape in self._matrices.items():
            velocity = beta * self.state[f"{name}/velocity"] + named[name]
            tf.raw_ops.AssignVariableOp(resource=self.state[f"{name}/velocity"].handle, value=velocity)
            ahead[name] = tf.reshape(beta * velocity + named[name], shape)
        for name, step in self._steps(ahead).items():
            weight, size = self.weights[name], rate * _ADAM_STEP_SIZE * math.sqrt(max(self._matrices[name]))
            self._decay(weight, rate)
            delta = tf.reshape(tf.cast(step, tf.float32), weight.shape)
            tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=size, delta=delta)

    def _steps(self, matrices: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """On a CPU these are a third of a small network's step, so replicas there share them out."""
        context = tf.distribute.get_replica_context()
        if context.num_replicas_in_sync == 1 or native.has_gpu() or not matrices:
            return self._orthogonalized(matrices)
        me = int(tf.get_static_value(context.replica_id_in_sync_group))
        owners = _owners(self._matrices, context.num_replicas_in_sync)
        own = self._orthogonalized({name: each for name, each in matrices.items() if owners[name] == me})
        parts = [own[name] if name in own else tf.zeros(each.shape, self._dtype) for name, each in matrices.items()]
        everyones = context.all_reduce("SUM", packed(parts))
        return dict(zip(matrices, unpacked(everyones, [part.shape for part in parts]), strict=True))

    def _orthogonalized(self, matrices: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Matrices of one shape are done together."""
        results: dict[str, tf.Tensor] = {}
        for shape in dict.fromkeys(self._matrices[name] for name in matrices):
            names = [name for name in matrices if self._matrices[name] == shape]
            stacked = orthogonalized(tf.stack([matrices[name] for name in names]), self._dtype)
            results.update(zip(names, tf.unstack(stacked), strict=True))
        return results

    def _update(self, name: str, *rest: Any) -> None:
        if name not in self._matrices:
            super()._update(name, *rest)


def _owners(shapes: Mapping[str, tuple[int, int]], replicas: int) -> dict[str, int]:
    """The replica for each matrix: the costliest first, each to the one that has least to do."""
    costs = {name: min(shape) ** 2 * (2 * max(shape) + min(shape)) for name, shape in shapes.items()}
    loads, owners = [0] * replicas, {}
    for name in sorted(costs, key=lambda name: -costs[name]):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += costs[name]
    return owners


def orthogonalized(matrices: tf.Tensor, dtype: str) -> tf.Tensor:
    """[count, rows, columns], with each singular value that is not tiny moved to between 0.7 and 1.2."""
    tall = matrices.shape[1] > matrices.shape[2]
    norms = tf.math.rsqrt(tf.reduce_sum(tf.square(matrices), [1, 2], keepdims=True) + 1e-20)
    x = tf.cast(matrices * norms, dtype)
    a, b, c = _NEWTON_SCHULZ
    diagonal = tf.eye(min(matrices.shape[1:]), dtype=dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = tf.matmul(x, x, transpose_a=tall, transpose_b=not tall)
        factor = tf.matmul(gram, c * gram + b * diagonal) + a * diagonal
        x = tf.matmul(x, factor) if tall else tf.matmul(factor, x)
    return x


def build_optimizer(weights: Mapping[str, Any], options: OptimizerOptions, precision: str = "float32") -> Optimizer:
    """`weights` run from the bottom layer to the output."""
    if options.optimizer == "muon":
        return Muon(weights, options, "bfloat16" if precision == "bfloat16" else "float32")
    return (NovoGrad if options.optimizer == "novograd" else Adam)(weights, options)
