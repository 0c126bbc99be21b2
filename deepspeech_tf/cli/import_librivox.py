"""The import_librivox command."""

from pathlib import Path

from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.importing import ImportOptions
from deepspeech_tf.errors import UserError


def _import(invocation: Invocation) -> None:
    if len(invocation.arguments) != 1:
        raise UserError("Name one folder, which holds the unpacked subsets: import_librivox LibriSpeech")
    from deepspeech_tf.data.importers.librispeech import import_librispeech
    from deepspeech_tf.data.importers.output import summary

    folder = Path(invocation.arguments[0]).expanduser()
    print(summary(import_librispeech(folder, invocation.section(ImportOptions))))


COMMAND = Command(
    "import_librivox",
    "Turn unpacked LibriSpeech subsets into CSVs and an alphabet.\n"
    "Writes librivox-SUBSET.csv for each subset, and alphabet.txt, into DIR.",
    (ImportOptions,),
    _import,
    arguments="DIR",
)
