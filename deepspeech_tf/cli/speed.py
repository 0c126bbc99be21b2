"""`speed`: where a training step's time goes, and what to change."""

import dataclasses
import tempfile
from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.cli import train
from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.cluster import ClusterOptions
from deepspeech_tf.config.data import SELF_TRAINING_FLAGS
from deepspeech_tf.config.option import options_of
from deepspeech_tf.config.speed import SpeedOptions
from deepspeech_tf.errors import UserError


def _speed(invocation: Invocation) -> None:
    from deepspeech_tf.data import augment
    from deepspeech_tf.data.manifests.check import SKIPPED_FILE
    from deepspeech_tf.data.manifests.listing import read_listings
    from deepspeech_tf.data.manifests.split import with_auto_split

    config, options = invocation.config(), invocation.section(SpeedOptions)
    config = dataclasses.replace(config, data=dataclasses.replace(with_auto_split(config.data), test_files=()))
    if not config.data.train_files:
        raise UserError("Give `speed` the flags of your `train` command, --train_files among them.")
    if not config.data.skipped_clips_file:  # not in the temporary folder
        config = dataclasses.replace(config, data=dataclasses.replace(config.data, skipped_clips_file=SKIPPED_FILE))
    augment.check(config.augmentation, config.features)
    if "trace_dir" in invocation.given:
        options = dataclasses.replace(options, trace=invocation.given.get("trace", True))
    if options.trace:
        files.require_writable(options.trace_dir, "trace_dir", folder=True)
    listings = read_listings(config.data, config.text)

    from deepspeech_tf.tools.speed import measure, verdict
    from deepspeech_tf.training.choice import with_choice
    from deepspeech_tf.training.engine import Engine
    from deepspeech_tf.training.monitor import Advisor
    from deepspeech_tf.training.resume import initial_state

    engine = Engine()
    devices = engine.start(config.devices)
    config = with_choice(config, listings, devices, engine.on_gpu)
    with tempfile.TemporaryDirectory(prefix="deepspeech-tf-speed-") as folder:  # in place of the save folder
        setup = engine.prepare(config, listings, initial_state(config, listings), Path(folder))
        figures, gpu_samples = measure.measure(engine, options)
    advisor = Advisor(config.training, config.augmentation, config.data.feature_cache)
    render = verdict.to_json if options.json else verdict.to_text
    print(render(figures, verdict.judge(figures, gpu_samples, advisor, setup.spec.family)))


COMMAND = Command(
    "speed",
    "Measure where training's time goes, and name the flag that would help.\n"
    "It takes the flags of `train`, runs for about a minute, and writes no checkpoint.",
    [SpeedOptions, *train.COMMAND.sections],
    _speed,
    unused=[*(each.name for each in options_of(ClusterOptions)), *SELF_TRAINING_FLAGS],
)
