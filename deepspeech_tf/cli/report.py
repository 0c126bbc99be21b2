"""The report command."""

from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.report import ReportOptions
from deepspeech_tf.errors import UserError


def _report(invocation: Invocation) -> None:
    if not invocation.arguments:
        raise UserError("Name the folder that `train` saved in, or several to compare: report out")
    from deepspeech_tf.checkpoints.runlog import METRICS_FILE, path_of
    from deepspeech_tf.tools.report.page import REPORT, REPORT_FILE, write_report

    paths = [Path(argument).expanduser() for argument in invocation.arguments]
    folders = list(dict.fromkeys(path.parent if path.name.endswith(METRICS_FILE) else path for path in paths))
    usual = path_of(folders[0], REPORT_FILE) if len(folders) == 1 else REPORT_FILE
    output = Path(invocation.section(ReportOptions).output or usual)
    # Under another name, a report without a record may be a copy that somebody has edited.
    kind = REPORT if output.name == REPORT_FILE else files.Kind(REPORT.name)
    if folders[0].is_dir():  # a wrong run folder is better explained by reading it
        files.require_writable(output, "output", folder=False, kind=kind)
    write_report(folders, output)
    print(output)


COMMAND = Command(
    "report",
    "Write one self-contained HTML page of a run, or of several compared.",
    (ReportOptions,),
    _report,
    arguments="RUN_DIR...",
)
