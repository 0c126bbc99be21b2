"""What each --model brings: its defaults, the options that it heeds, and its name in words."""

from typing import Any

from deepspeech_tf.config.schema import ModelOptions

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
