"""Any list of clips -> samples. The format is recognised by content."""

from deepspeech_tf.errors import UserError, explain_os_error
from deepspeech_tf.manifests import sdb
from deepspeech_tf.manifests.csv import read_csv
from deepspeech_tf.manifests.sample import Sample


def read_manifest(path: str) -> list[Sample]:
    if "://" in path:
        raise UserError(f"{path} is a URL. Copy the corpus to this machine, or mount it, and give its path.")
    try:
        with open(path, "rb") as file:
            head = file.read(4096)
        if head.startswith(sdb.MAGIC):
            return sdb.read_sdb(path)
    except OSError as error:
        raise UserError(explain_os_error(error)) from None
    if path.lower().endswith(".sdb") and b"wav_filename" not in head:
        raise UserError(f"{path} is not an SDB: it does not start with SAMPLEDB. Copy or build it again.")
    return read_csv(path)
