"""A model from its description, and its weights by name."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from deepspeech_tf.backend import keras
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.schema import DropoutOptions
from deepspeech_tf.errors import UserError
from deepspeech_tf.models.deepspeech1 import DeepSpeech1


def build_model(
    spec: ModelSpec,
    weights: Mapping[str, np.ndarray] | None = None,
    dropout: DropoutOptions | None = None,
    seed: int = 0,
) -> DeepSpeech1:
    """With all of `weights`, or else with fresh ones drawn from `seed`. `model.layers` run bottom to top."""
    callers_state = random.getstate()
    random.seed(seed)  # Keras's initialisers draw their seeds from it
    try:
        model = DeepSpeech1(spec.model, spec.alphabet.num_classes, dropout or DropoutOptions())
    finally:
        random.setstate(callers_state)
    if weights is not None:
        load_weights(model, weights)
    return model


def named_weights(model: keras.Model) -> dict[str, Any]:
    """The model's `tf.Variable`s under the names that checkpoints use, such as "lstm/kernel"."""
    return {f"{layer.name}/{weight.name}": weight.value for layer in model.layers for weight in layer.weights}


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
