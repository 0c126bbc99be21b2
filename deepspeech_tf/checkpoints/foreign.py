"""Models that deepspeech-tf did not train: TensorFlow 1 checkpoints and exported models."""

from pathlib import Path

from deepspeech_tf.checkpoints.stored import StoredModel


def holds_foreign(path: Path) -> bool:
    return False


def open_foreign(path: Path, which: str) -> StoredModel | None:
    return None
