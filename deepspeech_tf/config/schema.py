"""The options of training, testing and export, under DeepSpeech's names and with its defaults.

A section's docstring is its heading in `--help` and in the flag reference.
"""

import os
from dataclasses import dataclass
from typing import Any

from deepspeech_tf.config.option import option, options_by_name
from deepspeech_tf.errors import UserError

DEVICE_VARIABLE = "DEEPSPEECH_TF_DEVICE"


@dataclass(frozen=True)
class GeneralOptions:
    """General"""

    config: str = option("", "YAML file of options. Typed flags override it.", path=True)
    log_level: int = option(
        1, "0 debug, with TensorFlow's own log; 1 notices; 2 warnings; 3 errors.", minimum=0, maximum=3
    )
    show_progressbar: bool = option(True, "Draw progress bars on a terminal. Otherwise print plain lines.")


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


@dataclass(frozen=True)
class DataOptions:
    """Data"""

    train_files: tuple[str, ...] = option((), "CSV or SDB files to train on, merged.", path=True)
    dev_files: tuple[str, ...] = option((), "Files to validate on after each epoch.", path=True)
    test_files: tuple[str, ...] = option((), "Files to test on, each reported apart.", path=True)
    metrics_files: tuple[str, ...] = option(
        (), "Files that are scored and logged after each epoch, but decide nothing.", path=True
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


@dataclass(frozen=True)
class FeatureOptions:
    """Features (a checkpoint remembers these)"""

    audio_sample_rate: int = option(
        16000, "The model's sample rate in Hz. Other audio is resampled.", minimum=4000, maximum=192000
    )
    feature_win_len: int = option(32, "Length of a feature window in ms.", minimum=5, maximum=1000)
    feature_win_step: int = option(20, "Step between feature windows in ms.", minimum=1, maximum=1000)

    def __post_init__(self) -> None:
        for name in ("feature_win_len", "feature_win_step"):
            if getattr(self, name) * self.audio_sample_rate % 1000:
                fitting = [ms for ms in range(10, 81) if ms * self.audio_sample_rate % 1000 == 0]
                raise UserError(
                    f"--{name} {getattr(self, name)} is not a whole number of samples at --audio_sample_rate "
                    f"{self.audio_sample_rate}. "
                    + (f"These are: {', '.join(map(str, fitting[:8]))} ms. " if fitting else "")
                    + "The default rate suits any audio, which is resampled."
                )

    @property
    def window_samples(self) -> int:
        return self.feature_win_len * self.audio_sample_rate // 1000

    @property
    def hop_samples(self) -> int:
        return self.feature_win_step * self.audio_sample_rate // 1000


@dataclass(frozen=True)
class ModelOptions:
    """Network (a checkpoint remembers these)"""

    n_hidden: int = option(2048, "Width of every hidden layer.", minimum=1, maximum=16384)
    layer_norm: bool = option(False, "Normalise the output of each dense hidden layer.")
    relu_clip: float = option(20.0, "Ceiling of the ReLUs.", above=0)


@dataclass(frozen=True)
class DropoutOptions:
    """Dropout"""

    dropout_rate: float = option(0.05, "After layer 1, and the default for the others.", minimum=0, below=1)
    dropout_rate2: float = option(-1.0, "After layer 2. Negative: --dropout_rate.", below=1)
    dropout_rate3: float = option(-1.0, "After layer 3. Negative: --dropout_rate.", below=1)
    dropout_rate6: float = option(-1.0, "After layer 5. Negative: --dropout_rate.", below=1)


@dataclass(frozen=True)
class TrainingOptions:
    """Training"""

    epochs: int = option(75, "Epochs of this run. After a finished run, this many more.", minimum=0)
    train_batch_size: int = option(1, "Clips in a training batch.", minimum=1)
    dev_batch_size: int = option(1, "Clips in a validation batch.", minimum=1)
    learning_rate: float = option(0.001, "Adam's rate. On resuming, a changed value beats the stored one.", above=0)
    force_initialize_learning_rate: bool = option(
        False, "Go back to --learning_rate even if it is unchanged, undoing any reductions."
    )
    beta1: float = option(0.9, "Adam's decay of the mean gradient.", minimum=0, below=1)
    beta2: float = option(0.999, "Adam's decay of the squared gradient.", minimum=0, below=1)
    epsilon: float = option(1e-8, "Adam's epsilon.", above=0)
    gradient_clip_norm: float = option(
        400.0, "Scale the gradient down to at most this global norm. 0: never.", minimum=0
    )
    early_stop: bool = option(False, "Stop after --es_epochs epochs without progress in the dev loss.")
    es_epochs: int = option(25, "Patience of --early_stop, in epochs.", minimum=1)
    es_min_delta: float = option(0.05, "Smallest fall in the dev loss that counts as progress.", minimum=0)
    reduce_lr_on_plateau: bool = option(
        False, "After --plateau_epochs epochs without progress, go back to the best model at a lower rate."
    )
    plateau_epochs: int = option(10, "Patience of --reduce_lr_on_plateau, in epochs.", minimum=1)
    plateau_reduction: float = option(0.1, "Factor on the rate at each plateau.", above=0, maximum=1)
    random_seed: int = option(4568, "Seed of the first weights, the shuffle and dropout.", minimum=0)
    time_phases_every: int = option(
        0, "Time forward, loss, backward and update on every Nth step, which slows it. 0: never.", minimum=0
    )
    summary_dir: str = option(
        "",
        "Folder for TensorBoard. Default: a folder for this run in $XDG_DATA_HOME/deepspeech/summaries.",
        path=True,
    )


@dataclass(frozen=True)
class CheckpointOptions:
    """Checkpoints"""

    checkpoint_dir: str = option(
        "", "Folder to load from and save in. Default: $XDG_DATA_HOME/deepspeech/checkpoints.", path=True
    )
    load_checkpoint_dir: str = option(
        "", "Folder or model file to load from. Default: --checkpoint_dir, else the save folder.", path=True
    )
    save_checkpoint_dir: str = option("", "Folder to save in. Default: --checkpoint_dir.", path=True)
    load_evaluate: str = option(
        "auto",
        "Checkpoint to test, export or transcribe with. auto: the best, else the last.",
        choices=("auto", "best", "last"),
    )
    source_alphabet_path: str = option("", "Alphabet of a TensorFlow 1 checkpoint, which stores none.", path=True)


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
        0, "Start the top N layers of the loaded model afresh, once.", minimum=0, maximum=5
    )
    freeze_source_layers: int = option(0, "Do not train the lowest N layers.", minimum=0, maximum=5)
    freeze_epochs: int = option(0, "Freeze them for the first N epochs only. 0: for good.", minimum=0)
    keep_shared_labels: bool = option(
        False, "Start the new output layer from the source's columns for the blank and the shared labels."
    )


