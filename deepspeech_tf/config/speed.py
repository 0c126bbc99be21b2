"""The options of `speed`, besides those of `train`."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class SpeedOptions:
    """Measuring speed"""

    seconds: float = option(45.0, "About how long to measure for, besides start-up.", above=0)
    json: bool = option(False, "Print the figures and the verdict as JSON.")
    trace: bool = option(False, "Write a TensorFlow profiler trace of a few steps to --trace_dir.")
    trace_dir: str = option("speed-trace", "Folder for that trace.", path=True)
