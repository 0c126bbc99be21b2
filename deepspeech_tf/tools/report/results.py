"""The page's sections on outcomes: the headline figures, what needs attention, and the tests."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from deepspeech_tf.console import count
from deepspeech_tf.tools.report import figures
from deepspeech_tf.tools.report.differences import marked
from deepspeech_tf.tools.report.figures import number
from deepspeech_tf.tools.report.markup import Markup, card, folded, join, keyed, note, section, table, tag
from deepspeech_tf.tools.report.run import Entry, Run, short_names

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


def _test_names(runs: Sequence[Run]) -> dict[str, str]:
    paths = list(dict.fromkeys(str(test.get("file")) for run in runs for test in run.tests))
    return dict(zip(paths, short_names(paths), strict=True))


def _tile(label: str, value: str, remark: str) -> Markup | None:
    if value == figures.UNKNOWN:
        return None
    return tag("div", tag("span", label), tag("strong", value), tag("span", remark), class_="card tile")


def _tiles(run: Run) -> Iterator[Markup | None]:
    names = _test_names([run])
    for test in [test for test in run.tests if not test.get("outdated")][-2:]:
        remark = f"CER {figures.percent(test.get('cer'))}, {names[str(test.get('file'))]}"
        yield _tile("Test WER", figures.percent(test.get("wer")), remark)
    if best := run.best:
        source = "the average of the best epochs" if "epochs" in best else f"epoch {figures.plain(best['epoch'])}"
        remark = f"CER {figures.percent(best.get('dev_cer'))}, {source}"
        yield _tile("Dev WER", figures.percent(best.get("dev_wer")), remark)
    elif run.epochs:
        yield _tile("Training loss", figures.plain(run.epochs[-1].get("train_loss")), "in the last epoch")
    yield _tile("Epochs", _progress(run), f"in {figures.duration(run.seconds)}" if run.seconds else "")
    devices = figures.words(run.start.get("devices"))
    remark = "real time" + f", on {devices}" * (devices != figures.UNKNOWN)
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
            figures.percent(run.best.get("dev_wer")),
            figures.percent(run.best.get("dev_cer")),
            figures.duration(run.seconds),
            figures.speed(run.median("audio_seconds_per_second")),
            figures.words(run.start.get("devices")),
        )
        for run in runs
    )
    return card(table(header, rows))


def _concerns(run: Run) -> Iterator[str]:
    warnings = run.start.get("warnings")
    yield from map(str, warnings if isinstance(warnings, list) else ())
    if run.stop and run.stop.get("hint"):
        yield str(run.stop["hint"])
    outliers = (run.stop or {}).get("outliers")
    yield from map(str, outliers if isinstance(outliers, list) else ())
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
    names = _test_names(runs)
    rows = [
        (
            join(
                [keyed(run.position, run.name), " \u00b7 "] if len(runs) > 1 else None,
                tag("span", names[str(test.get("file"))], title=test.get("file")),
                note("Tested before the latest epochs") if test.get("outdated") else None,
            ),
            figures.plain(test.get("clips")),
            tag("b", figures.percent(test.get("wer"))),
            figures.percent(test.get("cer")),
            figures.plain(test.get("loss")),
            figures.words(test.get("decoder")),
            tag("span", Path(figures.words(test.get("checkpoint"))).name, title=test.get("checkpoint")),
        )
        for run in runs
        for test in run.tests
    ]
    header = ("File", "Clips", "WER", "CER", "Loss", "Decoder", "Checkpoint")
    none = note("No test is recorded: train with --test_files.")
    return section("Tests", card(table(header, rows)) if rows else none)


def _clip(clip: Entry) -> Markup:
    said, heard = marked(str(clip.get("src") or ""), str(clip.get("res") or ""))
    path = figures.words(clip.get("wav_filename"))
    scores = f"WER {figures.percent(clip.get('wer'))}, CER {figures.percent(clip.get('cer'))}"
    return tag(
        "li",
        tag("span", "Said", class_="note"),
        tag("p", said, dir="auto"),
        tag("span", f"{scores}, loss {figures.plain(clip.get('loss'))}", class_="note about"),
        tag("span", "Heard", class_="note"),
        tag("p", heard or tag("em", "nothing", class_="note"), dir="auto"),
        tag("span", Path(path).name, title=path, class_="note about"),
    )


def worst_clips(runs: Sequence[Run]) -> Markup | None:
    names = _test_names(runs)
    cards = []
    for run in runs:
        for test in run.tests:
            worst = figures.objects(test.get("worst"))
            if clips := [_clip(clip) for clip in worst if clip.get("src") != clip.get("res")]:
                first, rest = clips[:_CLIPS_UNFOLDED], clips[_CLIPS_UNFOLDED:]
                owner = [keyed(run.position, run.name), " \u00b7 "] if len(runs) > 1 else None
                title = tag("h3", owner, names[str(test.get("file"))])
                more = folded(f"{len(rest)} more", tag("ol", rest, class_="clips")) if rest else None
                cards.append(card(title, tag("ol", first, class_="clips"), more))
    key = note(
        *(
            tag("del", "Missed words"),
            " and ",
            tag("ins", "wrong words"),
            " are shaded, and the letters that ",
        ),
        "differ are underlined. Listen to the worst: often the transcript or the recording is at fault.",
    )
    return section("Worst clips", [key, cards] if cards else None)
