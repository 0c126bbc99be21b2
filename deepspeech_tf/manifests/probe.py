"""Decode every clip once, in parallel, to learn its length or what is wrong with it."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from deepspeech_tf import files
from deepspeech_tf.audio import AudioError
from deepspeech_tf.machine import usable_cores
from deepspeech_tf.manifests.cache import ClipCache
from deepspeech_tf.manifests.sample import Sample

_CHUNK = 256  # clips in flight, which bounds the memory
_RECORD = struct.Struct("<qii")


class Probe(NamedTuple):
    num_samples: int  # at the model's rate
    file_rate: int
    file_channels: int


class Fault(NamedTuple):
    kind: str
    cause: str


def _probe(sample: Sample, rate: int) -> Probe | Fault:
    if not sample.path:
        return Fault("missing", "the wav_filename cell is empty")
    try:
        clip = sample.read(rate)
    except AudioError as error:
        return Fault(error.kind, error.cause)
    if not clip.samples.any():
        return Fault("empty", "every sample is zero")
    return Probe(len(clip.samples), clip.file_rate, clip.file_channels)


def probe_clips(samples: Sequence[Sample], rate: int) -> Iterator[Probe | Fault]:
    """One result for each sample, in order. Sound clips are remembered, so the next check is quick."""
    cache_path = files.user_folder("XDG_CACHE_HOME", ".cache") / "deepspeech-tf" / "clips.sqlite"
    with (
        contextlib.closing(ClipCache(cache_path, str(rate))) as cache,
        ThreadPoolExecutor(usable_cores()) as pool,
    ):
        for start in range(0, len(samples), _CHUNK):
            chunk = samples[start : start + _CHUNK]
            stored = [cache.get(sample) for sample in chunk]
            new = [sample for sample, record in zip(chunk, stored, strict=True) if record is None]
            probed, sound = pool.map(lambda sample: _probe(sample, rate), new), []
            for sample, record in zip(chunk, stored, strict=True):
                result = next(probed) if record is None else Probe(*_RECORD.unpack(record))
                if record is None and isinstance(result, Probe):
                    sound.append((sample, _RECORD.pack(*result)))
                yield result
            cache.put(sound)
