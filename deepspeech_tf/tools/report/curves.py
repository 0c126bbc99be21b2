"""The page's sections on training: the curves, every epoch's figures, and where the time went."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from deepspeech_tf.console import count
from deepspeech_tf.tools.report import figures
from deepspeech_tf.tools.report.chart import Series, line_chart
from deepspeech_tf.tools.report.figures import number
from deepspeech_tf.tools.report.markup import Markup, card, colour, folded, keyed, note, section, table, tag
from deepspeech_tf.tools.report.run import Run

_EPOCH_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "epoch": ("Epoch", figures.plain),
    "step": ("Step", figures.plain),
    "train_loss": ("Train loss", figures.plain),
    "dev_loss": ("Dev loss", figures.plain),
    "dev_wer": ("Dev WER", figures.percent),
    "dev_cer": ("Dev CER", figures.percent),
    "learning_rate": ("Learning rate", figures.plain),
    "train_seconds": ("Training time", figures.duration),
    "audio_seconds_per_second": ("Speed", figures.speed),
}
_LEAST_SHARE = 0.0005  # less would be written as 0.0%
_PHASES = ("forward", "loss", "backward", "update")


def _series(runs: Sequence[Run], key: str, role: str) -> Iterator[Series]:
    """Colour tells runs apart. With one run, it is free to tell train from dev."""
    for run in runs:
        points = [(epoch["epoch"], number(epoch.get(key))) for epoch in run.epochs]
        ringed = run.best.get("epoch") if role == "dev" and "epochs" not in run.best else None
        if len(runs) == 1:
            yield Series(role, int(role != "dev"), points, ringed=ringed)
        elif key.endswith("loss"):
            yield Series(f"{run.name}, {role}", run.position, points, role == "train", ringed)
        else:
            yield Series(run.name, run.position, points, ringed=ringed)


def _validation(runs: Sequence[Run], key: str) -> list[Series]:
    """The dev curve and, for one run, that of each file which the dev curve does not already show."""
    series = list(_series(runs, f"dev_{key}", "dev"))
    by_file: dict[str, list[tuple[float, float | None]]] = {}
    for epoch in runs[0].epochs if len(runs) == 1 else ():
        sets = figures.objects(epoch.get("sets"))
        several = sum(each.get("role") == "dev" for each in sets) > 1
        for each in sets:
            if several or each.get("role") != "dev":
                by_file.setdefault(str(each.get("file")), []).append((epoch["epoch"], number(each.get(key))))
    return series + [Series(name, at, points, dashed=True) for at, (name, points) in enumerate(by_file.items(), 2)]


def _epoch_table(run: Run, title: str) -> Markup:
    columns = {key: column for key, column in _EPOCH_COLUMNS.items() if run.values(key) or key == "train_loss"}
    rows = ([write(epoch.get(key)) for key, (_, write) in columns.items()] for epoch in run.epochs)
    return folded(title, card(table([heading for heading, _ in columns.values()], rows)))


def curves(runs: Sequence[Run]) -> Markup | None:
    def of_training(key: str) -> list[Series]:
        return list(_series(runs, key, "train"))

    losses = of_training("train_loss") + _validation(runs, "loss")
    charts = [
        line_chart("Loss", "CTC, mean per clip", losses, figures.plain, may_be_log=True),
        line_chart("Word error rate", "WER in validation", _validation(runs, "wer"), figures.percent),
        line_chart("Character error rate", "CER in validation", _validation(runs, "cer"), figures.percent),
        line_chart("Throughput", "seconds of audio a second", of_training("audio_seconds_per_second"), figures.plain),
        line_chart("GPU utilisation", "", of_training("gpu_utilisation"), figures.percent),
    ]
    if any(len(set(run.values("learning_rate"))) > 1 for run in runs):
        charts.append(line_chart("Learning rate", "", of_training("learning_rate"), figures.plain, may_be_log=True))
    trained = [run for run in runs if run.epochs]
    if not trained:
        return section("Training", note("No epoch has finished."))
    remarks = []
    if any(run.best and "epochs" not in run.best for run in runs):
        remarks.append("A ring marks the epoch of the best checkpoint.")
    if blind := [run.name for run in trained if not any(map(run.values, ("dev_loss", "dev_wer")))]:
        remarks.append(f"No dev figures for {', '.join(blind)}: --dev_files adds error curves.")
    return section(
        "Training",
        tag("div", charts, class_="charts"),
        note(" ".join(remarks)),
        (_epoch_table(run, f"Every epoch of {run.name}" if len(runs) > 1 else "Every epoch") for run in trained),
    )


def _bar(seconds: Mapping[str, float], first_colour: int, write: Callable[[float], str]) -> Markup | None:
    total = sum(value for value in seconds.values() if value > 0)
    least = total * _LEAST_SHARE
    parts = [(index, *part) for index, part in enumerate(seconds.items(), first_colour) if part[1] > least]
    if not parts:
        return None
    bar = (
        tag("i", class_=colour(index), style=f"flex:{value / total:.4f}", title=label) for index, label, value in parts
    )
    legend = (
        keyed(index, f"{label} ", tag("b", figures.percent(value / total)), f" {write(value)}")
        for index, label, value in parts
    )
    return tag("div", tag("div", bar, class_="bar"), tag("div", legend, class_="legend"))


def _time_of(run: Run, titled: bool) -> Markup | None:
    waiting, setup = run.total("input_wait_seconds"), run.total("setup_seconds")
    shares = {
        "computing": run.total("train_seconds") - waiting - setup,
        "waiting for input": waiting,
        "validation": run.total("validation_seconds"),
        "set-up": setup,
    }
    if not (overall := _bar(shares, 0, figures.duration)):
        return None
    timed = [figures.mapping(entry.get("seconds")) for entry in run.phases]
    phases = {name: sum(number(each.get(name)) or 0 for each in timed) / (len(timed) or 1) for name in _PHASES}
    step = _bar(phases, 4, lambda seconds: f"{figures.plain(seconds * 1000)} ms")
    facts = {
        "Padding": figures.percent(run.median("padding_share")),
        "Clips a second": figures.plain(run.median("clips_per_second")),
        "Peak memory": figures.memory(run.peak("peak_memory_bytes")),
        "GPU memory": figures.memory(run.peak("gpu_memory_bytes")),
        "GPU utilisation": figures.percent(run.median("gpu_utilisation")),
    }
    return card(
        tag("h3", keyed(run.position, run.name)) if titled else None,
        overall,
        [note(f"Within a step (mean of {count(len(timed), 'timed step')})"), step] if step else None,
        note(" \u00b7 ".join(f"{name} {value}" for name, value in facts.items() if value != figures.UNKNOWN)),
    )


def time_spent(runs: Sequence[Run]) -> Markup | None:
    return section("Where the time went", (_time_of(run, len(runs) > 1) for run in runs))
