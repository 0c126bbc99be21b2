"""Measure how speech and silence lie in a set's clips, so that long recordings can be cut to resemble them."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from deepspeech_tf.data.audio.pauses import ClipShape
from deepspeech_tf.data.audio.reading import AudioError
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.sample import Sample

_CLIPS = 60
_RATE = 16000
_TRIMMED_S = 0.12  # what --trim_silence leaves beyond the loud part of the speech


def measure_shape(clips: ClipSet, trim_silence: bool = False) -> ClipShape:
    """A set is sorted by length, so clips of every length are measured."""
    return shape_of(clips.samples, trim_silence)


def shape_of(samples: Sequence[Sample], trim_silence: bool) -> ClipShape:
    """From a few, evenly spread. With `trim_silence`, the network hears hardly any of the silence at their ends."""
    shape = ClipShape.measure(_some_of(samples), _RATE)
    return shape._replace(edge_s=_TRIMMED_S, lead_s=_TRIMMED_S, tail_s=_TRIMMED_S) if trim_silence else shape


def _some_of(samples: Sequence[Sample]) -> Iterator[np.ndarray]:
    for index in np.linspace(0, len(samples) - 1, min(_CLIPS, len(samples)), dtype=int).tolist():
        with contextlib.suppress(AudioError):  # naming it is the job of the corpus's check
            yield samples[index].read(_RATE).samples
