"""The page's sections on how each run was set up: devices, versions and options."""

from collections.abc import Mapping, Sequence
from typing import Any

from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import options_by_name
from deepspeech_tf.tools.report import figures
from deepspeech_tf.tools.report.markup import Markup, card, folded, keyed, note, section, table, tag
from deepspeech_tf.tools.report.run import Entry, Run

Rows = Mapping[str, Sequence[str]]  # a value for each run


def _side_by_side(runs: Sequence[Run], rows: Rows) -> Markup | None:
    header = ["", *(keyed(run.position, run.name) for run in runs)] if len(runs) > 1 else []
    body = (
        [name, *(tag("b", value) if len(set(values)) > 1 else value for value in values)]
        for name, values in rows.items()
    )
    return card(table(header, body, "facts")) if rows else None


def _machine_facts(start: Entry) -> dict[str, str]:
    own = None
    if (step := figures.number(start.get("step"))) is not None:
        own = "its own checkpoint" if step else "fresh weights"
    return {
        "Network": figures.words(start.get("network")),
        "Strategy": figures.words(start.get("strategy")),
        "Trained on": figures.words(start.get("devices")),
        "Devices found": figures.words(start.get("visible_devices")),
        "LSTM kernel": figures.words(start.get("lstm_kernel")),
        "Precision": figures.words(start.get("precision")),
        "Parameters": figures.plain(start.get("parameters")),
        "Started from": figures.words(start.get("source") or own),
        "Started at": figures.words(start.get("time")).replace("T", " ").replace("+00:00", " UTC"),
    }


def _history(facts: Sequence[Sequence[Mapping[str, Any]]]) -> Rows:
    """Facts by run and by start -> rows. A resumed run may have moved, so each new value is shown."""
    rows = {}
    for name in dict.fromkeys(name for starts in facts for start in starts for name in start):
        seen = [[figures.words(start.get(name)) for start in starts] for starts in facts]
        values = [", then ".join(dict.fromkeys(each)) or figures.UNKNOWN for each in seen]
        if set(values) != {figures.UNKNOWN}:
            rows[name] = values
    return rows


def machines(runs: Sequence[Run]) -> Markup | None:
    devices = _history([[_machine_facts(start) for start in run.starts] for run in runs])
    versions = _history([[figures.mapping(start.get("versions")) for start in run.starts] for run in runs])
    tables = [_side_by_side(runs, devices), _side_by_side(runs, versions)]
    layout = "pair" if len(runs) == 1 else None
    return section("Devices and versions", tag("div", tables, class_=layout) if any(tables) else None)


def options(runs: Sequence[Run]) -> Markup | None:
    names = dict.fromkeys(name for run in runs for name in run.config if name != "format_version")
    rows = {name: [figures.words(run.config.get(name)) for run in runs] for name in names}
    if not rows:
        return None
    if len(runs) > 1:
        title = "Those that differ between the runs."
        notable = {name: values for name, values in rows.items() if len(set(values)) > 1}
    else:
        title = "Those that differ from their defaults."
        defaults = {
            name: figures.words(list(each.default) if each.kind is tuple else each.default)
            for name, each in options_by_name(Config.sections().values()).items()
        }
        notable = {name: values for name, values in rows.items() if values != [defaults.get(name)]}
    return section(
        "Options",
        note(title) if notable else None,
        _side_by_side(runs, notable),
        folded(f"All {len(rows)} options", _side_by_side(runs, rows)),
    )
