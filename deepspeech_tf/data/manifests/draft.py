"""Clips that no person has transcribed."""

from dataclasses import dataclass

from deepspeech_tf.data.manifests.sample import Sample


@dataclass(frozen=True, slots=True)
class Draft(Sample):
    """Its transcript is model-labelled, or still empty. It may be trained on, but says nothing about the language."""

    @classmethod
    def of(cls, row: Sample, transcript: str) -> "Draft":
        return cls(row.path, transcript, row.manifest, row.line, start=row.start, end=row.end, speaker=row.speaker)
