"""The options of `speed`, besides those of `train`."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class SpeedOptions:
    """Measuring speed"""

    seconds: float = option(45.0, "About how long to measure for, besides start-up.", above=0)
    project_devices: int = option(8, "Project the run's time on up to this many such devices.", minimum=1, maximum=4096)
    link_gbps: float = option(
        10.0, "Gbit/s between those devices: 10 for plain Ethernet, about 100 for PCIe in one machine.", above=0
    )
    json: bool = option(False, "Print the figures and the verdict as JSON.")
    trace: bool = option(False, "Write a TensorFlow profiler trace of a few steps to --trace_dir.")
    trace_dir: str = option("speed-trace", "Folder for that trace.", path=True)
