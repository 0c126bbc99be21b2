"""The import_cv2 command."""

from pathlib import Path

from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.importing import CommonVoiceOptions, ImportOptions
from deepspeech_tf.errors import UserError


def _import(invocation: Invocation) -> None:
    if len(invocation.arguments) != 1:
        raise UserError("Name one folder, that of a Common Voice language: import_cv2 cv-corpus/ru")
    from deepspeech_tf.data.importers.common_voice import import_common_voice
    from deepspeech_tf.data.importers.output import summary

    folder = Path(invocation.arguments[0]).expanduser()
    general, own = invocation.section(ImportOptions), invocation.section(CommonVoiceOptions)
    print(summary(import_common_voice(folder, general, own)))


COMMAND = Command(
    "import_cv2",
    "Turn one language of Common Voice into CSVs and an alphabet.\n"
    "Writes train.csv, dev.csv, test.csv and alphabet.txt into DIR/clips, or DIR/audios for Spontaneous Speech.",
    (ImportOptions, CommonVoiceOptions),
    _import,
    arguments="DIR",
)