@dataclass(frozen=True)
class DeviceOptions:
    """Devices"""

    device: str = option(
        "",
        "auto: a GPU if one is usable. gpu: stop if none is. Default: $DEEPSPEECH_TF_DEVICE, else auto.",
        choices=("auto", "gpu", "cpu"),
    )
    train_cudnn: bool = option(
        False, "Insist on cuDNN: stop if an NVIDIA GPU is present but unusable, and warn if there is none."
    )
    inter_op_parallelism_threads: int = option(0, "Operations run at once. 0: automatic.", minimum=0)
    intra_op_parallelism_threads: int = option(0, "Threads within an operation. 0: automatic.", minimum=0)
    log_placement: bool = option(False, "Log the device of every operation.")

    @property
    def wanted(self) -> str:
        """--device, or the machine's own default for it."""
        device = options_by_name([DeviceOptions])["device"]
        return self.device or device.checked(os.environ.get(DEVICE_VARIABLE) or "auto", DEVICE_VARIABLE)


@dataclass(frozen=True)
class TestOptions:
    """Testing"""

    __test__ = False  # not a test case, despite its name

    test_batch_size: int = option(1, "Clips in a test batch.", minimum=1)
    report_count: int = option(5, "Clips to show of the best, the median and the worst.", minimum=0)
    test_output_file: str = option("", "Write every test clip's result to this JSON file.", path=True)
    one_shot_infer: str = option("", "At the end, print the transcript of this audio file.", path=True)


@dataclass(frozen=True)
class DecodingOptions:
    """Decoding"""

    scorer_path: str = option(
        "", "Language model for beam search: a .scorer or an ARPA file.", path=True, aliases=("scorer",)
    )
    beam_width: int | None = option(
        None, "Width of the beam search. Default: 1024 with a scorer, else greedy decoding.", minimum=1
    )
    lm_alpha: float | None = option(None, "Weight of the language model. Default: the scorer's.", minimum=0)
    lm_beta: float | None = option(None, "Bonus for each word. Default: the scorer's.")
    cutoff_prob: float = option(
        1.0, "In each frame, try only the likeliest labels up to this total probability.", above=0, maximum=1
    )
    cutoff_top_n: int = option(300, "With --cutoff_prob below 1, try at most this many labels.", minimum=1)


def _no_effect(default: Any, why: str) -> Any:
    return option(default, why, no_effect=True)


_SHUFFLED = "every epoch after the first is shuffled, by --random_seed."
_LM_OPTIMIZER = "it belongs to DeepSpeech's lm_optimizer.py."


@dataclass(frozen=True)
class InheritedOptions:
    """Accepted from DeepSpeech and Coqui STT, with no effect here"""

    augment: tuple[str, ...] = _no_effect((), "this version trains on the clips as they are.")
    automatic_mixed_precision: bool = _no_effect(False, "this version computes in float32.")
    cache_for_epochs: int = _no_effect(0, "the feature cache renews a clip whenever its file changes.")
    dropout_rate4: float = _no_effect(0.0, "the LSTM has no dropout, as in DeepSpeech.")
    dropout_rate5: float = _no_effect(0.0, "layer 5's rate is --dropout_rate6, as in DeepSpeech.")
    lm_alpha_max: float = _no_effect(5.0, _LM_OPTIMIZER)
    lm_beta_max: float = _no_effect(5.0, _LM_OPTIMIZER)
    load_cudnn: bool = _no_effect(False, "every checkpoint loads on both GPU and CPU.")
    n_trials: int = _no_effect(2400, _LM_OPTIMIZER)
    normalize_sample_rate: bool = _no_effect(True, "audio is always resampled to the model's rate.")
    read_buffer: str = _no_effect("1MB", "each clip is read in one piece.")
    shuffle_batches: bool = _no_effect(False, _SHUFFLED)
    shuffle_buffer: int = _no_effect(1000, _SHUFFLED)
    shuffle_start: int = _no_effect(1, _SHUFFLED)
    skip_batch_test: bool = _no_effect(False, "no memory trial precedes training.")
    use_allow_growth: bool = _no_effect(False, "GPU memory is always taken on demand.")
    vocab_file: str = _no_effect("", "the words come from the scorer.")
