"""Adam, AdamW, NovoGrad and Muon, the learning rate schedule, and float16's loss scale.

Keras has no NovoGrad, and its Muon leaves convolutions to AdamW. Its Adam takes three times as long as TensorFlow's
fused op, counts updates for all layers alike, and cannot skip one without a branch that waits for the GPU.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.stored import layer_of
from deepspeech_tf.config.training import OptimizerOptions
from deepspeech_tf.ops import native

# Muon's quintic, from Keller Jordan's description of it. A fifth step would cost a quarter more.
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 4
_ADAM_STEP_SIZE = 0.2  # root mean square, at a rate of 1
_FIRST_SCALE, _MAX_SCALE, _MIN_SCALE = 2.0**7, 2.0**15, 2.0**-7  # the loss is a sum over clips, so already large
_UPDATES_BEFORE_DOUBLING = 500


def rate_at(options: OptimizerOptions, peak: float, epochs_done: float, epochs: int) -> float:
    """The learning rate of the step whose middle lies `epochs_done` into a run of `epochs`."""
    warmup = min(options.warmup_epochs, epochs / 2)  # a shortened run must still reach its rate
    if epochs_done < warmup:
        return peak * epochs_done / warmup
    if options.lr_schedule == "constant":
        return peak
    done = min(1.0, (epochs_done - warmup) / (epochs - warmup))
    left = (1 + math.cos(math.pi * done)) / 2 if options.lr_schedule == "cosine" else (1 - done) ** options.decay_power
    final = min(options.final_learning_rate, peak)
    return final + (peak - final) * left


def describe_schedule(options: OptimizerOptions, peak: float, epochs: int) -> str:
    name = {"adam": "Adam", "adamw": "AdamW", "novograd": "NovoGrad", "muon": "Muon"}[options.optimizer]
    text = f"{name} at a rate of {peak:g}"
    if options.warmup_epochs:
        text += f", warmed up until epoch {min(options.warmup_epochs, epochs / 2):g} of this run"
    if options.lr_schedule != "constant":
        text += f", with {options.lr_schedule} decay to {min(options.final_learning_rate, peak):g} at its end"
    return text


def assign(variable: Any, value: tf.Tensor) -> None:
    """Set this replica's copy of a variable. `variable.assign` would combine the values of all replicas."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def pack(tensors: Sequence[Any]) -> tf.Tensor:
    """Many tensors as one vector, to send: a message for each would cost more than the bytes in it."""
    return tf.concat([tf.reshape(each, [-1]) for each in tensors], axis=0)


def unpack(vector: tf.Tensor, like: Sequence[Any]) -> list[tf.Tensor]:
    parts = tf.split(vector, [each.shape.num_elements() for each in like])
    return [tf.reshape(part, each.shape) for part, each in zip(parts, like, strict=True)]


def _zeros(shape: Any) -> Any:
    return tf.Variable(tf.zeros(shape), trainable=False)


class _Coefficients(NamedTuple):
    """Of one update. A skipped update has a rate of 0 and betas of 1, which change nothing and need no branch."""

    should_apply: tf.Tensor
    rate: tf.Tensor
    beta1: tf.Tensor
    beta2: tf.Tensor


class Optimizer:
    pretrained_layers: Collection[str] = ()  # they train at --encoder_rate_factor times the rate

    def __init__(self, weights: Mapping[str, Any], options: OptimizerOptions) -> None:
        self.weights, self.options = dict(weights), options
        # Each layer counts its own updates, so that one that is unfrozen late starts as a new one does.
        self._counters = {layer: _zeros([]) for layer in dict.fromkeys(map(layer_of, weights))}
        self.state: dict[str, Any] = {}
        for name in weights:
            self.state |= {f"{name}/{slot}": _zeros(shape) for slot, shape in self._slots(name).items()}
            self.state[f"{name}/updates"] = self._counters[layer_of(name)]

    def load(self, stored: Mapping[str, Any]) -> list[str]:
        """Returns the layers that had no stored state of this optimiser, and start afresh."""
        fresh = list(dict.fromkeys(layer_of(name) for name in self.state if name not in stored))
        for name, variable in self.state.items():
            variable.assign(np.zeros(variable.shape, np.float32) if layer_of(name) in fresh else stored[name])
        return fresh

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor, should_apply: tf.Tensor) -> None:
        """Update this replica's copy of the weights. If not `should_apply`, the gradients must be zero."""
        coefficients = _Coefficients(
            should_apply,
            rate=tf.where(should_apply, rate, 0.0),
            beta1=tf.where(should_apply, self.options.beta1, 1.0),
            beta2=tf.where(should_apply, self.options.beta2, 1.0),
        )
        updates = {}
        for layer, counter in self._counters.items():
            assign(counter, counter + tf.cast(should_apply, tf.float32))
            updates[layer] = tf.maximum(counter, 1.0)
        self._update(dict(zip(self.weights, gradients, strict=True)), updates, coefficients)

    def _rate(self, name: str, now: _Coefficients) -> tf.Tensor:
        return now.rate * self.options.encoder_rate_factor if layer_of(name) in self.pretrained_layers else now.rate

    def _slots(self, name: str) -> dict[str, Any]:
        """The name and shape of each variable that is kept for a weight."""
        raise NotImplementedError

    def _update(self, gradients: dict[str, tf.Tensor], updates: dict[str, tf.Tensor], now: _Coefficients) -> None:
        """`gradients` is by weight. `updates` counts each layer's updates, this one included."""
        raise NotImplementedError


