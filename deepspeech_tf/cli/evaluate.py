"""`evaluate`: WER, CER and loss of a checkpoint."""

from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.cli.train import run_job
from deepspeech_tf.config.checkpoints import CheckpointOptions
from deepspeech_tf.config.data import DataOptions, TextOptions
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.inference import DecodingOptions, TestOptions
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.errors import UserError


def _evaluate(invocation: Invocation) -> None:
    if not invocation.given.get("test_files"):
        raise UserError("Name the clips to test on with --test_files, and the model with --checkpoint_dir.")
    run_job(invocation)


COMMAND = Command(
    "evaluate",
    "WER, CER and loss of a checkpoint on --test_files.",
    [
        CheckpointOptions, DataOptions, TestOptions, DecodingOptions,
        TextOptions, DeviceOptions, FeatureOptions, ModelOptions,
    ],
    _evaluate,
    unused=(
        "train_files", "dev_files", "metrics_files", "auto_input_dataset",
        "limit_train", "limit_dev", "reverse_train", "reverse_dev",
    ),
    takes_train_flags=True,
)  # fmt: skip
