"""The options of the report command."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class ReportOptions:
    """Report"""

    output: str = option(
        "",
        "The page to write. Default: report.html in the run's folder, or here for several runs.",
        path=True,
    )
