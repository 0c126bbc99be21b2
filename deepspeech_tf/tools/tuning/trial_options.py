"""Which options of `train` reach a trial, which may be searched, and how they are written down."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from deepspeech_tf.config.cluster import ClusterOptions
from deepspeech_tf.config.data import SELF_TRAINING_FLAGS
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.config.general import GeneralOptions
from deepspeech_tf.config.inference import DecodingOptions, TestOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import AUTO, Option, options_by_name
from deepspeech_tf.config.yaml_file import FORMAT_VERSION
from deepspeech_tf.console import log
from deepspeech_tf.data import augment
from deepspeech_tf.errors import UserError

# Those of one run's folders, which neither another trial nor the final training may write to.
FOLDERS = {"checkpoint_dir", "save_checkpoint_dir", "summary_dir", "skipped_clips_file"}
_DECODING = set(options_by_name([DecodingOptions]))
# A trial only trains and validates. --metrics_files often are the test set.
_AFTER_TRAINING = {
    *options_by_name([TestOptions, ExportOptions]),
    *SELF_TRAINING_FLAGS,
    "test_files",
    "limit_test",
    "reverse_test",
    "metrics_files",
    "load_evaluate",
    *_DECODING,
}
_EVALUATION = {
    "dev_files",
    "limit_dev",
    "reverse_dev",
    "auto_input_dataset",
    "best_by",
    "normalize_text",
    "keep_characters",
    "merge_characters",
}
_HOUSEKEEPING = {
    *options_by_name([GeneralOptions, ClusterOptions]),
    "feature_cache",
    "checkpoint_secs",
    "max_to_keep",
    "time_phases_every",
    "log_placement",
    "device",
    "train_cudnn",
    "gpus",
    "inter_op_parallelism_threads",
    "intra_op_parallelism_threads",
    *FOLDERS,
}


def why_not_searchable(option: Option) -> str:
    if option.no_effect:
        return f"it has no effect, as {option.help}"
    if option.name in _DECODING:
        return "trials are decoded greedily. For lm_alpha and lm_beta, run tune with --scorer_path and no search space."
    if option.name in _EVALUATION:
        return "every trial must be judged alike. Give it as a flag."
    if option.name in _AFTER_TRAINING | _HOUSEKEEPING:
        return "it does not change what a trial learns. Give it as a flag."
    return ""


def deciding(base: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a trial's result depends on."""
    return plain({name: value for name, value in base.items() if name not in _AFTER_TRAINING | _HOUSEKEEPING})


def for_trial(options: Mapping[str, Any], folder: Path, shared_cache: Path) -> dict[str, Any]:
    return {
        **{name: value for name, value in options.items() if name not in _AFTER_TRAINING},
        "feature_cache": options.get("feature_cache") or str(shared_cache),
        "save_checkpoint_dir": str(folder),
        "summary_dir": str(folder / "summaries"),
        "max_to_keep": 1,
        "greedy": True,  # so that it builds no scorer
        "log_level": min(1, options.get("log_level", 1)),
    }


def fault(options: Mapping[str, Any]) -> str:
    """Why `train` would refuse these options together, or ""."""
    log.disabled = True  # the checks also give notices, which are for the trial itself to give
    try:
        config = Config.from_checked(options)
        augment.check(config.augmentation, config.features)
    except UserError as error:
        return str(error)
    finally:
        log.disabled = False
    return ""


def plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """As YAML and JSON hold them, with paths that are right from any folder."""
    known = options_by_name(Config.sections().values())

    def item(name: str, value: Any) -> Any:
        if known[name].auto and value == AUTO:
            return "auto"
        return os.path.abspath(value) if known[name].path and value else value

    return {
        name: [item(name, part) for part in value] if known[name].kind is tuple else item(name, value)
        for name, value in options.items()
    }


def to_yaml(options: Mapping[str, Any]) -> str:
    """Only what was set: a default written out would contradict the sizes that a source model brings."""
    return yaml.safe_dump({"format_version": FORMAT_VERSION, **plain(options)}, sort_keys=False, allow_unicode=True)
