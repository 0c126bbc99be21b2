"""Convolutions over time. Each is padded evenly on both sides, so that a clip's result does not depend on its batch.

With a stride, [batch, frames, ...] becomes [batch, ceil(frames / stride), ...]. Kernels are of odd length.
"""

from deepspeech_tf.backend import tf
from deepspeech_tf.kernels import depthwise_cpu, native


def _padding(size: int, dilation: int = 1) -> list[int]:
    return [(size - 1) * dilation // 2] * 2


def convolve(x: tf.Tensor, kernel: tf.Tensor, stride: int = 1, dilation: int = 1) -> tf.Tensor:
    """x [batch, frames, inputs] and kernel [size, inputs, outputs] -> [batch, frames, outputs]."""
    size, inputs, outputs = kernel.shape
    if size == stride == 1:
        rows = tf.matmul(tf.reshape(x, [-1, inputs]), tf.reshape(kernel, [inputs, outputs]))
        return tf.reshape(rows, [tf.shape(x)[0], tf.shape(x)[1], outputs])
    if dilation > 1:  # TensorFlow has no gradient for it on a CPU, so every `dilation`-th frame goes in one column
        batch, frames = tf.shape(x)[0], tf.shape(x)[1]
        rows = -(-frames // dilation)
        columns = tf.reshape(tf.pad(x, [[0, 0], [0, -frames % dilation], [0, 0]]), [batch, rows, dilation, inputs])
        y = convolve_2d(columns, tf.expand_dims(kernel, 1), (1, 1))
        return tf.reshape(y, [batch, rows * dilation, outputs])[:, :frames:stride]
    return tf.squeeze(convolve_2d(tf.expand_dims(x, 1), tf.expand_dims(kernel, 0), (1, stride)), 1)


def convolve_depthwise(x: tf.Tensor, kernel: tf.Tensor, stride: int = 1, dilation: int = 1) -> tf.Tensor:
    """x [batch, frames, channels] and kernel [size, channels] -> [batch, frames, channels]."""
    if native.usable() and x.dtype != tf.float16:
        return depthwise_cpu.convolve_depthwise(x, kernel, stride, dilation)
    if stride > 1 and dilation > 1:  # TensorFlow takes only one of them
        return convolve_depthwise(x, kernel, 1, dilation)[:, ::stride]
    padded = tf.pad(x, [[0, 0], _padding(kernel.shape[0], dilation), [0, 0]])
    y = tf.nn.depthwise_conv2d(
        tf.expand_dims(padded, 1), kernel[None, :, :, None], [1, stride, stride, 1], "VALID", dilations=[1, dilation]
    )
    return tf.squeeze(y, 1)


def convolve_2d(x: tf.Tensor, kernel: tf.Tensor, strides: tuple[int, int]) -> tf.Tensor:
    """x [batch, frames, bands, inputs] and kernel [frames, bands, inputs, outputs]."""
    if x.dtype != tf.float32 and not native.has_gpu():  # a CPU's 16-bit gradients are slow, and sum in 16 bits
        return tf.cast(convolve_2d(tf.cast(x, tf.float32), tf.cast(kernel, tf.float32), strides), x.dtype)
    return tf.nn.conv2d(x, kernel, strides, [[0, 0], _padding(kernel.shape[0]), _padding(kernel.shape[1]), [0, 0]])
