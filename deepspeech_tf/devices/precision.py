"""Which number format the network computes in. Weights, the loss and checkpoints are always float32."""

from collections.abc import Sequence
from typing import NamedTuple

from deepspeech_tf import console
from deepspeech_tf.config.devices import DeviceOptions

_TENSOR_CORES, _BFLOAT16_CORES = (7, 0), (8, 0)  # compute capabilities: V100 and RTX 20; A100 and RTX 30


class Hardware(NamedTuple):
    capabilities: Sequence[tuple[int, int]]  # of the GPUs in use; empty on a CPU
    cpu_has_bfloat16: bool

    def speeds_up(self, precision: str) -> bool:
        if not self.capabilities:
            return precision == "bfloat16" and self.cpu_has_bfloat16
        return min(self.capabilities) >= (_BFLOAT16_CORES if precision == "bfloat16" else _TENSOR_CORES)


def choose_precision(options: DeviceOptions, hardware: Hardware, recurrent: bool) -> tuple[str, str]:
    """The precision, and a warning if it is not what the user hopes for."""
    lacks = "This CPU has no fast arithmetic"
    if hardware.capabilities:
        lacks = "A GPU of compute capability {}.{} has no tensor cores".format(*min(hardware.capabilities))
    if options.precision == "int8":  # which only the cache of an encoder's outputs heeds
        return (
            "float32",
            "--precision int8 encodes on the CPU, and a GPU would be faster." if hardware.capabilities else "",
        )
    # Of the 16-bit types, TensorFlow is known to hand only float16 to cuDNN's recurrent layers.
    off_cudnn = recurrent and bool(hardware.capabilities)
    if options.precision == "bfloat16" and off_cudnn and hardware.speeds_up("float16"):
        return "float16", "--precision bfloat16 does not reach cuDNN's recurrent layers, so float16 is used."
    if options.precision:
        slow = options.precision != "float32" and not hardware.speeds_up(options.precision)
        return options.precision, f"{lacks} for {options.precision}, so float32 would be faster." if slow else ""
    if not options.automatic_mixed_precision:
        return "float32", ""
    for precision in ("float16",) if off_cudnn else ("bfloat16", "float16"):
        if hardware.speeds_up(precision):
            return precision, ""
    if console.is_recipe_flag("automatic_mixed_precision"):
        return "float32", ""
    cards = " (GTX 10 cards have none)" if hardware.capabilities else " for 16-bit numbers"
    return "float32", f"--automatic_mixed_precision cannot help here, so this runs in float32. {lacks}{cards}."
