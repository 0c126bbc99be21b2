"""`train`: train, then test, then export."""

from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.load import Config


def run_job(invocation: Invocation) -> None:
    from deepspeech_tf import preflight

    config, listings = preflight.check(invocation.config())
    from deepspeech_tf import job

    job.run(config, listings, show=lambda result: print(result, flush=True))


COMMAND = Command(
    "train",
    "Train, then test, then export: whichever the flags ask for.\n"
    "After an interruption, the same command finishes the run.",
    list(Config.sections().values())[1:],
    run_job,
)
