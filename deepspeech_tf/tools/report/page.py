"""The whole page."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from deepspeech_tf import __version__, files
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.tools.report import curves, results, scores, settings
from deepspeech_tf.tools.report.markup import Markup, note, tag
from deepspeech_tf.tools.report.run import Run, read_runs
from deepspeech_tf.tools.report.style import STYLE

REPORT_FILE = "report.html"
DOCTYPE = "<!doctype html>"
# The policy makes a browser refuse every script and every request, whatever the page holds.
_META = Markup(
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def _is_report(path: Path) -> bool:
    page = path.read_bytes()
    return page.startswith(DOCTYPE.encode()) and b'<footer><p class="note">Written by deepspeech-tf' in page


REPORT = files.Kind("report", _is_report)


def render(runs: Sequence[Run]) -> str:
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared"
    head = tag("head", _META, tag("title", f"{title} \u00b7 deepspeech-tf"), tag("style", Markup(STYLE)))
    body = tag(
        "body",
        tag("header", tag("h1", title), note(results.status(runs[0])) if len(runs) == 1 else None),
        results.headline(runs),
        results.attention(runs),
        curves.curves(runs),
        curves.time_spent(runs),
        results.tests(runs),
        scores.comparison(runs),
        scores.details(runs),
        results.worst_clips(runs),
        settings.machines(runs),
        settings.options(runs),
        tag("footer", note(f"Written by deepspeech-tf {__version__}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC.")),
    )
    return f"{DOCTYPE}\n{tag('html', head, body, lang='en')}\n"


def write_report(run_dirs: Sequence[Path], output: Path) -> None:
    """Write the page of one run's save folder, or of several compared."""
    files.write_text(output, render(read_runs(run_dirs)), REPORT)


def write_own_report(folder: Path) -> Path:
    """Write a run's page into its folder, and return where."""
    return runlog.write_file(folder, REPORT_FILE, render(read_runs([folder])), REPORT)
