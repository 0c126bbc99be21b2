"""What the pretrained encoders share: a front end, a stack of layers, and a head of ours on top."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from deepspeech_tf.config.option import option
from deepspeech_tf.models.family import Family

if TYPE_CHECKING:
    from deepspeech_tf.backend import keras
    from deepspeech_tf.config.models import DropoutOptions
    from deepspeech_tf.models.transformer import Stage

_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "swish": "silu", "silu": "silu"}  # Transformers' name -> Keras's


def activation_of(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise ValueError(f'Its activation "{name}" is not supported.')
    return _ACTIVATIONS[name]


def require(config: Mapping[str, Any], **supported: Any) -> None:
    """A setting that is left out has Transformers' default, which is the supported one."""
    for name, value in supported.items():
        if config.get(name, value) != value:
            raise ValueError(f"Its {name} is {config[name]!r}, and only {value!r} is supported.")


class _State(NamedTuple):
    """What passes up from one layer of an encoder to the next. Each tensor is [batch, frames, width]."""

    x: Any
    mixed: Any  # the sum of the head's inputs so far, or None
    lengths: Any


@dataclass(frozen=True)
class Encoder(Family):
    """The plain fields are read from the published model's config.json."""

    size_flag = "--head_width"
    defaults: ClassVar[Mapping[str, Any]] = {"dropout_rate": 0.1}
    is_pretrained = True
    useful_depth: ClassVar[float] = 0.75  # the share of its layers that a head does best on
    model_types: ClassVar[tuple[str, ...]]  # as config.json names them
    # From Transformers' names of weights to ours: patterns and their replacements, applied in order. A weight belongs
    # to the encoder if its name then starts with "front_end.", "layers.N." or "tail.".
    renames: ClassVar[Sequence[tuple[str, str]]]

    head: str = option(
        "gated",
        "what lies between the encoder and the output layer. gated, conv: convolutions. linear: nothing.",
        choices=("gated", "conv", "lstm", "gru", "linear"),
    )
    head_layers: int = option(6, "convolutions, or two-directional recurrent layers.", minimum=1, maximum=32)
    head_width: int = option(256, "width of the head.", minimum=2, maximum=4096)
    head_inputs: int = option(9, "the head reads the mean of so many top layers.", minimum=1, maximum=128)

    depth: int = 1  # the layers that are used
    with_tail: bool = True  # what the published model has above its last layer, which only a linear head reads
    width: int = 8
    heads: int = 1
    inner_width: int = 8
    activation: str = "gelu"
    epsilon: float = 1e-5

    # Each encoder defines these.

    @classmethod
    def sizes_from(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """Raises ValueError, with the reason, for a variant that is not supported."""
        return {
            "depth": config["num_hidden_layers"],
            "width": config["hidden_size"],
            "heads": config["num_attention_heads"],
            "inner_width": config["intermediate_size"],
            "activation": activation_of(config["hidden_act"]),
            "epsilon": config.get("layer_norm_eps", 1e-5),
        }

    @classmethod
    def features_from(cls, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> dict[str, Any]:
        """The values of the features' flags."""
        raise NotImplementedError

    def front_end(self, feature_size: int) -> "Stage":
        """Features -> one frame of `width` every 20 ms."""
        raise NotImplementedError

    def block(self, name: str, with_tail: bool) -> "Stage":
        raise NotImplementedError

    # The rest is shared.

    def our_name(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def part_named(self, published: str) -> str | None:
        """Our name for a published part, such as "layer_1.fc1.". None if it is no part of the encoder."""
        name = self.our_name(published)
        if match := re.fullmatch(r"layers\.(\d+)\.(.*)", name):
            return f"layer_{int(match[1]) + 1}.{match[2]}"
        if name.startswith("tail."):
            return f"layer_{self.depth}.{name}"
        return name if name.startswith("front_end.") else None

    def describe(self) -> str:
        head = (
            "no head"
            if self.head == "linear"
            else f"a head of {self.head_layers} x {self.head} of width {self.head_width}"
        )
        return f"{self.title}, {self.depth} layers of width {self.width}, with {head}"

    @property
    def recurrent_kind(self) -> str:
        return self.head.upper() if self.head in ("lstm", "gru") else ""

    @property
    def pretrained_layers(self) -> list[str]:
        return ["front_end", *(f"layer_{number + 1}" for number in range(self.depth))]

    def build(self, feature_size: int, num_classes: int, dropout: "DropoutOptions") -> "keras.Model":
        from deepspeech_tf.backend import keras
        from deepspeech_tf.models import heads, layers

        _, *blocks = self.pretrained_layers
        stages = [
            self.front_end(feature_size),
            *(self.block(name, self.with_tail and name == blocks[-1]) for name in blocks),
        ]
        head = heads.build(self.head, self.width, self.head_width, self.head_layers, dropout.dropout_rate)
        blank_first = keras.initializers.Constant([0.0] * (num_classes - 1) + [heads.BLANK_BIAS])
        output = keras.layers.Dense(num_classes, bias_initializer=blank_first, dtype="float32", name="output")
        features, lengths = layers.inputs(feature_size)
        state = self._through(stages, _State(features, None, lengths))
        logits = output(head((self._head_input(state), state.lengths)))
        return keras.Model((features, lengths), (logits, state.lengths), name=self.name)

    def split(self, network: "keras.Model", frozen: Sequence[str]) -> tuple["keras.Model", "keras.Model"] | None:
        from deepspeech_tf.backend import keras
        from deepspeech_tf.models import layers

        below = [network.get_layer(name) for name in self.pretrained_layers if name in frozen]
        above = [network.get_layer(name) for name in self.pretrained_layers if name not in frozen]
        if not below:
            return None
        lower_inputs = layers.inputs(network.inputs[0].shape[-1])
        state = self._through(below, _State(lower_inputs[0], None, lower_inputs[1]))
        parts = [each for each in state[:2] if each is not None] if above else [self._head_input(state)]
        lower = keras.Model(lower_inputs, (keras.ops.concatenate(parts, axis=2), state.lengths))

        encoded, lengths = layers.inputs(len(parts) * self.width)
        x = keras.ops.cast(encoded, network.compute_dtype)
        if above:
            x, mixed = keras.ops.split(x, 2, axis=2) if len(parts) == 2 else (x, None)
            state = self._through(above, _State(x, mixed, lengths))
            x = self._head_input(state)
        output_lengths = state.lengths if above else lengths
        logits = network.get_layer("output")(network.get_layer("head")((x, output_lengths)))
        return lower, keras.Model((encoded, lengths), (logits, output_lengths), dtype=network.dtype_policy)

    def _through(self, stages: Sequence["Stage"], state: _State) -> _State:
        x, mixed, lengths = state
        read = [] if self.head == "linear" else self.pretrained_layers[1:][-self.head_inputs :]
        for stage in stages:
            x, lengths = stage(x, lengths)
            if stage.name in read:
                part = _normalized(x) / len(read)
                mixed = part if mixed is None else mixed + part
        return _State(x, mixed, lengths)

    def _head_input(self, state: _State) -> Any:
        if self.head != "linear":
            return state.mixed
        return state.x if self.with_tail else _normalized(state.x)


def _normalized(x: Any) -> Any:
    from deepspeech_tf.models.layers import LayerNorm

    return LayerNorm(epsilon=1e-5, center=False, scale=False, dtype=_policy_of(x))(x)


def _policy_of(x: Any) -> str:
    return x.dtype if x.dtype == "float32" else f"mixed_{x.dtype}"
