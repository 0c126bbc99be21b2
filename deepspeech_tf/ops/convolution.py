"""Convolutions over time. Each is padded evenly on both sides, so that a clip's result does not depend on its batch.

With a stride, [batch, frames, ...] becomes [batch, ceil(frames / stride), ...]. Kernels are of odd length.
"""

from dataclasses import dataclass

from deepspeech_tf.backend import tf
from deepspeech_tf.ops import native, stages
from deepspeech_tf.ops.cpu import dense as dense_cpu
from deepspeech_tf.ops.cpu import depthwise as depthwise_cpu
from deepspeech_tf.ops.cpu import simd


@dataclass(frozen=True)
class Filter:
    """[batch, frames, inputs] -> [batch, frames, outputs]."""

    kernel: tf.Tensor  # [size, inputs, outputs], or [size, channels] for each channel on its own
    stride: int = 1
    dilation: int = 1

    def __post_init__(self) -> None:
        if self.kernel.shape[0] % 2 == 0 or min(self.stride, self.dilation) != 1:
            raise ValueError("A kernel must be of odd length, and cannot have both a stride and a dilation.")

    @property
    def _pointwise(self) -> bool:
        return self.kernel.shape.rank == 3 and self.kernel.shape[0] == self.stride == 1

    def stage(self) -> stages.Stage | None:
        """The CPU kernel, if it is the one to use."""
        if not stages.usable(self.kernel) or (simd.HAS_AMX and self._pointwise and self.kernel.dtype == tf.bfloat16):
            return None
        if self.kernel.shape.rank == 2:
            return depthwise_cpu.stage(self.kernel, self.stride, self.dilation)
        return dense_cpu.stage(self.kernel, dense_cpu.Steps(1, self.stride, self.dilation))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        if stage := self.stage():
            return stages.run([stage], x)[0]
        batch, frames, inputs, outputs = tf.shape(x)[0], tf.shape(x)[1], self.kernel.shape[1], self.kernel.shape[-1]
        if self._pointwise:
            rows = tf.matmul(tf.reshape(x, [-1, inputs]), tf.reshape(self.kernel, [inputs, outputs]))
            return tf.reshape(rows, [batch, frames, outputs])
        if self.dilation == 1:
            return tf.squeeze(_plain(tf.expand_dims(x, 1), tf.expand_dims(self.kernel, 0), (1, self.stride)), 1)
        # Not every gradient takes a dilation. In rows of that many frames, the kernel runs down a column.
        count = (frames + self.dilation - 1) // self.dilation
        padded = tf.pad(x, [[0, 0], [0, count * self.dilation - frames], [0, 0]])
        y = _plain(tf.reshape(padded, [batch, count, self.dilation, inputs]), tf.expand_dims(self.kernel, 1), (1, 1))
        return tf.reshape(y, [batch, count * self.dilation, outputs])[:, :frames]


def _plain(x: tf.Tensor, kernel: tf.Tensor, strides: tuple[int, int]) -> tf.Tensor:
    if x.dtype != tf.float32 and not native.has_gpu():  # a CPU's 16-bit gradients are slow, and sum in 16 bits
        return tf.cast(_plain(tf.cast(x, tf.float32), tf.cast(kernel, tf.float32), strides), x.dtype)
    # "SAME" makes no padded copy, but with a stride it pads by the length of the batch.
    padding = "SAME" if strides == (1, 1) else [[0, 0], *([size // 2] * 2 for size in kernel.shape[:2]), [0, 0]]
    if padding != "SAME" and (kernel.shape.rank == 3 or not native.has_gpu()):  # only cuDNN is quick with a list
        x, padding = tf.pad(x, padding), "VALID"
    if kernel.shape.rank == 4:
        return tf.nn.conv2d(x, kernel, strides, padding)
    stride = strides[1]  # it must be the same both ways, which does nothing to the one line there is
    return tf.nn.depthwise_conv2d(x, tf.expand_dims(kernel, 3), [1, stride, stride, 1], padding)


def convolve_2d(x: tf.Tensor, kernel: tf.Tensor, strides: tuple[int, int]) -> tf.Tensor:
    """x [batch, frames, bands, inputs] and kernel [frames, bands, inputs, outputs]."""
    if not stages.usable(x):
        return _plain(x, kernel, strides)
    stage = dense_cpu.stage(kernel, dense_cpu.Steps(*strides, 1))
    y = stages.run([stage], x, reads_features=kernel.shape[2] == 1)[0]
    return tf.ensure_shape(y, [x.shape[0], None, x.shape[2] and -(-x.shape[2] // strides[1]), kernel.shape[3]])
