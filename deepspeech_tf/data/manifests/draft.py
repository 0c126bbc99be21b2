"""Clips that no person has transcribed."""

from dataclasses import dataclass

from deepspeech_tf.data.manifests.sample import Sample


@dataclass(frozen=True, slots=True)
class Draft(Sample):
    """Its transcript is model-labelled, or still empty. It may be trained on, but says nothing about the language."""
