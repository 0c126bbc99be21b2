"""Augmentations of [samples]. Each keeps the clip's length."""

import os
import threading

import av
import numpy as np
import soxr

from deepspeech_tf.console import count
from deepspeech_tf.data.audio.reading import OPUS_RATES, AudioError, read_opus_packets
from deepspeech_tf.data.augment.context import Context
from deepspeech_tf.data.manifests.probe import Fault, probe_clips
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.errors import UserError

_MOST_BYTES_KEPT = 256 * 2**20  # over an hour at 16 kHz
_EXAMPLES = 5
FULL_SCALE_DB = 3.0103  # DeepSpeech's level of a peak of 1
LOWEST_BITRATE, HIGHEST_BITRATE = 6000, 256_000  # bits a second, that Opus is made for
_COMB_DELAYS = (17, 19, 23, 29, 31)  # primes, so that their echoes seldom coincide
_SHORTEST_DELAY_SAMPLES = 16
_INAUDIBLE = 1e-6


class Sounds:
    """The recordings that `overlay` mixes in."""

    def __init__(self, path: str, rate: int) -> None:
        path = os.path.expanduser(path)
        if not os.path.exists(path) and "://" not in path:
            raise UserError(f"--augment overlay: its source {path} does not exist. Check the path.")
        self._path, self._rate = path, rate
        self._samples = read_manifest(path, labelled=False)
        if not self._samples:
            raise UserError(f"--augment overlay: its source {path} lists no clips. Add rows below its header.")
        self._kept: dict[int, np.ndarray] = {}
        self._room = _MOST_BYTES_KEPT
        self._lock = threading.Lock()

    def check(self) -> None:
        probes = probe_clips(self._samples, self._rate)
        faults = [f"  {each.place}: {each.name}: {probe.cause}" for each, probe in probes if isinstance(probe, Fault)]
        if faults:
            head = f"--augment overlay: {count(len(faults), 'clip')} of {self._path} cannot be used."
            raise UserError("\n".join([f"{head} Mend or remove those rows.", *faults[:_EXAMPLES]]))

    def track(self, length: int, random: np.random.Generator) -> np.ndarray:
        """So many samples of random recordings joined end to end, from a random point in the first."""
        pieces: list[np.ndarray] = []
        while length:
            sound = self._read(int(random.integers(len(self._samples))))
            start = 0 if pieces else random.integers(len(sound))
            pieces.append(sound[start : start + length])
            length -= len(pieces[-1])
        return np.concatenate(pieces)

    def _read(self, index: int) -> np.ndarray:
        if index in self._kept:
            return self._kept[index]
        sample = self._samples[index]
        try:
            sound = sample.read(self._rate).samples
        except AudioError as error:
            raise UserError(f"{sample.place}: {error} --augment overlay needs it. Mend or remove that row.") from None
        if not len(sound):  # resampling can leave nothing of a few samples
            sound = np.zeros(1, np.float32)
        with self._lock:
            if sound.nbytes <= self._room:
                self._kept[index], self._room = sound, self._room - sound.nbytes
        return sound


def _peak(samples: np.ndarray) -> float:
    return float(np.abs(samples).max())


def _with_peak(samples: np.ndarray, peak: float) -> np.ndarray:
    """Silence stays silent."""
    return samples * (peak / max(_peak(samples), 1e-16))


def _fitted(samples: np.ndarray, length: int) -> np.ndarray:
    return np.pad(samples[:length], (0, max(0, length - len(samples))))


def overlay(samples: np.ndarray, clip: Context, source: Sounds, snr: float, layers: int) -> np.ndarray:
    noise = np.zeros_like(samples)
    for _ in range(layers):
        noise += source.track(len(samples), clip.random)
    peak = _peak(samples)
    return _with_peak(samples + _with_peak(noise, peak * 10 ** (-snr / 20)), peak)


def reverb(samples: np.ndarray, clip: Context, delay: float, decay: float) -> np.ndarray:
    mixed = samples.copy()
    for prime in _COMB_DELAYS:
        comb, gain = samples.copy(), 10 ** (-decay / 20)
        shift = max(_SHORTEST_DELAY_SAMPLES, int(delay * prime / _COMB_DELAYS[0] / clip.step_ms))
        while shift < len(comb) and gain > _INAUDIBLE:  # each round doubles the number of echoes
            comb[shift:] += gain * comb[:-shift]
            shift, gain = 2 * shift, gain * gain
        mixed += comb
    return _with_peak(mixed, _peak(samples))


def resample(samples: np.ndarray, clip: Context, rate: int) -> np.ndarray:
    own_rate = clip.options.audio_sample_rate
    return _fitted(soxr.resample(soxr.resample(samples, own_rate, rate), rate, own_rate), len(samples))


def codec(samples: np.ndarray, clip: Context, bitrate: int) -> np.ndarray:
    own_rate = clip.options.audio_sample_rate
    rate = next((rate for rate in OPUS_RATES if rate >= own_rate), OPUS_RATES[-1])
    sound = samples if rate == own_rate else soxr.resample(samples, own_rate, rate)
    encoder = av.CodecContext.create("libopus", "w")
    encoder.sample_rate, encoder.layout, encoder.format = rate, "mono", "flt"
    encoder.bit_rate = max(bitrate, LOWEST_BITRATE)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound, np.float32)[None], "flt", "mono")
    frame.sample_rate = rate
    packets = [bytes(packet) for packet in encoder.encode(frame) + encoder.encode(None)]
    delay = int.from_bytes((encoder.extradata or b"")[10:12], "little") * rate // OPUS_RATES[-1]
    sound = read_opus_packets(packets, rate, 1, delay + len(sound), rate, "--augment codec").samples[delay:]
    return _fitted(sound if rate == own_rate else soxr.resample(sound, rate, own_rate), len(samples))


def volume(samples: np.ndarray, clip: Context, dbfs: float) -> np.ndarray:
    return np.clip(_with_peak(samples, 10 ** ((dbfs - FULL_SCALE_DB) / 20)), -1, 1)
