"""Any list of clips -> samples. The format is recognised by content."""

import os
from collections.abc import Iterator

from deepspeech_tf.data.manifests import sdb
from deepspeech_tf.data.manifests.csv import iterate_csv
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.errors import UserError, explain_os_error


def read_manifest(path: str, labelled: bool = True) -> list[Sample]:
    """Unless `labelled`, as noise is not, a file may lack transcripts, which are then empty."""
    return list(iterate_manifest(path, labelled))


def iterate_manifest(path: str, labelled: bool = True) -> Iterator[Sample]:
    """A row at a time. A fault anywhere in the file is raised before the end."""
    if "://" in path:
        raise UserError(f"{path} is a URL. Copy the corpus to this machine, or mount it, and give its path.")
    try:
        yield from sdb.iterate_sdb(path, labelled) if _is_sdb(path) else iterate_csv(path, labelled)
    except OSError as error:
        raise UserError(explain_os_error(error)) from None


def _is_sdb(path: str) -> bool:
    if not os.path.isfile(path):  # a look into a pipe would use up its first rows
        return False
    with open(path, "rb") as file:
        head = file.read(4096)
    if path.lower().endswith(".sdb") and not head.startswith(sdb.MAGIC) and b"wav_filename" not in head:
        raise UserError(f"{path} is not an SDB: it does not start with SAMPLEDB. Copy or build it again.")
    return head.startswith(sdb.MAGIC)
