"""The report command."""

from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.report import ReportOptions
from deepspeech_tf.errors import UserError


def _holds_other_than_html(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() in (".html", ".htm"):
        return False
    with path.open("rb") as file:
        return file.read(1) not in (b"", b"<")


def _report(invocation: Invocation) -> None:
    if not invocation.arguments:
        raise UserError("Name the folder that `train` saved in, or several to compare: report out")
    from deepspeech_tf.checkpoints.runlog import METRICS_FILE
    from deepspeech_tf.tools.report.page import REPORT_FILE, write_report

    paths = [Path(argument).expanduser() for argument in invocation.arguments]
    folders = list(dict.fromkeys(path.parent if path.name == METRICS_FILE else path for path in paths))
    usual = folders[0] / REPORT_FILE if len(folders) == 1 else REPORT_FILE
    output = Path(invocation.section(ReportOptions).output or usual)
    if folders[0].is_dir():  # a wrong run folder is better explained by reading it
        files.require_writable(output, "output", folder=False)
    if _holds_other_than_html(output):
        raise UserError(f"--output: {output} is not an HTML page, and would be lost. Name another file.")
    write_report(folders, output)
    print(output)


COMMAND = Command(
    "report",
    "Write one self-contained HTML page of a run, or of several compared.",
    (ReportOptions,),
    _report,
    arguments="RUN_DIR...",
)
