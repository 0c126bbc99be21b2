"""The page's sections on a test's details, and on whether two runs differ."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from deepspeech_tf import intervals
from deepspeech_tf.tools.report import figures
from deepspeech_tf.tools.report.figures import mapping, number, objects
from deepspeech_tf.tools.report.markup import Markup, card, folded, join, keyed, note, section, table, tag
from deepspeech_tf.tools.report.run import Entry, Run

_SPEAKERS_UNFOLDED = 10


def interval(rate: Any) -> str:
    bounds = mapping(rate).get("interval")
    return " to ".join(map(figures.percent, bounds)) if isinstance(bounds, list) else figures.UNKNOWN


def _rates(details: Entry) -> Markup:
    counts = ("substitutions", "deletions", "insertions", "length")
    rows = (
        (
            figures.words(rate.get("name")),
            tag("b", figures.percent(rate.get("value"))),
            interval(rate),
            *(figures.plain(rate.get(key)) for key in counts),
        )
        for rate in map(mapping, mapping(details.get("rates")).values())
    )
    return table(("", "Rate", "95% interval", "Substituted", "Deleted", "Inserted", "Out of"), rows)


def _speakers(details: Entry) -> Markup | None:
    rows = [
        (
            tag("bdi", str(each.get("speaker") or "(not named)")[:32]),
            figures.plain(each.get("clips")),
            figures.percent(each.get("wer")),
            figures.percent(each.get("cer")),
        )
        for each in objects(details.get("speakers"))
    ]
    header, first, rest = ("Speaker", "Clips", "WER", "CER"), rows[:_SPEAKERS_UNFOLDED], rows[_SPEAKERS_UNFOLDED:]
    more = folded(f"{len(rest):,} more", table(header, rest)) if rest else None
    return card(tag("h3", "Speakers, the worst first"), table(header, first), more) if rows else None


def _piece(piece: Any) -> Markup:
    if piece in ("", " "):
        return tag("em", "space" if piece else "nothing", class_="note")
    return tag("bdi", f'"{piece}"' if str(piece) != str(piece).strip() else piece)


def _confusions(details: Entry) -> Iterator[Markup]:
    for kind, confusions in mapping(details.get("confusions")).items():
        rows = [
            (_piece(each.get("src")), _piece(each.get("res")), figures.plain(each.get("count")))
            for each in objects(confusions)
        ]
        if rows:
            yield card(tag("h3", f"Confused {kind}"), table(("Said", "Heard", "Times"), rows))


def details(runs: Sequence[Run]) -> Markup | None:
    parts = []
    for run in runs:
        for test in run.current_tests:
            if found := mapping(test.get("details")):
                owner = [keyed(run.position, run.name), " \u00b7 "] if len(runs) > 1 else None
                title = tag(
                    "h3", owner, figures.words(test.get("file")), " \u00b7 ", figures.words(test.get("decoder"))
                )
                parts.append(card(title, _rates(found), map(note, figures.strings(found.get("remarks")))))
                parts.append(tag("div", _speakers(found), _confusions(found), class_="columns"))
    return section("Scores in detail", parts)


def _counts(test: Entry, key: str) -> list[float]:
    found = mapping(test.get("paired")).get(key)
    return [number(each) or 0 for each in found] if isinstance(found, list) else []


def _paired_rows(first: Run, second: Run) -> Iterator[Sequence[object]]:
    for one, other in itertools.product(first.current_tests, second.current_tests):
        paired = mapping(one.get("paired"))
        if paired.get("clips_id") != mapping(other.get("paired")).get("clips_id"):
            continue
        for key in ("wer", "cer") if one.get("has_words", True) else ("cer",):
            errors = _counts(one, f"{key}_errors"), _counts(other, f"{key}_errors")
            counts = (*errors, _counts(one, f"{key}_lengths"), _counts(one, "groups"))
            if len(set(map(len, counts))) == 1 and (difference := intervals.difference(*counts)):
                rates = (
                    join(
                        keyed(run.position, run.name),
                        " ",
                        tag("b", figures.percent(test.get(key))),
                        note(test.get("decoder")),
                    )
                    for run, test in ((first, one), (second, other))
                )
                title = join(f"{key.upper()} on {figures.words(one.get('file'))}", note(f"by {paired.get('by')}"))
                yield (title, *rates, *difference.cells(), difference.verdict(first.name, second.name))


def comparison(runs: Sequence[Run]) -> Markup | None:
    """Each run against the first that has a test."""
    tested = [run for run in runs if run.current_tests]
    rows, unpaired = [], []
    for run in tested[1:]:
        rows += (own := list(_paired_rows(tested[0], run)))
        if not own:
            unpaired.append(
                note(f"{run.name} and {tested[0].name} have no paired test: {_why_unpaired(tested[0], run)}.")
            )
    header = ("", "First", "Second", "Difference", "95% interval", "p", "Verdict")
    method = note("A paired bootstrap on the same clips. Differences are in percentage points.")
    return section("Do the runs differ?", card(table(header, rows), method) if rows else None, unpaired)


def _why_unpaired(*runs: Run) -> str:
    first, second = ([mapping(test.get("paired")).get("clips_id") for test in run.current_tests] for run in runs)
    if not (any(first) and any(second)):
        return "an earlier release recorded one of them. `evaluate --compare` can test them"
    if any(each in second for each in first):
        return f"it takes at least {intervals.MIN_GROUPS} clips"
    return "they were tested on different clips, transcripts or speakers"
