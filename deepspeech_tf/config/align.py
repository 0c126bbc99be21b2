"""The options of `align`."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class AlignOptions:
    """Alignment"""

    text: str = option("", "The recording's text, in order: a sentence a line, prose, or subtitles.", path=True)
    output_dir: str = option(
        "", "Folder for the result, which is named after the recording, and for the list of problems.", path=True
    )
    output_format: str = option(
        "csv",
        "csv: clips to train on. eaf, textgrid: for ELAN and Praat. srt, vtt: subtitles. json: with word timings.",
        choices=("csv", "eaf", "textgrid", "srt", "vtt", "json"),
    )
    max_duration_s: float = option(20.0, "Cut a line of more seconds at its pauses.", minimum=2)
    text_checked: bool = option(
        False, "The text began as a draft by transcribe, and you have checked all of it. Its unchanged lines count too."
    )
