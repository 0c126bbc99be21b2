"""How long the measured run would take on more devices, with the same batch on each."""

import math
from typing import NamedTuple

from deepspeech_tf.tools.speed.figures import Projection


class Measured(NamedTuple):
    replicas: int
    updates: int  # in an epoch
    train_seconds: float  # of an epoch
    validation_seconds: float
    epochs: int
    gradient_bytes: int


def project(measured: Measured, most_devices: int, link_gbps: float) -> tuple[Projection, ...]:
    """For 2, 4, 8... devices. Each update ends in a ring all-reduce that overlaps nothing, and input keeps up."""
    update_s = measured.train_seconds / measured.updates
    sizes = {min(2**power, most_devices) for power in range(1, most_devices.bit_length() + 1)}

    def ring_s(devices: int) -> float:
        return 2 * (devices - 1) / devices * measured.gradient_bytes * 8 / (link_gbps * 1e9)

    projections = []
    for devices in sorted(size for size in sizes if size > measured.replicas):
        updates = math.ceil(measured.updates * measured.replicas / devices)
        train_s = updates * (update_s + ring_s(devices) - ring_s(measured.replicas))
        efficiency = measured.train_seconds * measured.replicas / (train_s * devices)
        run_s = measured.epochs * (train_s + measured.validation_seconds)
        projections.append(Projection(devices, link_gbps, run_s, efficiency))
    return tuple(projections)
