"""What works on any network: building it, its weights by name, freezing, and one forward pass of training."""

import random
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.stored import ModelSpec, layer_of
from deepspeech_tf.config.models import DropoutOptions
from deepspeech_tf.errors import UserError
from deepspeech_tf.models.transformer import constant_stages


def build_model(
    spec: ModelSpec,
    weights: Mapping[str, np.ndarray] | None = None,
    dropout: DropoutOptions | None = None,
    seed: int = 0,
    precision: str = "float32",
    constant: Collection[str] = (),
) -> keras.Model:
    """With all of `weights`, or else with fresh ones drawn from `seed`.

    They are float32 in any `precision`, except in an encoder's `constant` layers, which are never trained or saved.
    """
    callers_state, callers_policy = random.getstate(), keras.config.dtype_policy()
    random.seed(seed)  # Keras's initialisers draw their seeds from it
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        with constant_stages(constant):
            network = spec.family.build(spec.extractor.size, spec.alphabet.num_classes, dropout or DropoutOptions())
    finally:
        random.setstate(callers_state)
        keras.config.set_dtype_policy(callers_policy)
    if weights is not None:
        load_weights(network, weights)
    return network


def _by_name(weights: list[Any]) -> dict[str, Any]:
    named = {re.sub(r"\._\w+", "", weight.path).replace(".", "/"): weight for weight in weights}
    if len(named) < len(weights):
        raise ValueError("Two weights of this network have one name, so a checkpoint would lose one.")
    return named


def named_weights(network: keras.Model, trainable_only: bool = False) -> dict[str, Any]:
    """The `tf.Variable`s under the names that checkpoints use, such as "lstm/kernel", from the bottom layer up."""
    weights = _by_name([weight for layer in network.layers for weight in layer.weights])
    return {name: weight.value for name, weight in weights.items() if weight.trainable or not trainable_only}


def layer_names(network: keras.Model) -> list[str]:
    """The layers that --drop_source_layers and --freeze_source_layers count, from the bottom up."""
    return list(dict.fromkeys(map(layer_of, named_weights(network))))


def freeze(network: keras.Model, frozen: Collection[str]) -> None:
    """Freeze these of `layer_names`, and unfreeze the others. It holds for what is traced afterwards."""
    for layer in network.layers:
        trainable = layer.name.partition(".")[0] not in frozen
        if layer.trainable != trainable:
            layer.trainable = trainable


def release(network: keras.Model) -> None:
    """Empty its weights. TensorFlow keeps every graph that has a custom gradient for good, and with it the weights."""
    for variable in named_weights(network).values():
        for copy in getattr(variable, "values", [variable]):  # one on each device
            tf.raw_ops.AssignVariableOp(resource=copy.handle, value=tf.zeros([0], copy.dtype))


def training_pass(
    network: keras.Model, features: tf.Tensor, lengths: tf.Tensor, seed: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
    """Logits, their lengths, and the new values of the weights that the pass would change, such as moving averages.

    No variable is changed, so the caller can combine several passes or discard one. Dropout depends on `seed`
    (int64 [2]) alone, so a resumed run is exact.
    """
    weights = _by_name(network.weights)
    known = {id(weight) for weight in weights.values()}
    generators = [variable for variable in network.variables if id(variable) not in known]
    seeds = tf.unstack(tf.random.split(seed, len(generators))) if generators else []
    state = [(generator, tf.cast(seed, generator.dtype)) for generator, seed in zip(generators, seeds, strict=True)]
    with keras.StatelessScope(state) as scope:
        logits, lengths = network((features, lengths), training=True)
    updates = {name: scope.get_current_value(weight) for name, weight in weights.items()}
    return logits, lengths, {name: value for name, value in updates.items() if value is not None}


def count_parameters(network: keras.Model) -> int:
    """Of the weights that train, so without batch norm's moving averages, as papers count them."""
    return sum(weight.shape.num_elements() for weight in named_weights(network, trainable_only=True).values())


def weight_sizes(spec: ModelSpec, trainable_only: bool = False) -> dict[str, int]:
    """Of a network that is built in a graph which never runs, so that it takes no memory."""
    with tf.Graph().as_default():
        weights = named_weights(build_model(spec), trainable_only)
    return {name: weight.shape.num_elements() for name, weight in weights.items()}


def load_weights(network: keras.Model, weights: Mapping[str, np.ndarray], leave: Collection[str] = ()) -> None:
    """Set every weight outside the layers to `leave`. Nothing may be missing, left over or of another shape."""
    variables = named_weights(network)
    for name in sorted({*variables, *weights}):
        if layer_of(name) in leave:
            continue
        value = weights.get(name)  # one at a time, since an encoder's are read from disk here
        found = "absent" if value is None else value.shape
        wanted = tuple(variables[name].shape) if name in variables else "absent"
        if value is None or found != wanted:
            raise UserError(
                f"The stored weights do not fit the network: {name} is {found} in the file and {wanted} in the "
                "network. Use another checkpoint."
            )
        variables[name].assign(_as_tensor(value, variables[name].dtype))


def _as_tensor(value: np.ndarray | tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """A published kernel is a transposed view, which is put in order only after the cast has made it smaller."""
    if isinstance(value, np.ndarray) and not value.flags.c_contiguous:
        return tf.transpose(tf.cast(value.T, dtype))
    return tf.cast(value, dtype)
