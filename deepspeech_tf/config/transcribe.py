"""The options of `transcribe`."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class TranscribeOptions:
    """Transcription"""

    output_format: str = option(
        "text",
        "text: one line a file. json: one object a line, with word timings. srt, vtt: subtitles.",
        choices=("text", "json", "srt", "vtt"),
    )
    output_dir: str = option(
        "",
        "Write one file for each input here, named after it, instead of to standard output. "
        "A file that you corrected is kept.",
        path=True,
    )
    split_at_pauses: bool = option(
        False,
        "Start afresh after pauses of 0.4 s, not only after those of 0.8 s. "
        "It suits long recordings, for a model that was trained on single sentences.",
    )
