"""What a search leaves for the user: a table of its trials, and best.yaml."""

import shlex
from collections.abc import Mapping
from typing import Any

from deepspeech_tf import files
from deepspeech_tf.console import duration
from deepspeech_tf.tools.tuning import trial_options
from deepspeech_tf.tools.tuning.ledger import Ledger, Trial
from deepspeech_tf.tools.tuning.space import Space, values_at

BEST_FILE = "best.yaml"


def _shown(name: str, value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(value) or "none"
    if not isinstance(value, str):  # paths stay as they were typed
        value = trial_options.plain({name: value})[name]
    return str(value).lower() if isinstance(value, bool) else str(value)


def describe(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {_shown(name, value)}" for name, value in values.items())


def write_best(ledger: Ledger, space: Space, base: Mapping[str, Any], best: Trial) -> None:
    result = best.results[-1]
    heading = f"# Trial {best.number}: dev WER {result.wer:.2%}, CER {result.cer:.2%}, loss {result.loss:.3f}\n"
    files.write_text(
        ledger.folder / BEST_FILE, heading + trial_options.to_yaml({**base, **values_at(space, best.point)})
    )


def table(ledger: Ledger, space: Space, objective: str) -> str:
    rows, notes = [["Trial", "Dev WER", "Dev CER", "Dev loss", "Epochs", "Time", *(each.name for each in space)]], [""]
    for trial in ledger.ranked(objective):
        figures = ["-"] * 4
        for last in trial.results[-1:]:
            figures = [f"{last.wer:.2%}", f"{last.cer:.2%}", f"{last.loss:.3f}", str(last.epochs)]
        values = (_shown(*item) for item in values_at(space, trial.point).items())
        rows.append([str(trial.number), *figures, duration(trial.seconds), *values])
        cause = trial.failure.partition("\n")[0].partition(". ")[0]
        notes.append(f"failed: {cause}" if trial.failure else "stopped early" * (trial.share < 1))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([*map(str.ljust, row, widths), note]).rstrip() for row, note in zip(rows, notes, strict=True))
    return "\n".join(lines)


def conclusion(ledger: Ledger, best: Trial, objective: str) -> str:
    path = ledger.folder / BEST_FILE
    return (
        f"Trial {best.number} has the lowest dev {'loss' if objective == 'loss' else objective.upper()}. "
        f"Its model is in {ledger.folder_of(best)}, and its options are in {path}.\n"
        f"To train with them: deepspeech-tf train --config {shlex.quote(str(path))} --checkpoint_dir NEW_FOLDER"
    )
