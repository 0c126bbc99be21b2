"""Options of the clips, their transcripts and their features."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option
from deepspeech_tf.errors import UserError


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
