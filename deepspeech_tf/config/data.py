"""Options of the clips and their transcripts."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option

KEEP_HELP = "Marks, digits, symbols or capitals that spell in this language, and that the text rules must keep."
MERGE_HELP = "Write one character as another in all text. Pairs are OLD=NEW, with commas between them."
SELF_TRAINING_FLAGS = ("unlabelled_files", "drafts_share", "drafts_epochs")


@dataclass(frozen=True)
class TextOptions:
    """Alphabet and transcripts"""

    alphabet_config_path: str = option(
        "",
        "Alphabet, one label a line. Without it: the checkpoint's, else one built from the data.",
        path=True,
    )
    bytes_output_mode: bool = option(False, "Predict UTF-8 bytes, with no alphabet.")
    normalize_text: bool = option(False, "Lower-case the text and strip its punctuation, in any script.")
    keep_characters: str = option("", KEEP_HELP, joined_by="")
    merge_characters: str = option("", MERGE_HELP, joined_by=",")


@dataclass(frozen=True)
class DataOptions:
    """Data"""

    train_files: tuple[str, ...] = option((), "CSV or SDB files to train on, merged.", path=True)
    dev_files: tuple[str, ...] = option((), "Files to validate on after each epoch.", path=True)
    test_files: tuple[str, ...] = option((), "Files to test on, each reported apart.", path=True)
    metrics_files: tuple[str, ...] = option(
        (), "Files that are scored and logged after each epoch, but decide nothing.", path=True
    )
    unlabelled_files: tuple[str, ...] = option(
        (),
        "Untranscribed recordings, or folders or CSVs of them. The model drafts them and trains again on its "
        "confident drafts, and --dev_files decide whether that is kept.",
        path=True,
    )
    drafts_share: float = option(
        0.8, "Train on this share of the drafted speech, the most confident first.", above=0, maximum=1
    )
    drafts_epochs: int = option(
        0, "Epochs of the training with drafts. 0: from --epochs, and fewer the more drafts there are.", minimum=0
    )
    auto_input_dataset: str = option(
        "", "One CSV, or its folder, to split into train.csv, dev.csv and test.csv beside it.", path=True
    )
    max_skipped_share: float = option(
        0.05, "Stop if more than this share of a set's clips is unusable.", minimum=0, maximum=1
    )
    skipped_clips_file: str = option(
        "",
        "Where skipped clips are listed. Default: skipped_clips.csv, in the save folder when training.",
        path=True,
    )
    limit_train: int = option(0, "Use only the N shortest training clips. 0: all.", minimum=0)
    limit_dev: int = option(0, "Use only the N shortest clips of each dev and metrics file.", minimum=0)
    limit_test: int = option(0, "Use only the N shortest clips of each test file.", minimum=0)
    reverse_train: bool = option(False, "Longest clips first, in the first epoch and for --limit_train.")
    reverse_dev: bool = option(False, "Longest dev clips first, for --limit_dev too.")
    reverse_test: bool = option(False, "Longest test clips first, for --limit_test too.")
    feature_cache: str = option(
        "", "Keep the clips' features in PATH.sqlite, for later epochs and later runs.", path=True
    )
    trim_silence: bool = option(False, "Cut leading and trailing silence from the clips of every set.")
