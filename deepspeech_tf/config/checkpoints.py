"""Options of loading, saving and starting from another model."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class CheckpointOptions:
    """Checkpoints"""

    checkpoint_dir: str = option(
        "", "Folder to load from and save in. Default: $XDG_DATA_HOME/deepspeech/checkpoints.", path=True
    )
    load_checkpoint_dir: str = option(
        "",
        "Folder, model file or hf://OWNER/NAME to load from. Default: --checkpoint_dir, else the save folder.",
        path=True,
    )
    save_checkpoint_dir: str = option("", "Folder to save in. Default: --checkpoint_dir.", path=True)
    load_evaluate: str = option(
        "auto",
        "Checkpoint to test, export or transcribe with. auto: the best, else the last.",
        choices=("auto", "best", "last"),
    )
    source_alphabet_path: str = option("", "Alphabet of a TensorFlow 1 checkpoint, which stores none.", path=True)
    source_language: str = option("", "For an MMS recogniser: the language whose adapters and alphabet to use.")


@dataclass(frozen=True)
class SavingOptions:
    """Saving and resuming"""

    load_train: str = option(
        "auto",
        "Checkpoint to train from. auto: the last of the save folder, else the best of the load folder. "
        "init: fresh weights.",
        choices=("auto", "best", "last", "init"),
    )
    checkpoint_secs: int = option(600, "Seconds between saves within an epoch. 0: none.", minimum=0)
    max_to_keep: int = option(5, "Latest checkpoints to keep, besides the best. 0: all.", minimum=0)


@dataclass(frozen=True)
class TransferOptions:
    """Transfer"""

    drop_source_layers: int = option(
        0,
        "Start the top N layers of the loaded model afresh, once. A block counts as one, and a pretrained encoder's "
        "own layers are removed. "
        "auto: the output layer, if the alphabet changes, and a published encoder's least useful layers.",
        minimum=0,
        auto=True,
    )
    freeze_source_layers: int = option(
        0, "Do not train the lowest N layers. auto: all of a pretrained encoder's.", minimum=0, auto=True
    )
    freeze_epochs: int = option(0, "Freeze them for the first N epochs only. 0: for good.", minimum=0)
    choose_encoder: bool = option(
        False,
        "Choose a pretrained encoder, the epochs, the dropout and the batches from the speech and the machine, where "
        "no flag gives them.",
    )
    keep_shared_labels: bool = option(
        False, "Start the new output layer from the source's columns for the blank and the shared labels."
    )
