"""Jasper BxR, and QuartzNet, which splits each wide convolution into a depthwise one and a 1x1."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.models import DropoutOptions, ModelOptions
from deepspeech_tf.models.layers import Composite, Normalized, Output, TrainPass, pass_for, zero_padding
from deepspeech_tf.ops.convolution import Filter
from deepspeech_tf.ops.normalization import Activation


class Row(NamedTuple):
    size: int  # of the kernel, in frames
    channels: int
    dropout: float = 1.0  # times --dropout_rate
    stride: int = 1
    dilation: int = 1


# The prologue, five kinds of block and two epilogues of arXiv:1904.03288 and arXiv:1910.10261.
_PUBLISHED = {
    "jasper": (
        *(Row(11, 256), Row(11, 256), Row(13, 384), Row(17, 512), Row(21, 640, 1.5), Row(25, 768, 1.5)),
        *(Row(29, 896, 2, dilation=2), Row(1, 1024, 2)),
    ),
    "quartznet": (
        *(Row(33, 256), Row(33, 256), Row(39, 256), Row(51, 512), Row(63, 512), Row(75, 512)),
        *(Row(87, 512, dilation=2), Row(1, 1024)),
    ),
}


def rows_of(options: ModelOptions) -> list[Row]:
    """The prologue, each block, and the two epilogues."""
    prologue, *kinds, wide, pointwise = _PUBLISHED[options.model]
    blocks = [kinds[index * len(kinds) // options.blocks] for index in range(options.blocks)]
    rows = [prologue._replace(stride=options.stride), *blocks, wide]
    rows = [*(row._replace(size=options.kernel_size or row.size) for row in rows), pointwise]
    return [row._replace(channels=options.channels, dropout=1.0) if options.channels else row for row in rows]


def _near_the_centre(size: int) -> np.ndarray:
    """[size, 1]. Fresh kernels that read every frame alike would smear each sound over seconds, layer upon layer."""
    return np.exp(-0.5 * ((np.arange(size, dtype=np.float32) - size // 2) / 1.2) ** 2)[:, None]


class Convolution(Normalized):
    """[batch, frames, inputs] -> [batch, frames, channels]: convolution, batch norm, and any activation."""

    def __init__(self, inputs: int, row: Row, separable: bool, activation: Activation | None, **kwargs: Any) -> None:
        super().__init__(row.channels, **kwargs)
        self._steps = (row.stride, row.dilation)
        self._activation = activation
        self.depthwise_kernel = None
        if separable and row.size > 1:
            self.depthwise_kernel = self.add_kernel("depthwise_kernel", row.size, inputs)
            self.depthwise_kernel.assign(self.depthwise_kernel * _near_the_centre(row.size) * math.sqrt(inputs / 24))
        self.kernel = self.add_kernel("kernel", 1 if separable else row.size, inputs, row.channels)
        if self.kernel.shape[0] > 1:
            self.kernel.assign(self.kernel * _near_the_centre(row.size)[:, :, None] * math.sqrt(row.size / 2))

    def call(
        self, x: tf.Tensor, inside: tf.Tensor, train_pass: TrainPass | None, residual: tf.Tensor | None = None
    ) -> tf.Tensor:
        if self.depthwise_kernel is None:
            filters = [Filter(self.cast(self.kernel), *self._steps)]
        else:
            filters = [Filter(self.cast(self.depthwise_kernel), *self._steps), Filter(self.cast(self.kernel))]
        return self.normalize(x, inside, train_pass, residual, self._activation, filters)


class Block(Composite):
    """R convolutions. A projection of each source is added before the last ReLU. The last source is the input."""

    def __init__(
        self, sources: Sequence[int], row: Row, repeats: int, separable: bool, activation: Activation, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.chain = [
            self.add(Convolution(row.channels if n else sources[-1], row, separable, activation, name=f"conv_{n + 1}"))
            for n in range(repeats)
        ]
        self.projections = [
            self.add(Convolution(width, Row(1, row.channels), False, None, name=f"residual_{n + 1}"))
            for n, width in enumerate(sources)
        ]
        # A fresh block does little more than hand its input on, so a deep network starts as a shallow one.
        self.chain[-1].gamma.assign(self.chain[-1].gamma * 0.2)
        if sources[-1] == row.channels:
            shortcut = self.projections[-1].kernel
            shortcut.assign(0.1 * shortcut + 0.5 * np.eye(row.channels, dtype=np.float32))

    def call(self, sources: list[tf.Tensor], inside: tf.Tensor, train_pass: TrainPass | None) -> tf.Tensor:
        residual = None
        for projection, source in zip(self.projections, sources, strict=True):
            residual = projection(source, inside, train_pass=train_pass, residual=residual)
        x = sources[-1]
        for layer in self.chain:
            x = layer(x, inside, train_pass=train_pass, residual=residual if layer is self.chain[-1] else None)
        return x


class Jasper(keras.Model):
    def __init__(self, spec: ModelSpec, dropout: DropoutOptions) -> None:
        options = spec.model
        super().__init__(name=options.model)
        self._output_frames = spec.output_frames
        self._first_source = 0 if options.dense_residuals else -1
        separable = options.model == "quartznet"

        def activation(row: Row) -> Activation:
            rate = dropout.dropout_rate
            return Activation(dropout_rate=min(rate * row.dropout, (1 + rate) / 2))

        def single(name: str, inputs: int, row: Row) -> Convolution:
            return Convolution(inputs, row, separable, activation(row), name=name)

        first, *rows, wide, pointwise = rows_of(options)
        # A depthwise kernel with a stride keeps one number of each band, too few for a network as small as ours.
        inputs, as_published = spec.features.feature_size, separable and not options.channels
        self.prologue = Convolution(inputs, first, as_published, activation(first), name="prologue")
        self.blocks, widths = [], [first.channels]
        for number, row in enumerate(rows, 1):
            sources, name = widths[self._first_source :], f"block_{number}"
            self.blocks.append(Block(sources, row, options.sub_blocks, separable, activation(row), name=name))
            widths.append(row.channels)
        self.epilogues = [single("epilogue_1", widths[-1], wide), single("epilogue_2", wide.channels, pointwise)]
        self.head = Output(pointwise.channels, spec.alphabet.num_classes, name="output")
        # Most frames are blank, and a network that starts out saying so can begin on the labels at once.
        self.head.kernel.assign(0.3 * self.head.kernel)
        self.head.bias.assign(3 * np.eye(1, spec.alphabet.num_classes, spec.alphabet.blank, np.float32)[0])
        self.built = True

    def call(self, features: tf.Tensor, lengths: tf.Tensor, train_pass: TrainPass | None = None) -> tf.Tensor:
        """features [batch, frames, size] -> time-major logits [output frames, batch, classes]."""
        inside = tf.sequence_mask(self._output_frames(lengths), self._output_frames(tf.shape(features)[1]))
        x = zero_padding(features, lengths)
        outputs = [self.prologue(x, inside, train_pass=pass_for(self.prologue, train_pass))]
        for block in self.blocks:
            outputs.append(block(outputs[self._first_source :], inside, train_pass=pass_for(block, train_pass)))
        x = outputs[-1]
        for layer in self.epilogues:
            x = layer(x, inside, train_pass=pass_for(layer, train_pass))
        return tf.transpose(self.head(x), [1, 0, 2])
