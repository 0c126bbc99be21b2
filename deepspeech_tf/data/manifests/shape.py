"""Measure how speech and silence lie in a set's clips, so that long recordings can be cut to resemble them."""

import contextlib
from collections.abc import Iterator

import numpy as np

from deepspeech_tf.data.audio.pauses import ClipShape
from deepspeech_tf.data.audio.reading import AudioError
from deepspeech_tf.data.manifests.corpus import ClipSet

_CLIPS = 60
_RATE = 16000
_TRIMMED_S = 0.14  # what --trim_silence leaves beyond the loud part of the speech


def measure_shape(clips: ClipSet, trim_silence: bool = False) -> ClipShape:
    """From a few clips of every length. With `trim_silence`, the network hears hardly any of their ends' silence."""
    shape = ClipShape.measure(_some_of(clips), _RATE)
    return shape._replace(edge_s=_TRIMMED_S, lead_s=_TRIMMED_S, tail_s=_TRIMMED_S) if trim_silence else shape


def _some_of(clips: ClipSet) -> Iterator[np.ndarray]:
    for group in np.array_split(np.argsort(clips.seconds, kind="stable"), min(_CLIPS, len(clips))):
        with contextlib.suppress(AudioError):  # it has gone since the check, which training will report
            yield clips.samples[int(group[len(group) // 2])].read(_RATE).samples
