"""A model from its description, and its weights by name."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.models import DropoutOptions
from deepspeech_tf.errors import UserError
from deepspeech_tf.models.deepspeech1 import DeepSpeech1
from deepspeech_tf.models.deepspeech2 import DeepSpeech2
from deepspeech_tf.models.jasper import Jasper
from deepspeech_tf.models.layers import Composite

_NETWORKS: dict[str, Any] = {
    "deepspeech1": DeepSpeech1,
    "deepspeech2": DeepSpeech2,
    "jasper": Jasper,
    "quartznet": Jasper,
}


def build_model(
    spec: ModelSpec,
    weights: Mapping[str, np.ndarray] | None = None,
    dropout: DropoutOptions | None = None,
    seed: int = 0,
    precision: str = "float32",
) -> keras.Model:
    """With all of `weights`, or else with fresh ones drawn from `seed`. They are float32 in any `precision`.

    Every model maps (features [batch, frames, size], lengths, train_pass=None) to float32 logits
    [spec.output_frames(frames), batch, classes], and its `layers` run from the bottom to the top.
    """
    callers_state, callers_policy = random.getstate(), keras.config.dtype_policy()
    random.seed(seed)  # Keras's initialisers draw their seeds from it
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        model = _NETWORKS[spec.model.model](spec, dropout or DropoutOptions())
    finally:
        random.setstate(callers_state)
        keras.config.set_dtype_policy(callers_policy)
    if weights is not None:
        load_weights(model, weights)
    return model


def named_weights(model: keras.Model, trainable_only: bool = False) -> dict[str, Any]:
    """The model's `tf.Variable`s under the names that checkpoints use, such as "lstm/kernel"."""
    owners: dict[str, Any] = {}
    for layer in model.layers:
        if isinstance(layer, Composite):
            owners |= {f"{layer.name}/{name}": part for name, part in layer.parts.items()}
        else:
            owners[layer.name] = layer
    return {
        f"{prefix}/{weight.name}": weight.value
        for prefix, owner in owners.items()
        for weight in (owner.trainable_weights if trainable_only else owner.weights)
    }


def count_parameters(model: keras.Model) -> int:
    """Without batch norm's running averages, as papers count them."""
    return sum(weight.shape.num_elements() for weight in named_weights(model, trainable_only=True).values())


def weight_sizes(spec: ModelSpec, trainable_only: bool = False) -> dict[str, int]:
    """Of a network that is built in a graph which never runs, so that it takes no memory."""
    with tf.Graph().as_default():
        weights = named_weights(build_model(spec), trainable_only)
    return {name: weight.shape.num_elements() for name, weight in weights.items()}


def load_weights(model: keras.Model, weights: Mapping[str, np.ndarray]) -> None:
    """Set every weight. Nothing may be missing, left over or of another shape."""
    variables = named_weights(model)
    wanted = {name: tuple(variable.shape) for name, variable in variables.items()}
    found = {name: tuple(value.shape) for name, value in weights.items()}
    for name in sorted(wanted.keys() | found.keys()):
        if wanted.get(name) != found.get(name):
            raise UserError(
                f"The stored weights do not fit the network: {name} is {found.get(name, 'absent')} in the "
                f"file and {wanted.get(name, 'absent')} in the network. Use another checkpoint."
            )
    for name, variable in variables.items():
        variable.assign(weights[name])
