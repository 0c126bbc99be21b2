"""Many samples in little memory. As objects, a million would take several times the room of their text."""

import dataclasses
import marshal
import operator
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf.data.manifests.sample import Sample


class _Source(NamedTuple):
    """What the rows of one file share."""

    kind: type[Sample]
    manifest: str
    folder: str


class SampleIndex(Sequence[Sample]):
    """Each sample is kept packed, and made anew whenever it is asked for."""

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self._packed = bytearray()
        self._ends = array("q", [0])
        self._sources: list[_Source] = []
        self.extend(samples)

    def extend(self, samples: Iterable[Sample]) -> None:
        source: _Source | None = None
        others: Callable[[Sample], Any] = operator.attrgetter("transcript", "line")
        for sample in samples:
            if source is None or (type(sample), sample.manifest) != source[:2]:
                source = _Source(type(sample), sample.manifest, os.path.join(os.path.dirname(sample.manifest), ""))
                self._sources.append(source)
                names = [field.name for field in dataclasses.fields(sample) if not field.kw_only]
                others = operator.attrgetter(*(name for name in names if name not in ("path", "manifest")))
            path = sample.path.removeprefix(source.folder)
            optional = (sample.start, sample.end, sample.speaker)
            self._packed += marshal.dumps(
                (len(self._sources) - 1, path != sample.path, path, *optional, *others(sample))
            )
            self._ends.append(len(self._packed))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return [*map(self._unpacked, chosen)] if isinstance(chosen, range) else self._unpacked(chosen)

    def __iter__(self) -> Iterator[Sample]:
        return map(self._unpacked, range(len(self)))

    def _unpacked(self, index: int) -> Sample:
        row = marshal.loads(self._packed[self._ends[index] : self._ends[index + 1]])
        source, in_folder, path, start, end, speaker, transcript, *others = row
        kind, manifest, folder = self._sources[source]
        path = folder + path if in_folder else path
        return kind(path, transcript, manifest, *others, start=start, end=end, speaker=speaker)


class Selection(Sequence[Sample]):
    """Some of `samples`, in another order, without a copy."""

    def __init__(self, samples: Sequence[Sample], indices: np.ndarray) -> None:
        if isinstance(samples, Selection):
            indices = samples._indices[indices]
            samples = samples._samples
        self._samples: Sequence[Sample] = samples
        self._indices: np.ndarray = np.asarray(indices, np.int32)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Selection(self._samples, self._indices[index])
        return self._samples[self._indices[index]]

    def __iter__(self) -> Iterator[Sample]:
        return map(self._samples.__getitem__, self._indices)
