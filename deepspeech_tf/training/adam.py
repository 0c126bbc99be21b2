"""Adam by DeepSpeech's formula, on TensorFlow's fused op: one pass over each weight.

Keras's Adam makes several passes, and cannot skip an update without a branch that waits for the GPU.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.config.schema import TrainingOptions


class Adam:
    def __init__(self, weights: Mapping[str, Any], options: TrainingOptions) -> None:
        self.weights = dict(weights)
        self.options = options
        # Each weight counts its own updates, so that a layer that thaws late gets its bias correction.
        self.state = {
            f"{name}/{slot}": tf.Variable(tf.zeros(shape), trainable=False)
            for name, weight in weights.items()
            for slot, shape in (("m", weight.shape), ("v", weight.shape), ("updates", []))
        }

    def load(self, stored: Mapping[str, np.ndarray]) -> list[str]:
        """Returns the layers that had no stored state, and start afresh."""
        for name, variable in self.state.items():
            variable.assign(stored[name] if name in stored else tf.zeros(variable.shape))
        return list(dict.fromkeys(name.partition("/")[0] for name in self.state if name not in stored))

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor, go: tf.Tensor) -> None:
        """Update this replica's copy of the weights. If `go` is false and the gradients zero, nothing moves."""
        options = self.options
        for (name, weight), gradient in zip(self.weights.items(), gradients, strict=True):
            counter = self.state[f"{name}/updates"]
            tf.raw_ops.AssignAddVariableOp(resource=counter.handle, value=tf.cast(go, tf.float32))
            updates = tf.maximum(counter, 1.0)
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle,
                m=self.state[f"{name}/m"].handle,
                v=self.state[f"{name}/v"].handle,
                beta1_power=options.beta1**updates,
                beta2_power=options.beta2**updates,
                lr=tf.where(go, rate, 0.0),
                beta1=tf.where(go, options.beta1, 1.0),
                beta2=tf.where(go, options.beta2, 1.0),
                epsilon=options.epsilon,
                grad=gradient,
            )
