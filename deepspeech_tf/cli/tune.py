"""`tune`: search training options, or a scorer's weights, on the dev set."""

from deepspeech_tf.cli import train
from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.checkpoints import CheckpointOptions
from deepspeech_tf.config.data import DataOptions, TextOptions
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.general import GeneralOptions
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.inherited import InheritedOptions
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.config.option import options_by_name
from deepspeech_tf.config.tune import TuneOptions
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError

_FOR_WEIGHTS_ONLY = ("lm_alpha_max", "lm_beta_min", "lm_beta_max")
# Tuning a scorer uses a checkpoint as `evaluate` does, so that the other options of `train` do nothing.
_FOR_WEIGHTS = {
    *options_by_name([TuneOptions, GeneralOptions, CheckpointOptions, DataOptions]),
    *options_by_name([TextOptions, FeatureOptions, ModelOptions]),
    *options_by_name([DecodingOptions, DeviceOptions]),
    "dev_batch_size",
    "test_batch_size",
} - {"algorithm", "train_files", "metrics_files", "limit_train", "reverse_train", "scorer_text", "greedy", "hot_words"}


def _warn_unused(names: list[str], when: str) -> None:
    if names:
        log.warning("No effect %s: %s.", when, ", ".join(f"--{name}" for name in names))


def _tune(invocation: Invocation) -> None:
    from deepspeech_tf.decoding.run import kept_scorer

    options, given = invocation.section(TuneOptions), invocation.given
    if options.search_space:
        from deepspeech_tf.tools.tuning.search import search

        _warn_unused([name for name in _FOR_WEIGHTS_ONLY if name in given], "with --search_space")
        own = options_by_name([TuneOptions])
        print(search({name: value for name, value in given.items() if name not in own}, options))
    elif given.get("scorer_path") or kept_scorer(invocation.config()):
        from deepspeech_tf.tools.tuning.scorer import tune_scorer

        known = options_by_name(COMMAND.all_sections)
        unused = [name for name, value in given.items() if name not in _FOR_WEIGHTS and value != known[name].default]
        _warn_unused(unused, "without --search_space, since only the scorer is tuned")
        print(tune_scorer(invocation.config(), options))
    else:
        raise UserError(
            "Say what to tune. For training options, add --search_space FILE to the flags of `train`. "
            "For a scorer's weights, give --checkpoint_dir, --dev_files and, unless the run has its own, --scorer_path."
        )


COMMAND = Command(
    "tune",
    "Find the best training options, or a scorer's weights, on --dev_files.\n"
    "With --search_space it takes the flags of `train`, and runs its trials in --checkpoint_dir.\n"
    "Without, it tunes --scorer_path, or the own scorer of the run in --checkpoint_dir, and stores the weights.",
    [TuneOptions, *(section for section in train.COMMAND.sections if section is not InheritedOptions)],
    _tune,
    takes_train_flags=True,
)
