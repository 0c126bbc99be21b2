"""Decode every clip once, in parallel, to learn its length or what is wrong with it."""

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from deepspeech_tf import files
from deepspeech_tf.data.audio.bandwidth import bandwidth_hz
from deepspeech_tf.data.audio.reading import AudioError
from deepspeech_tf.data.manifests.cache import ClipCache
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.devices.machine import usable_cores

_CHUNK = 256  # clips in flight, which bounds the memory
_RECORD = struct.Struct("<qiiQfi")


class Probe(NamedTuple):
    num_samples: int  # at the model's rate
    file_rate: int
    file_channels: int
    content_id: int = 0
    bandwidth_hz: float = 0.0
    missing_ms: int = 0  # that its header promises beyond its end

    def packed(self) -> bytes:
        return _RECORD.pack(*self)

    @staticmethod
    def unpacked(record: bytes | None) -> "Probe | None":
        return Probe(*_RECORD.unpack(record)) if record and len(record) == _RECORD.size else None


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
    hz = round(bandwidth_hz(clip.samples, rate))
    return Probe(
        len(clip.samples), clip.file_rate, clip.file_channels, clip.content_id, hz, round(1000 * clip.missing_s)
    )


def open_cache(rate: int) -> ClipCache:
    return ClipCache(files.cache_folder() / "clips.sqlite", f"probe at {rate} Hz")


def probe_clips(samples: Iterable[Sample], rate: int) -> Iterator[tuple[Sample, Probe | Fault]]:
    """Each sample with its result, in order. Sound clips are remembered, so the next check is quick."""
    rest = iter(samples)
    with contextlib.closing(open_cache(rate)) as cache, ThreadPoolExecutor(usable_cores()) as pool:
        while chunk := list(itertools.islice(rest, _CHUNK)):
            known = [*map(Probe.unpacked, cache.get_many(chunk))]
            new = [sample for sample, probe in zip(chunk, known, strict=True) if probe is None]
            probed = iter(list(pool.map(lambda sample: _probe(sample, rate), new)))
            sound = []
            for sample, probe in zip(chunk, known, strict=True):
                result = probe or next(probed)
                if probe is None and isinstance(result, Probe):
                    sound.append((sample, result.packed()))
                yield sample, result
            cache.put(sound)
