"""Start a model from another's weights: which layers are copied, fresh or frozen."""

import itertools
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from deepspeech_tf import console
from deepspeech_tf.checkpoints.pretrained.source import only
from deepspeech_tf.checkpoints.stored import StoredModel, layer_of
from deepspeech_tf.data.alphabet import Alphabet


@dataclass(frozen=True)
class Transfer:
    source: StoredModel
    drop: int  # layers counted from the top
    shared_with: Alphabet | None = None  # the source's alphabet, if its output columns are to be kept

    def weights(self, fresh: Mapping[str, Any], alphabet: Alphabet) -> Mapping[str, np.ndarray]:
        """`fresh` holds a newly initialised model's variables, from the bottom layer to the top."""
        layers = _layers(fresh)
        dropped = layers[len(layers) - self.drop :]
        new = {name: value.numpy().copy() for name, value in fresh.items() if layer_of(name) in dropped}
        if self.shared_with is not None:
            own, shared = zip(*shared_columns(alphabet, self.shared_with), strict=True)
            for name in new:
                if layer_of(name) != layers[-1]:
                    continue
                if name.endswith(("/kernel", "/bias")):
                    new[name][..., own] = self.source.weights[name][..., shared]
                else:  # the batch norm that those columns were trained behind
                    new[name] = self.source.weights[name]
        copied = only(self.source.weights, lambda name: layer_of(name) not in dropped)
        return ChainMap(new, copied)  # type: ignore[arg-type]

    def table(self, weights: Mapping[str, Any], alphabet: Alphabet, frozen: Sequence[str], until: int) -> str:
        """`until` is the last frozen epoch, or 0 for good."""
        layers = _layers(weights)
        rows = [("Layer", "Weights", "Starts", "Trains")]
        for index, layer in enumerate(layers):
            start = "fresh" if index >= len(layers) - self.drop else "copied"
            if layer == layers[-1] and self.shared_with is not None:
                start += f", but for the blank and {len(shared_columns(alphabet, self.shared_with)) - 1} labels"
            trains = "yes"
            if layer in frozen:
                trains = f"frozen until epoch {until} ends" if until else "frozen"
            size = sum(math.prod(value.shape) for name, value in weights.items() if layer_of(name) == layer)
            rows.append((layer, f"{size:,}", start, trains))
        groups = [list(alike) for _, alike in itertools.groupby(rows, lambda row: row[1:])]
        rows = []
        for alike in groups:  # an encoder has dozens of equal layers
            rows += alike if len(alike) < 5 else [(f"{alike[0][0]} to {alike[-1][0]}, each", *alike[0][1:])]
        return console.table(rows, right=[1], indent=2)


def _layers(weights: Mapping[str, np.ndarray]) -> list[str]:
    return list(dict.fromkeys(map(layer_of, weights)))


def _meanings(alphabet: Alphabet) -> dict[bytes, int]:
    """Each label's column, by its UTF-8 bytes, so that "a" is shared with a bytes-mode model too."""
    if alphabet.bytes_mode:
        return {bytes([column + 1]): column for column in range(alphabet.blank)}
    return {alphabet.decode([column]).encode(): column for column in range(alphabet.blank)}


def shared_columns(new: Alphabet, old: Alphabet) -> list[tuple[int, int]]:
    """(new, old) output columns of the blank and of each label that both alphabets have."""
    old_columns = _meanings(old)
    shared = [(column, old_columns[label]) for label, column in _meanings(new).items() if label in old_columns]
    return [*shared, (new.blank, old.blank)]
