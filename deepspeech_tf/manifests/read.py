"""Any list of clips -> samples."""

from deepspeech_tf.errors import UserError
from deepspeech_tf.manifests.csv import read_csv
from deepspeech_tf.manifests.sample import Sample


def read_manifest(path: str) -> list[Sample]:
    if "://" in path:
        raise UserError(f"{path} is a URL. Copy the corpus to this machine, or mount it, and give its path.")
    return read_csv(path)
