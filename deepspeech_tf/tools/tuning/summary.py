"""What a search leaves for the user: a table of its trials, and best.yaml."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deepspeech_tf import console, files
from deepspeech_tf.console import duration, log
from deepspeech_tf.tools.tuning import trial_options
from deepspeech_tf.tools.tuning.space import Space, values_at
from deepspeech_tf.tools.tuning.trial_store import Trial, TrialStore


def _shown(name: str, value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(value) or "none"
    if not isinstance(value, str):  # paths stay as they were typed
        value = trial_options.plain({name: value})[name]
    return str(value).lower() if isinstance(value, bool) else str(value)


def describe(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {_shown(name, value)}" for name, value in values.items())


class BestFile:
    """best.yaml, or best-2.yaml if that must stay: the user may have edited it, or given it as --config."""

    def __init__(self, store: TrialStore, space: Space, base: Mapping[str, Any]) -> None:
        self._space, self._base = space, base
        ours = {self._text(trial).encode() for trial in store.trials if trial.results}
        self._kind = files.Kind(is_unrecorded_ours=lambda path: path.read_bytes() in ours)
        first = store.folder / "best.yaml"
        paths = itertools.chain([first], (first.with_stem(f"best-{number}") for number in itertools.count(2)))
        self.path = next(path for path in paths if not files.why_protected(path, self._kind))
        if self.path != first:
            why = files.why_protected(first, self._kind)
            log.warning("%s %s, so it is kept. The best options go to %s.", first, why, self.path)

    def _text(self, trial: Trial) -> str:
        result = trial.results[-1]
        heading = f"# Trial {trial.number}: dev WER {result.wer:.2%}, CER {result.cer:.2%}, loss {result.loss:.3f}\n"
        return heading + trial_options.to_yaml({**self._base, **values_at(self._space, trial.point)})

    def write(self, best: Trial) -> None:
        files.write_or_keep(self.path, self._text(best), self._kind)


def table(store: TrialStore, space: Space, objective: str) -> str:
    rows = [["Trial", "Dev WER", "Dev CER", "Dev loss", "Epochs", "Time", *(each.name for each in space), ""]]
    for trial in store.ranked(objective):
        figures, note = ["-"] * 4, "stopped early" if trial.share < 1 else ""
        if trial.results:
            last = trial.results[-1]
            figures = [f"{last.wer:.2%}", f"{last.cer:.2%}", f"{last.loss:.3f}", str(last.epochs)]
        if trial.failure:
            note = f"failed: {first_sentence(trial.failure)}"
        values = (_shown(*item) for item in values_at(space, trial.point).items())
        rows.append([str(trial.number), *figures, duration(trial.seconds), *values, note])
    return console.table(rows)


def first_sentence(message: str) -> str:
    return message.partition("\n")[0].partition(". ")[0]


def conclusion(best: Trial, folder: Path, options_path: Path, objective: str) -> str:
    command = console.command_line("deepspeech-tf", "train", "--config", options_path, "--checkpoint_dir", "NEW_FOLDER")
    return (
        f"Trial {best.number} has the lowest dev {'loss' if objective == 'loss' else objective.upper()}. "
        f"Its model is in {folder}, and its options are in {options_path}.\nTo train with them: {command}"
    )
