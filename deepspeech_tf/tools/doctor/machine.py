"""Everything the probes saw of one machine."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from deepspeech_tf.tools.doctor.child import PATIENCE_S
from deepspeech_tf.tools.doctor.probes import cuda, host, libraries, nvml


@dataclass(frozen=True)
class Machine:
    host: host.Host
    cuda: cuda.Cuda
    nvml: nvml.Nvml
    build: libraries.Build
    libraries: libraries.Libraries  # empty unless CUDA offers a card

    @property
    def gpu_present(self) -> bool:
        """An NVIDIA GPU exists, or may well: containers and WSL2 hide the PCI bus, so any sign counts."""
        seen = self.host
        libcuda = self.cuda.path or (self.cuda.load_error and not self.cuda.missing)
        return bool(
            seen.pci_cards
            or seen.module_version
            or seen.windows_driver
            or any(node.startswith("/dev/nvidia") for node in seen.nodes)
            or libcuda
            or (self.cuda.failure and self.cuda.failure.stage != "starting")
            or self.nvml.loaded
        )

    @property
    def driver_version(self) -> str:
        return self.nvml.driver_version or self.host.module_version or self.cuda.driver_version


def examine(patience_s: float = PATIENCE_S, with_nccl: bool = False) -> Machine:
    """Probe all that can be probed without importing TensorFlow."""
    installed = libraries.read_build()
    driver, management, loaded = cuda.Cuda(), nvml.Nvml(), libraries.Libraries()
    if sys.platform == "linux":
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(nvml.probe, patience_s)
            driver = cuda.probe(patience_s)
            if driver.cards and installed.folder and installed.with_cuda:
                loaded = libraries.probe(installed, patience_s, with_nccl=with_nccl or len(driver.cards) > 1)
            management = pending.result()
    # Read last: starting the driver can load its modules and create its device files.
    return Machine(host.probe(), driver, management, installed, loaded)
