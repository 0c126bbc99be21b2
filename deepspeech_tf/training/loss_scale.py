"""float16 loses small gradients unless the loss is scaled up first, as far as it can be without overflow."""

from collections.abc import Mapping
from typing import Any

from deepspeech_tf.backend import tf

_FIRST, _HIGHEST, _LOWEST = 2.0**7, 2.0**15, 2.0**-7  # the loss is a sum over clips, so it is large already
_UPDATES_BEFORE_DOUBLING = 500


class LossScale:
    def __init__(self, needed: bool) -> None:
        starts = {"loss_scale/factor": _FIRST, "loss_scale/good_updates": 0.0} if needed else {}
        self.state = {name: tf.Variable(value, trainable=False) for name, value in starts.items()}

    @property
    def factor(self) -> Any:
        return tf.convert_to_tensor(self.state["loss_scale/factor"]) if self.state else 1.0

    def load(self, stored: Mapping[str, Any]) -> None:
        for name in self.state.keys() & stored.keys():
            self.state[name].assign(stored[name])

    def adapt(self, finite: tf.Tensor, commit: tf.Tensor) -> tf.Tensor:
        """After an update whose gradient was `finite` or not. Returns whether the scale was lowered."""
        if not self.state:
            return tf.constant(False)
        factor, good_updates = self.state.values()
        lowered = ~finite & (factor > _LOWEST)
        run = tf.where(finite, good_updates + 1, 0.0)
        raised = (run >= _UPDATES_BEFORE_DOUBLING) & (factor < _HIGHEST)
        changed = factor * tf.where(lowered, 0.5, tf.where(raised, 2.0, 1.0))
        for variable, value in ((factor, changed), (good_updates, tf.where(raised, 0.0, run))):
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.where(commit, value, variable))
        return lowered
