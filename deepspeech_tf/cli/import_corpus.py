"""The import_corpus command."""

from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.importing import CommonVoiceOptions, CorpusOptions, ImportOptions
from deepspeech_tf.errors import UserError


def _import(invocation: Invocation) -> None:
    if not invocation.arguments:
        raise UserError("Name the folder of your recordings and transcripts: import_corpus fieldwork --output_dir data")
    from deepspeech_tf.data.importers.corpus import import_corpus
    from deepspeech_tf.data.importers.output import summary

    general, splitting = invocation.section(ImportOptions), invocation.section(CommonVoiceOptions)
    print(summary(import_corpus(invocation.arguments, general, splitting, invocation.section(CorpusOptions))))


COMMAND = Command(
    "import_corpus",
    "Turn recordings and their transcripts, in any common form, into CSVs and an alphabet.\n"
    "Reads ELAN, Praat, SRT, WebVTT, text files, CSVs, Kaldi, NeMo, Hugging Face, Common Voice and LibriSpeech.\n"
    "Writes train.csv, dev.csv, test.csv and alphabet.txt into --output_dir, or else the first PATH. It cuts no audio.",
    (CorpusOptions, ImportOptions, CommonVoiceOptions),
    _import,
    arguments="PATH...",
)
