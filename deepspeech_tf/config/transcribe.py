"""The options of `transcribe`."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class TranscribeOptions:
    """Transcription"""

    output_format: str = option(
        "text",
        "text: one line a file. json: one object a line, with word timings and confidences. srt, vtt: subtitles. "
        "eaf, textgrid, csv: a draft to correct in ELAN, Praat or a spreadsheet.",
        choices=("text", "json", "srt", "vtt", "eaf", "textgrid", "csv"),
    )
    output_dir: str = option(
        "",
        "Write one file for each input here, named after it, instead of to standard output. "
        "A file that you corrected is kept.",
        path=True,
    )
    split_at_pauses: bool = option(
        False,
        "Cut at every pause of 0.4 s. By default, only at pauses longer than those within the model's training clips.",
    )
