"""The recordings that `overlay` mixes in."""

import os
import threading

import numpy as np

from deepspeech_tf.console import count
from deepspeech_tf.data.audio.reading import AudioError
from deepspeech_tf.data.manifests.probe import Fault, probe_clips
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.errors import UserError

_MOST_BYTES_KEPT = 256 * 2**20  # over an hour at 16 kHz
_EXAMPLES = 5


class Sounds:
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
