"""Jasper BxR (arXiv:1904.03288), and QuartzNet (arXiv:1910.10261), whose wide convolutions are separable."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from deepspeech_tf.config.option import option
from deepspeech_tf.errors import UserError
from deepspeech_tf.models.family import Family

if TYPE_CHECKING:
    from deepspeech_tf.backend import keras
    from deepspeech_tf.config.models import DropoutOptions

_LOG_MEL = {"feature_type": "logmel", "feature_normalization": "band", "feature_win_len": 20, "feature_win_step": 10}


class Row(NamedTuple):
    """A row of the papers' tables of layers."""

    size: int  # of the kernel, in frames
    channels: int
    dropout: float = 1.0  # times --dropout_rate
    stride: int = 1
    dilation: int = 1


@dataclass(frozen=True)
class Jasper(Family):
    name = "jasper"
    title = "Jasper"
    size_flag = "--channels"
    defaults: ClassVar[Mapping[str, Any]] = {**_LOG_MEL, "dropout_rate": 0.2}
    separable: ClassVar[bool] = False
    # The prologue, five kinds of block, and two epilogues.
    published: ClassVar[tuple[Row, ...]] = (
        Row(11, 256),
        Row(11, 256),
        Row(13, 384),
        Row(17, 512),
        Row(21, 640, dropout=1.5),
        Row(25, 768, dropout=1.5),
        Row(29, 896, dropout=2, dilation=2),
        Row(1, 1024, dropout=2),
    )

    blocks: int = option(10, "blocks, the B of BxR.", minimum=1, maximum=64)
    sub_blocks: int = option(5, "convolutions in a block, the R of BxR.", minimum=1, maximum=16)
    dense_residuals: bool = option(False, "connect each block to all earlier ones.")
    channels: int = option(0, "width of every layer. 0: as published, 256 to 1024.", minimum=0, maximum=8192)
    kernel_size: int = option(0, "frames that each convolution spans. 0: as published.", minimum=0, maximum=255)
    stride: int = 2

    def __post_init__(self) -> None:
        if self.kernel_size and self.kernel_size % 2 == 0:
            raise UserError(f"--kernel_size must be odd, to centre on its frame. Try {self.kernel_size + 1}.")

    @property
    def rows(self) -> list[Row]:
        """The prologue, each block, and the two epilogues."""
        prologue, *kinds, wide, pointwise = self.published
        blocks = [kinds[index * len(kinds) // self.blocks] for index in range(self.blocks)]
        rows = [prologue._replace(stride=self.stride), *blocks, wide]
        rows = [row._replace(size=self.kernel_size or row.size) for row in rows] + [pointwise]
        return [row._replace(channels=self.channels, dropout=1.0) if self.channels else row for row in rows]

    def build(self, feature_size: int, num_classes: int, dropout: "DropoutOptions") -> "keras.Model":
        from deepspeech_tf.backend import keras
        from deepspeech_tf.models import layers

        def convolution(name: str, row: Row, separable: bool = self.separable) -> Any:
            rate = min(dropout.dropout_rate * row.dropout, (1 + dropout.dropout_rate) / 2)
            return layers.Conv1DNorm(
                row.channels, row.size, row.stride, row.dilation, separable, relu=True, dropout_rate=rate, name=name
            )

        def block(name: str, row: Row, sources: list[Any]) -> Any:
            """R convolutions on the last source. A projection of each source is added before the last ReLU."""
            residual = None
            for number, source in enumerate(sources, 1):
                projection = layers.Conv1DNorm(row.channels, 1, name=f"{name}.residual_{number}")
                residual = projection(source, lengths, residual=residual)
            x = sources[-1]
            for number in range(1, self.sub_blocks + 1):
                layer = convolution(f"{name}.conv_{number}", row)
                x = layer(x, lengths, residual=residual if number == self.sub_blocks else None)
            # A fresh block does little more than hand its input on, so a deep network starts as a shallow one.
            layer.gamma.assign(0.2 * layer.gamma)
            if sources[-1].shape[-1] == row.channels:
                projection.kernel.assign(0.1 * projection.kernel + 0.5 * np.eye(row.channels, dtype=np.float32))
            return x

        features, feature_lengths = layers.inputs(feature_size)
        lengths = layers.strided(feature_lengths, self.stride)
        prologue, *blocks, wide, pointwise = self.rows
        x = layers.ZeroPadded(name="zero_padded")(features, feature_lengths)
        # A depthwise kernel with a stride keeps one number of each band, too few for a network with --channels.
        outputs = [convolution("prologue", prologue, self.separable and not self.channels)(x, lengths)]
        for number, row in enumerate(blocks, 1):
            outputs.append(block(f"block_{number}", row, outputs if self.dense_residuals else outputs[-1:]))
        x = convolution("epilogue_1", wide)(outputs[-1], lengths)
        x = convolution("epilogue_2", pointwise)(x, lengths)
        head = keras.layers.Dense(num_classes, dtype="float32", name="output")
        network = keras.Model((features, feature_lengths), (head(x), lengths), name=self.name)

        for layer in network.layers:
            if isinstance(layer, layers.Conv1DNorm):
                _start_near_the_centre(layer)
        # Most frames are blank, and a network that starts out saying so can begin on the labels at once.
        head.kernel.assign(0.3 * head.kernel)
        head.bias.assign(3 * np.eye(num_classes, dtype=np.float32)[-1])
        return network

    def describe(self) -> str:
        residuals = " with dense residuals" if self.dense_residuals else ""
        width = f", width {self.channels}" if self.channels else ""
        return f"{self.title} {self.blocks}x{self.sub_blocks}{residuals}{width}"

    @property
    def output_stride(self) -> int:
        return self.stride


@dataclass(frozen=True)
class QuartzNet(Jasper):
    name = "quartznet"
    title = "QuartzNet"
    defaults: ClassVar[Mapping[str, Any]] = {**_LOG_MEL, "dropout_rate": 0.0}
    separable = True
    published = (
        Row(33, 256),
        Row(33, 256),
        Row(39, 256),
        Row(51, 512),
        Row(63, 512),
        Row(75, 512),
        Row(87, 512, dilation=2),
        Row(1, 1024),
    )

    blocks: int = 15


def _start_near_the_centre(layer: Any) -> None:
    """Fresh kernels that read every frame alike would smear each sound over seconds, layer upon layer."""
    size = layer.size
    bell = np.exp(-0.5 * ((np.arange(size, dtype=np.float32) - size // 2) / 1.2) ** 2)[:, None]
    if layer.depthwise_kernel is not None:
        layer.depthwise_kernel.assign(layer.depthwise_kernel * bell * math.sqrt(layer.depthwise_kernel.shape[1] / 24))
    elif size > 1:
        layer.kernel.assign(layer.kernel * bell[:, :, None] * math.sqrt(size / 2))
