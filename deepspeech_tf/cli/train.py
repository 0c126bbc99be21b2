"""`train`: train, then test, then export."""

from deepspeech_tf.cli.run import Command, Invocation, show_result
from deepspeech_tf.config.general import GeneralOptions
from deepspeech_tf.config.load import Config


def run_job(invocation: Invocation) -> int:
    from deepspeech_tf import preflight, self_training
    from deepspeech_tf.training.distributed import launch

    config = invocation.config()
    self_training.check_options(config)
    if launch.is_for_several(config):
        return launch.run(config, show_result)
    config, listings = preflight.check(config)
    self_training.run(config, listings, show_result)
    return 0


COMMAND = Command(
    "train",
    "Train, then test, then export: whichever the flags ask for.\n"
    "After an interruption, the same command finishes the run.",
    [section for section in Config.sections().values() if section is not GeneralOptions],  # those come last
    run_job,
)
