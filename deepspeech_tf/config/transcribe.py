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
        "", "Write one file for each input here, named after it, instead of to standard output.", path=True
    )
    split_at_pauses: bool = option(
        False, "Start afresh after each pause of 0.4 s. It suits long recordings, which training did not show."
    )