class Adam(Optimizer):
    """By DeepSpeech's formula. AdamW first shrinks each weight by the rate times the decay."""

    def _slots(self, name: str) -> dict[str, Any]:
        return dict.fromkeys(("m", "v"), self.weights[name].shape)

    def _decay(self, weight: Any, rate: tf.Tensor) -> None:
        if self.options.optimizer != "adam" and self.options.weight_decay:
            assign(weight, weight * (1 - rate * self.options.weight_decay))

    def _update(self, gradients: dict[str, tf.Tensor], updates: dict[str, tf.Tensor], now: _Coefficients) -> None:
        for name, gradient in gradients.items():
            self._decay(self.weights[name], self._rate(name, now))
            tf.raw_ops.ResourceApplyAdam(
                var=self.weights[name].handle,
                m=self.state[f"{name}/m"].handle,
                v=self.state[f"{name}/v"].handle,
                beta1_power=self.options.beta1 ** updates[layer_of(name)],
                beta2_power=self.options.beta2 ** updates[layer_of(name)],
                lr=self._rate(name, now),
                beta1=now.beta1,
                beta2=now.beta2,
                epsilon=self.options.epsilon,
                grad=gradient,
            )


class NovoGrad(Optimizer):
    """arXiv:1905.11286: momentum of each weight's gradient over its running norm, plus the decay."""

    def _slots(self, name: str) -> dict[str, Any]:
        return {"momentum": self.weights[name].shape, "squared_norm": []}

    def _update(self, gradients: dict[str, tf.Tensor], updates: dict[str, tf.Tensor], now: _Coefficients) -> None:
        decay = tf.where(now.should_apply, self.options.weight_decay, 0.0)
        for name, gradient in gradients.items():
            weight, running = self.weights[name], self.state[f"{name}/squared_norm"]
            beta2 = tf.where(now.should_apply & (updates[layer_of(name)] == 1), 0.0, now.beta2)
            squared_norm = beta2 * running + (1 - beta2) * 2 * tf.nn.l2_loss(gradient)
            assign(running, squared_norm)
            tf.raw_ops.ResourceApplyMomentum(
                var=weight.handle,
                accum=self.state[f"{name}/momentum"].handle,
                lr=self._rate(name, now),
                grad=gradient * tf.math.rsqrt(squared_norm + self.options.epsilon) + decay * weight,
                momentum=now.beta1,
            )


