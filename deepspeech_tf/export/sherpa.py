"""What sherpa-onnx needs, for its loader of Omnilingual's CTC models to give the checkpoint's own text."""

import math
from collections.abc import Iterator

import numpy as np
import soxr

from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.data.alphabet import Alphabet

RATE = 16000  # that it resamples every clip to
FRAME_STEP_MS = 20  # that its timestamps assume

_EPSILON = 1e-5  # that it adds to a clip's variance
_LOUDEST_VARIANCE = 0.5  # a full-scale sine's
_FILTER_S = 0.01  # of our resampling filter, on each side
_DROPPED = ("SIL", "</s>")  # tokens that it leaves out of the text
_BYTE_BPE = 0xC6  # if that is the highest byte of all tokens, it reads them as codes for bytes


def tokens(alphabet: Alphabet) -> bytes:
    """tokens.txt. A token stands for the first number that it is listed with, and a number past the blank is unused."""
    if alphabet.bytes_mode:
        labels = [bytes([label + 1]) for label in range(alphabet.blank)]
    else:
        labels = [label.encode() for label in alphabet.labels]
    spelt = ["▁".encode() if label.isspace() else label for label in labels]
    lines = [*zip(spelt, range(alphabet.blank), strict=True)]
    lines.insert(0 if b"<blk>" in spelt else len(lines), (b"<blk>", alphabet.blank))
    unused = [token.encode() for token in _DROPPED if token.encode() in spelt]
    if max(b"".join(label.removeprefix("▁".encode()) for label in labels)) == _BYTE_BPE:
        unused.append("<ω>".encode())
    lines[:0] = [(token, alphabet.num_classes + number) for number, token in enumerate(unused)]
    return b"".join(b"%s %d\n" % line for line in lines)


def standardized(samples: np.ndarray, rate: int) -> np.ndarray:
    """A clip as sherpa-onnx hands it to the model."""
    samples = soxr.resample(samples, rate, RATE) if rate != RATE else samples
    return (samples - samples.mean()) / np.sqrt(samples.var() + np.float32(_EPSILON))


def restored(samples: tf.Tensor, rate: int) -> tf.Tensor:
    """samples [1, samples]: a clip as it is, or one that `standardized` gave -> the clip at its own level and `rate`.

    Most features depend on the level. Standardising turns a variance v into v / (v + epsilon), which still tells v.
    Such a clip has a mean of zero, and more power or higher peaks than a recording can have.
    """
    wide = tf.cast(samples, tf.float64)
    mean, variance = tf.reduce_mean(wide), tf.reduce_mean(tf.square(wide))
    was_loud = (variance > _LOUDEST_VARIANCE) & (tf.abs(mean) < 1e-3)
    was_quiet = (tf.reduce_max(tf.abs(wide)) > 2) & (tf.abs(mean) < 1e-6)
    is_standardized = (was_loud | was_quiet) & (variance < 1.01)
    gain = tf.sqrt(_EPSILON / tf.maximum(1 - variance, _EPSILON / _LOUDEST_VARIANCE))
    samples *= tf.cast(tf.where(is_standardized, gain, 1), tf.float32)
    if rate == RATE:
        return samples
    both, length = tf.concat([samples, _resampled(samples, rate)], axis=1), tf.shape(samples)[1]
    return both[:, tf.where(is_standardized, length, 0) : tf.where(is_standardized, tf.shape(both)[1], length)]


def _resampled(samples: tf.Tensor, rate: int) -> tf.Tensor:
    """From RATE, as one convolution: each step of `down` samples gives `up`. Its kernel is soxr's impulse responses."""
    up, down = rate // math.gcd(rate, RATE), RATE // math.gcd(rate, RATE)
    steps = math.ceil(_FILTER_S * RATE / down)  # of margin
    impulses = np.eye((2 * steps + 1) * down, dtype=np.float32)
    kernel = np.stack([soxr.resample(each, RATE, rate)[steps * up : (steps + 1) * up] for each in impulses])
    padded = tf.pad(samples, [[0, 0], [steps * down, (steps + 1) * down]])
    phases = tf.nn.conv2d(padded[:, None, :, None], kernel[None, :, None], [1, down], "VALID")
    return tf.reshape(phases, [1, -1])[:, : tf.shape(samples)[1] * up // down]


def limits(spec: ModelSpec) -> Iterator[str]:
    """Where sherpa-onnx cannot give what `transcribe` does."""
    if (rate := spec.features.audio_sample_rate) > RATE:
        yield (
            f"sherpa-onnx resamples to {RATE:,} Hz, so this model of {rate:,} Hz hears nothing above {RATE // 2:,} Hz "
            f"there, and makes more errors. For sherpa-onnx, train with --audio_sample_rate {RATE}."
        )
    if spec.frame_step_ms != FRAME_STEP_MS:
        factor = spec.frame_step_ms / FRAME_STEP_MS
        yield f"sherpa-onnx's timestamps assume frames of {FRAME_STEP_MS} ms: multiply them by {factor:g}."
