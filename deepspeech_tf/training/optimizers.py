"""Adam, AdamW and NovoGrad, on TensorFlow's fused ops: few passes over each weight.

Keras's optimisers make more, and cannot skip an update without a branch that waits for the GPU.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.config.schema import OptimizerOptions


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
        for name, weight in weights.items():
            self.state |= {f"{name}/{slot}": _zeros(shape) for slot, shape in self._slots(weight).items()}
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

    def _slots(self, weight: Any) -> dict[str, Any]:
        """The name and shape of each variable that is kept for a weight."""
        raise NotImplementedError

    def _update(
        self, name: str, gradient: tf.Tensor, rate: tf.Tensor, betas: Any, updates: tf.Tensor, go: tf.Tensor
    ) -> None:
        raise NotImplementedError


class Adam(Optimizer):
    """By DeepSpeech's formula. AdamW first shrinks each weight by the rate times the decay."""

    def _slots(self, weight: Any) -> dict[str, Any]:
        return {"m": weight.shape, "v": weight.shape}

    def _update(
        self, name: str, gradient: tf.Tensor, rate: tf.Tensor, betas: Any, updates: tf.Tensor, go: tf.Tensor
    ) -> None:
        options, weight = self.options, self.weights[name]
        if options.optimizer == "adamw" and options.weight_decay:
            tf.raw_ops.AssignVariableOp(resource=weight.handle, value=weight * (1 - rate * options.weight_decay))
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

    def _slots(self, weight: Any) -> dict[str, Any]:
        return {"momentum": weight.shape, "squared_norm": []}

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


def build_optimizer(weights: Mapping[str, Any], options: OptimizerOptions) -> Optimizer:
    return (NovoGrad if options.optimizer == "novograd" else Adam)(weights, options)
