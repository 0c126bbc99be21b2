"""The options of `doctor`."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option


@dataclass(frozen=True)
class DoctorOptions:
    """Doctor"""

    device: str = option(
        "",
        "What must be usable for exit code 0. auto: the GPU if there is one, else the CPU. "
        "Default: $DEEPSPEECH_TF_DEVICE, else auto.",
        choices=("auto", "gpu", "cpu"),
    )
    json: bool = option(False, "Print the verdict and the findings as JSON.")
    markdown: bool = option(False, "Print a report for a forum, with no user name, host name or secret.")
    trials: bool = option(True, "Run real work on each GPU and compare it with the CPU.")
    timeout: float = option(
        10.0, "Seconds without a sign of life after which the driver or TensorFlow counts as hung.", above=0
    )
