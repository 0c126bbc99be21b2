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

    config: str = option("", "YAML file of options, or a recipe's name. Typed flags override it.", path=True)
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
    feature_type: str = option(
        "mfcc",
        "mfcc: DeepSpeech's 26 coefficients. logmel: log mel bands. spectrogram: log(1 + magnitude) of every bin.",
        choices=("mfcc", "logmel", "spectrogram"),
    )
    n_mels: int = option(64, "Bands of logmel features.", minimum=8, maximum=256)
    feature_normalization: str = option(
        "none",
        "Scale each clip's features to mean 0 and deviation 1: each band by itself, or all together.",
        choices=("none", "band", "all"),
    )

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
    def feature_size(self) -> int:
        """The numbers in one frame."""
        return {"mfcc": 26, "logmel": self.n_mels, "spectrogram": self.window_samples // 2 + 1}[self.feature_type]

    @property
    def window_samples(self) -> int:
        return self.feature_win_len * self.audio_sample_rate // 1000

    @property
    def hop_samples(self) -> int:
        return self.feature_win_step * self.audio_sample_rate // 1000


@dataclass(frozen=True)
class ModelOptions:
    """Network (a checkpoint remembers these)"""

    model: str = option(
        "deepspeech1",
        "The network. Each brings its published sizes and features as defaults.",
        choices=("deepspeech1", "deepspeech2", "jasper", "quartznet"),
    )
    n_hidden: int = option(2048, "DeepSpeech 1 and 2: width of the hidden layers.", minimum=1, maximum=16384)
    layer_norm: bool = option(False, "DeepSpeech 1: normalise the output of each dense hidden layer.")
    relu_clip: float = option(20.0, "DeepSpeech 1 and 2: ceiling of the ReLUs.", above=0)
    rnn_type: str = option("lstm", "DeepSpeech 2: the kind of recurrent layer.", choices=("lstm", "gru"))
    rnn_layers: int = option(5, "DeepSpeech 2: recurrent layers.", minimum=1, maximum=32)
    bidirectional: bool = option(True, "DeepSpeech 2: read both ways. Otherwise look 19 frames ahead.")
    conv_channels: int = option(32, "DeepSpeech 2: channels of the two convolutions.", minimum=1, maximum=1024)
    blocks: int = option(10, "Jasper and QuartzNet: blocks, the B of BxR.", minimum=1, maximum=64)
    sub_blocks: int = option(5, "Jasper and QuartzNet: convolutions in a block, the R of BxR.", minimum=1, maximum=16)
    dense_residuals: bool = option(False, "Jasper and QuartzNet: connect each block to all earlier ones.")
    channels: int = option(
        0, "Jasper and QuartzNet: width of every layer. 0: as published, 256 to 1024.", minimum=0, maximum=8192
    )
    kernel_size: int = option(
        0, "Jasper and QuartzNet: frames that each convolution spans. 0: as published.", minimum=0, maximum=255
    )
    stride: int = option(2, "All but DeepSpeech 1: feature frames to one output frame.", minimum=1, maximum=8)

    def __post_init__(self) -> None:
        if self.kernel_size and self.kernel_size % 2 == 0:
            raise UserError(f"--kernel_size must be odd, to centre on its frame. Try {self.kernel_size + 1}.")

    @property
    def recurrent_kind(self) -> str:
        return self.rnn_type.upper() if self.model == "deepspeech2" else "LSTM"

    @property
    def output_stride(self) -> int:
        return 1 if self.model == "deepspeech1" else self.stride


@dataclass(frozen=True)
class DropoutOptions:
    """Dropout"""

    dropout_rate: float = option(
        0.05, "After each hidden layer. The published Jasper's upper layers get up to twice this.", minimum=0, below=1
    )
    dropout_rate2: float = option(-1.0, "DeepSpeech 1: after layer 2. Negative: --dropout_rate.", below=1)
    dropout_rate3: float = option(-1.0, "DeepSpeech 1: after layer 3. Negative: --dropout_rate.", below=1)
    dropout_rate6: float = option(-1.0, "DeepSpeech 1: after layer 5. Negative: --dropout_rate.", below=1)


@dataclass(frozen=True)
class OptimizerOptions:
    """Optimiser and schedule"""

    optimizer: str = option("adam", "The update rule.", choices=("adam", "adamw", "novograd", "muon"))
    learning_rate: float = option(
        0.001, "The highest rate. On resuming, a changed value beats the stored one.", above=0
    )
    force_initialize_learning_rate: bool = option(
        False, "Go back to --learning_rate even if it is unchanged, undoing any reductions."
    )
    beta1: float = option(0.9, "Decay of the mean gradient.", minimum=0, below=1)
    beta2: float = option(0.999, "Decay of the squared gradient.", minimum=0, below=1)
    epsilon: float = option(1e-8, "Keeps the division by the gradient's size finite.", above=0)
    weight_decay: float = option(0.01, "All but adam: pull of the weights towards zero, times the rate.", minimum=0)
    gradient_clip_norm: float = option(
        400.0, "Scale the gradient down to at most this global norm. 0: never.", minimum=0
    )
    warmup_epochs: float = option(0.0, "Raise the rate from zero over this many epochs of the run.", minimum=0)
    lr_schedule: str = option(
        "constant", "How the rate falls over the rest of the run.", choices=("constant", "cosine", "polynomial")
    )
    decay_power: float = option(2.0, "Power of the polynomial schedule. 1 is linear.", above=0)
    final_learning_rate: float = option(0.0, "Where the cosine or polynomial schedule ends.", minimum=0)


@dataclass(frozen=True)
class TrainingOptions:
    """Training"""

    epochs: int = option(75, "Epochs of this run. After a finished run, this many more.", minimum=0)
    train_hours: float = option(
        0.0, "Unless --epochs is given: as many as it takes to hear this many hours, from 20 to 150.", minimum=0
    )
    train_batch_size: int = option(
        1, "Clips in a training batch, on each device. auto: as many as fit in memory.", minimum=1, auto=True
    )
    train_batch_seconds: float = option(
        0.0, "Size batches by this many seconds of padded audio, not by clips. 0: by clips.", minimum=0
    )
    gradient_accumulation: int = option(1, "Batches whose gradients are summed for one update.", minimum=1)
    skip_batch_test: bool = option(False, "Do not rehearse the heaviest batch before the first step.")
    dev_batch_size: int = option(1, "Clips in a validation batch.", minimum=1)
    best_by: str = option("loss", "The dev figure that picks the best checkpoint.", choices=("loss", "wer", "cer"))
    average_best: int = option(
        1, "At the end, average the N best epochs. If it does better on dev, that is the best checkpoint.", minimum=1
    )
    early_stop: bool = option(False, "Stop after --es_epochs epochs without progress in the dev loss.")
    es_epochs: int = option(25, "Patience of --early_stop, in epochs.", minimum=1)
    es_min_delta: float = option(0.05, "Smallest fall in the dev loss that counts as progress.", minimum=0)
    reduce_lr_on_plateau: bool = option(
        False, "After --plateau_epochs epochs without progress, go back to the best model at a lower rate."
    )
    plateau_epochs: int = option(10, "Patience of --reduce_lr_on_plateau, in epochs.", minimum=1)
    plateau_reduction: float = option(0.1, "Factor on the rate at each plateau.", above=0, maximum=1)
    random_seed: int = option(4568, "Seed of the first weights, the shuffle, dropout and augmentation.", minimum=0)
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
        0, "Start the top N layers of the loaded model afresh, once. A block counts as one.", minimum=0
    )
    freeze_source_layers: int = option(0, "Do not train the lowest N layers.", minimum=0)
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
    gpus: str = option("", "The GPUs to use, counted from 0 among the visible ones, as in 0,2. Default: all.")
    cpu_replicas: int = option(1, "Train on this many logical CPU devices, as on so many GPUs.", minimum=1, maximum=64)
    memory_limit_gb: float = option(0.0, "Fit batches into this many GiB on each device. 0: all there is.", minimum=0)
    automatic_mixed_precision: bool = option(False, "Compute in float16 or bfloat16, whichever suits the device.")
    precision: str = option(
        "", "Compute in this, whether or not it suits the device.", choices=("float32", "float16", "bfloat16")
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
_LM_OPTIMIZER = "it belongs to `tune`, which replaces DeepSpeech's lm_optimizer.py."


@dataclass(frozen=True)
class InheritedOptions:
    """Accepted from DeepSpeech and Coqui STT, with no effect here"""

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
    use_allow_growth: bool = _no_effect(False, "GPU memory is always taken on demand.")
    vocab_file: str = _no_effect("", "the words come from the scorer.")
