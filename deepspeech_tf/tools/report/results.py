"""The page's sections on outcomes: the headline figures, what needs attention, and the tests."""

from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath

from deepspeech_tf.console import count
from deepspeech_tf.tools.report import figures, scores
from deepspeech_tf.tools.report.differences import marked
from deepspeech_tf.tools.report.figures import number
from deepspeech_tf.tools.report.markup import Markup, card, folded, join, keyed, note, section, table, tag
from deepspeech_tf.tools.report.run import Entry, Run

_CLIPS_UNFOLDED = 5


def _progress(run: Run) -> str:
    done, planned = run.epochs[-1]["epoch"] if run.epochs else 0, number(run.start.get("last_epoch"))
    return figures.plain(done) + (f" of {figures.plain(planned)}" if planned and planned > done else "")


def status(run: Run) -> str:
    if run.stop:
        return f"Training ended: {figures.words(run.stop.get('reason')).rstrip('.')}."
    if run.starts or run.epochs:
        return "Unfinished: training was still going, or had been killed, when this page was written."
    return "No training is recorded."


def _tile(label: str, value: str, remark: str) -> Markup | None:
    if value == figures.UNKNOWN:
        return None
    return tag("div", tag("span", label), tag("strong", value), tag("span", remark), class_="card tile")


def _flattery(sets: Sequence[Entry]) -> list[str]:
    labels = {"trained_on": "trained on", "seen_by_scorer": "seen by the scorer"}
    return [label for key, label in labels.items() if any(each.get(key) for each in sets)]


def _rate_tile(role: str, rates: dict[str, object], sets: Sequence[Entry], source: str) -> Markup | None:
    first, second = ("CER", "WER") if any(each.get("has_words") is False for each in sets) else ("WER", "CER")
    label = ", ".join([f"{role} {first}", *_flattery(sets)])
    remark = f"{second} {figures.percent(rates[second])}, {source}"
    detailed = figures.mapping(figures.mapping(sets[0].get("details")).get("rates")) if sets else {}
    if (interval := scores.interval(detailed.get(first.lower()))) != figures.UNKNOWN:
        remark = f"95% interval {interval}; {remark}"
    return _tile(label, figures.percent(rates[first]), remark)


def _tiles(run: Run) -> Iterator[Markup | None]:
    for test in run.current_tests[-2:]:
        rates = {"WER": test.get("wer"), "CER": test.get("cer")}
        yield _rate_tile("Test", rates, [test], figures.words(test.get("file")))
    if best := run.best:
        source = "the average of the best epochs" if "epochs" in best else f"epoch {figures.plain(best['epoch'])}"
        yield _rate_tile("Dev", {"WER": best.get("dev_wer"), "CER": best.get("dev_cer")}, run.dev_sets, source)
    elif run.epochs:
        yield _tile("Training loss", figures.plain(run.epochs[-1].get("train_loss")), "in the last epoch")
    yield _tile("Epochs", _progress(run), f"in {figures.duration(run.seconds)}" if run.seconds else "")
    devices = figures.words(run.start.get("devices"))
    remark = "real time" if devices == figures.UNKNOWN else f"real time, on {devices}"
    yield _tile("Speed", figures.speed(run.median("audio_seconds_per_second")), remark)
    clips = number(run.start.get("train_clips"))
    remark = count(int(clips), "clip") if clips else ""
    yield _tile("Training audio", figures.duration(run.start.get("train_audio_seconds")), remark)


def headline(runs: Sequence[Run]) -> Markup:
    if len(runs) == 1:
        return tag("div", _tiles(runs[0]), class_="tiles")
    header = ("Run", "Epochs", "Best epoch", "Dev loss", "Dev WER", "Dev CER", "Time", "Speed", "Device")
    rows = (
        (
            join(keyed(run.position, run.name), note(status(run) if run.stop else "Unfinished")),
            _progress(run),
            "average" if "epochs" in run.best else figures.plain(run.best.get("epoch")),
            figures.plain(run.best.get("dev_loss")),
            ", ".join([figures.percent(run.best.get("dev_wer")), *_flattery(run.dev_sets)]),
            figures.percent(run.best.get("dev_cer")),
            figures.duration(run.seconds),
            figures.speed(run.median("audio_seconds_per_second")),
            figures.words(run.start.get("devices")),
        )
        for run in runs
    )
    return card(table(header, rows))


