"""Options of the devices, and what --gpus means."""

import os
from dataclasses import dataclass

from deepspeech_tf.config.option import option, options_by_name
from deepspeech_tf.errors import UserError

DEVICE_VARIABLE = "DEEPSPEECH_TF_DEVICE"


@dataclass(frozen=True)
class DeviceOptions:
    """Devices"""

    device: str = option(
        "",
        "auto: a GPU if one is usable. gpu: stop if none is. Default: $DEEPSPEECH_TF_DEVICE, else auto.",
        choices=("auto", "gpu", "cpu"),
    )
    train_cudnn: bool = option(
        False, "Insist on cuDNN: stop if an NVIDIA GPU is present but unusable, and warn if there is none."
    )
    gpus: str = option(
        "", "The GPUs to use, counted from 0 among the visible ones, as in 0,2. Default: all.", joined_by=","
    )
    cpu_replicas: int = option(1, "Train on this many logical CPU devices, as on so many GPUs.", minimum=1, maximum=64)
    memory_limit_gb: float = option(0.0, "Fit batches into this many GiB on each device. 0: all there is.", minimum=0)
    automatic_mixed_precision: bool = option(False, "Compute in float16 or bfloat16, whichever suits the device.")
    precision: str = option(
        "",
        "Compute in this, whether or not it suits the device. int8 is for training on an encoder's frozen layers.",
        choices=("float32", "float16", "bfloat16", "int8"),
    )
    inter_op_parallelism_threads: int = option(0, "Operations run at once. 0: automatic.", minimum=0)
    intra_op_parallelism_threads: int = option(0, "Threads within an operation. 0: automatic.", minimum=0)
    log_placement: bool = option(False, "Log the device of every operation.")

    @property
    def wanted(self) -> str:
        """--device, or the machine's own default for it."""
        device = options_by_name([DeviceOptions])["device"]
        return self.device or device.checked(os.environ.get(DEVICE_VARIABLE) or "auto", DEVICE_VARIABLE)


def choose_gpus(typed: str, visible: int) -> list[int]:
    """--gpus as CUDA's indices."""
    if typed.lower() in ("", "all"):
        return list(range(visible))
    words = typed.replace(",", " ").split()
    if not words or not all(word.isdecimal() for word in words) or len(set(map(int, words))) < len(words):
        raise UserError(f'--gpus takes different card numbers, as in 0,2, not "{typed}".')
    if max(map(int, words)) >= visible:
        there = "only card 0 is" if visible == 1 else f"only cards 0 to {visible - 1} are"
        raise UserError(f"--gpus {typed}: {there} visible. It names cards, not how many. Leave it out to use all.")
    return sorted(map(int, words))  # TensorFlow numbers them in that order