class Muon(Adam):
    """Each hidden kernel moves along its momentum with all singular values made about equal; the rest is AdamW.

    The step is scaled to AdamW's usual size (arXiv:2502.16982), so that one rate and one decay serve both.
    """

    def __init__(self, weights: Mapping[str, Any], options: OptimizerOptions, output_layer: str, dtype: str) -> None:
        self._dtype = dtype
        self._shapes = {  # of the hidden kernels, as matrices
            name: _matrix_shape(name, weight.shape)
            for name, weight in weights.items()
            if name.endswith(("/kernel", "/recurrent_kernel"))
            and "depthwise" not in name
            and layer_of(name) != output_layer
        }
        super().__init__(weights, options)

    def _slots(self, name: str) -> dict[str, Any]:
        return {"velocity": self.weights[name].shape} if name in self._shapes else super()._slots(name)

    def _update(self, gradients: dict[str, tf.Tensor], updates: dict[str, tf.Tensor], now: _Coefficients) -> None:
        super()._update({name: each for name, each in gradients.items() if name not in self._shapes}, updates, now)
        nesterov = {}
        for name, shape in self._shapes.items():
            velocity = now.beta1 * self.state[f"{name}/velocity"] + gradients[name]
            assign(self.state[f"{name}/velocity"], velocity)
            nesterov[name] = tf.reshape(now.beta1 * velocity + gradients[name], shape)
        for name, direction in self._directions(nesterov).items():
            weight, rate = self.weights[name], self._rate(name, now)
            size = rate * _ADAM_STEP_SIZE * math.sqrt(max(self._shapes[name]))
            self._decay(weight, rate)
            delta = tf.reshape(tf.cast(direction, tf.float32), weight.shape)
            tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=size, delta=delta)

    def _directions(self, matrices: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """On a CPU this is a quarter of a small network's step, so there each replica does only some matrices."""
        context = tf.distribute.get_replica_context()
        replicas = context.num_replicas_in_sync
        if replicas == 1 or native.has_gpu() or not matrices:
            return {name: orthogonalize(matrix, self._dtype) for name, matrix in matrices.items()}
        by_size = sorted(matrices, key=lambda name: math.prod(self._shapes[name]), reverse=True)
        own = by_size[int(tf.get_static_value(context.replica_id_in_sync_group)) :: replicas]
        parts = [
            orthogonalize(matrix, self._dtype) if name in own else tf.zeros(matrix.shape, self._dtype)
            for name, matrix in matrices.items()
        ]
        return dict(zip(matrices, unpack(context.all_reduce("SUM", pack(parts)), parts), strict=True))


def _matrix_shape(name: str, shape: Sequence[int]) -> tuple[int, int]:
    """(inputs, outputs). The last axis of a kernel is its outputs, but attention's are [inputs, heads, size]."""
    input_axes = 1 if name.endswith(("/query/kernel", "/key/kernel", "/value/kernel")) else len(shape) - 1
    return math.prod(shape[:input_axes]), math.prod(shape[input_axes:])


def orthogonalize(matrix: tf.Tensor, dtype: str) -> tf.Tensor:
    """Move each singular value that is not tiny to between 0.7 and 1.2, by Newton-Schulz iteration."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = tf.cast(matrix * tf.math.rsqrt(tf.reduce_sum(tf.square(matrix)) + 1e-20), dtype)
    a, b, c = _NEWTON_SCHULZ
    identity = tf.eye(min(matrix.shape), dtype=dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = tf.matmul(x, x, transpose_a=tall, transpose_b=not tall)
        factor = tf.matmul(gram, c * gram + b * identity) + a * identity
        x = tf.matmul(x, factor) if tall else tf.matmul(factor, x)
    return x


def build_optimizer(
    weights: Mapping[str, Any], options: OptimizerOptions, output_layer: str, precision: str = "float32"
) -> Optimizer:
    if options.optimizer == "muon":
        return Muon(weights, options, output_layer, "bfloat16" if precision == "bfloat16" else "float32")
    return (NovoGrad if options.optimizer == "novograd" else Adam)(weights, options)


class LossScale:
    """float16 loses small gradients unless the loss is scaled up first, as far as it can be without overflow."""

    def __init__(self, enabled: bool) -> None:
        initial = {"loss_scale/factor": _FIRST_SCALE, "loss_scale/good_updates": 0.0} if enabled else {}
        self.state = {name: tf.Variable(value, trainable=False) for name, value in initial.items()}

    @property
    def factor(self) -> Any:
        return tf.convert_to_tensor(self.state["loss_scale/factor"]) if self.state else 1.0

    def load(self, stored: Mapping[str, Any]) -> None:
        for name in self.state.keys() & stored.keys():
            self.state[name].assign(stored[name])

    def update(self, finite: tf.Tensor, dry_run: tf.Tensor) -> tf.Tensor:
        """Adapt to whether a gradient was `finite`. Returns whether the scale was lowered."""
        if not self.state:
            return tf.constant(False)
        factor, good_updates = self.state.values()
        lowered = ~finite & (factor > _MIN_SCALE)
        streak = tf.where(finite, good_updates + 1, 0.0)
        raised = (streak >= _UPDATES_BEFORE_DOUBLING) & (factor < _MAX_SCALE)
        assign(factor, tf.where(dry_run, factor, factor * tf.where(lowered, 0.5, tf.where(raised, 2.0, 1.0))))
        assign(good_updates, tf.where(dry_run, good_updates, tf.where(raised, 0.0, streak)))
        return lowered
