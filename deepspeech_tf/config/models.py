"""Options of the network, and what each --model brings: its defaults, the options it heeds, its name in words."""

from dataclasses import dataclass
from typing import Any

from deepspeech_tf.config.option import option
from deepspeech_tf.errors import UserError

_TEN_MS = {"feature_win_len": 20, "feature_win_step": 10}
_LOG_MEL = {**_TEN_MS, "feature_type": "logmel", "feature_normalization": "band"}

# Where the published network differs from the options' own defaults.
DEFAULTS: dict[str, dict[str, Any]] = {
    "deepspeech1": {},
    "deepspeech2": {
        **_TEN_MS,
        "feature_type": "spectrogram",
        "feature_normalization": "all",
        "n_hidden": 1024,
        "dropout_rate": 0.0,
    },
    "jasper": {**_LOG_MEL, "dropout_rate": 0.2},
    "quartznet": {**_LOG_MEL, "blocks": 15, "dropout_rate": 0.0},
}

_OF_BLOCKS = ("blocks", "sub_blocks", "dense_residuals", "channels", "kernel_size", "stride")
OWN_OPTIONS = {
    "deepspeech1": ("n_hidden", "layer_norm", "relu_clip", "dropout_rate2", "dropout_rate3", "dropout_rate6"),
    "deepspeech2": ("n_hidden", "relu_clip", "rnn_type", "rnn_layers", "bidirectional", "conv_channels", "stride"),
    "jasper": _OF_BLOCKS,
    "quartznet": _OF_BLOCKS,
}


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


def describe_network(options: ModelOptions) -> str:
    if options.model == "deepspeech1":
        return f"DeepSpeech, width {options.n_hidden}{' with layer norm' * options.layer_norm}"
    if options.model == "deepspeech2":
        ways = "two-directional" if options.bidirectional else "one-directional"
        return f"DeepSpeech 2, {options.rnn_layers} x {ways} {options.rnn_type.upper()} of width {options.n_hidden}"
    name = {"jasper": "Jasper", "quartznet": "QuartzNet"}[options.model]
    width = f", width {options.channels}" if options.channels else ""
    return f"{name} {options.blocks}x{options.sub_blocks}{' with dense residuals' * options.dense_residuals}{width}"


def size_flag(options: ModelOptions) -> str:
    """The flag that makes this network smaller."""
    return "--n_hidden" if "n_hidden" in OWN_OPTIONS[options.model] else "--channels"


def is_recurrent(options: ModelOptions) -> bool:
    return options.model in ("deepspeech1", "deepspeech2")