def _concerns(run: Run) -> Iterator[str]:
    for each in (*run.current_tests, *figures.objects(run.start.get("sets"))):
        name = f"{each.get('role', 'test')} set {figures.words(each.get('file'))}"
        yield from (f"The {name}: {text}" for text in figures.strings(each.get("notes")))
    yield from figures.strings(run.start.get("warnings"))
    for key in ("warnings", "hint", "outliers"):
        yield from filter(None, figures.strings((run.stop or {}).get(key)))
    for entry in run.self_training[-1:]:
        yield from figures.strings(entry.get("note"))
    if lost := len(run.epochs) - len(run.values("train_loss")):
        yield f"The training loss was not finite in {count(lost, 'epoch')}. Try a lower --learning_rate."
    if clips := run.peak("nonfinite_clips"):
        yield f"Up to {count(int(clips), 'clip')} an epoch had no finite loss, and taught nothing."


def attention(runs: Sequence[Run]) -> Markup:
    lines = [
        join(tag("b", f"{run.name}: ") if len(runs) > 1 else None, concern)
        for run in runs
        for concern in _concerns(run)
    ]
    if len({repr(run.config.get("dev_files")) for run in runs if run.best and run.config}) > 1:
        lines.append(join("These runs name different dev files, so their dev figures may not be comparable."))
    return join(tag("p", line, class_="attention") for line in lines)


def tests(runs: Sequence[Run]) -> Markup | None:
    rows = [
        (
            join(
                [keyed(run.position, run.name), " \u00b7 "] if len(runs) > 1 else None,
                ", ".join([figures.words(test.get("file")), *_flattery([test])]),
                note("Tested before the latest epochs") if test.get("outdated") else None,
            ),
            figures.plain(test.get("clips")),
            tag("b" if test.get("has_words", True) else "span", figures.percent(test.get("wer"))),
            tag("span" if test.get("has_words", True) else "b", figures.percent(test.get("cer"))),
            figures.plain(test.get("loss")),
            figures.words(test.get("decoder")),
            PureWindowsPath(figures.words(test.get("checkpoint"))).name,
        )
        for run in runs
        for test in run.tests
    ]
    header = ("File", "Clips", "WER", "CER", "Loss", "Decoder", "Checkpoint")
    none = note("No test is recorded: train with --test_files.")
    return section("Tests", card(table(header, rows)) if rows else none)


def _clip(clip: Entry) -> Markup:
    said, heard = marked(str(clip.get("src") or ""), str(clip.get("res") or ""))
    scores = f"WER {figures.percent(clip.get('wer'))}, CER {figures.percent(clip.get('cer'))}"
    return tag(
        "li",
        tag("span", "Said", class_="note"),
        tag("p", said, dir="auto"),
        tag("span", f"{scores}, loss {figures.plain(clip.get('loss'))}", class_="note about"),
        tag("span", "Heard", class_="note"),
        tag("p", heard or tag("em", "nothing", class_="note"), dir="auto"),
        tag("span", figures.words(clip.get("wav_filename")), class_="note about"),
    )


def worst_clips(runs: Sequence[Run]) -> Markup | None:
    cards = []
    for run in runs:
        for test in run.tests:
            worst = figures.objects(test.get("worst"))
            if clips := [_clip(clip) for clip in worst if clip.get("src") != clip.get("res")]:
                first, rest = clips[:_CLIPS_UNFOLDED], clips[_CLIPS_UNFOLDED:]
                owner = [keyed(run.position, run.name), " \u00b7 "] if len(runs) > 1 else None
                title = tag("h3", owner, figures.words(test.get("file")))
                more = folded(f"{len(rest)} more", tag("ol", rest, class_="clips")) if rest else None
                cards.append(card(title, tag("ol", first, class_="clips"), more))
    key = note(
        tag("del", "Missed words"),
        " and ",
        tag("ins", "wrong words"),
        " are shaded, and the letters that differ are underlined. ",
        "Listen to the worst: often the transcript or the recording is at fault.",
    )
    return section("Worst clips", [key, cards] if cards else None)
