"""The options of the importers."""

from dataclasses import dataclass

from deepspeech_tf.config.data import KEEP_HELP, MERGE_HELP
from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class ImportOptions:
    """Importing"""

    output_dir: str = option("", "Folder for the CSVs and alphabet.txt, in place of the usual one.", path=True)
    max_duration_s: float | None = option(
        None,
        "Leave out clips of more seconds. Default: 20 for Common Voice, 60 for its Spontaneous Speech, "
        "no limit for LibriSpeech, else 30.",
        above=0,
    )
    filter_alphabet: str = option("", "Use this alphabet, and leave out the clips that it cannot spell.", path=True)
    min_character_clips: int = option(
        1, "Leave out the clips that hold a character found in fewer clips than this.", minimum=1
    )
    keep_characters: str = option("", KEEP_HELP, joined_by="")
    merge_characters: str = option("", MERGE_HELP, joined_by=",")
    normalize: bool = option(
        False, "Take the accents off Latin letters, except those in --filter_alphabet. Other scripts stay."
    )
    validate_label_locale: str = option(
        "",
        "no code is run from a file. The text rules suit any script; --filter_alphabet narrows them.",
        no_effect=True,
    )


@dataclass(frozen=True)
class CorpusOptions:
    """Annotations"""

    tier: tuple[str, ...] = option(
        (), "The tier or column that holds the speech: a name, or a pattern such as 'tx@*'. May be repeated."
    )
    checked: tuple[str, ...] = option(
        (),
        "Drafts, or folders of them, that you have checked from start to end. "
        "Their unchanged utterances are imported too.",
        path=True,
    )
    keep_overlaps: bool = option(False, "Also import the segments during which somebody else speaks.")


@dataclass(frozen=True)
class CommonVoiceOptions:
    """Audio and sets"""

    audio_dir: str = option(
        "", "Folder of the audio, if it lies elsewhere. Common Voice's CSVs go there too.", path=True
    )
    resplit: bool = option(False, "Make new sets, in place of the corpus's own or those of an earlier import.")
    holdout_clips: int = option(
        0, "Clips to aim for in dev, and in test, when splitting Common Voice. 0: a tenth, at most 5,000.", minimum=0
    )
    share_speakers: bool = option(
        False, "Let a speaker be in several sets. The test then says nothing about new voices."
    )
    space_after_every_character: bool = option(
        False, "it had none in DeepSpeech 0.9.3 either. Text without spaces trains as it is.", no_effect=True
    )
