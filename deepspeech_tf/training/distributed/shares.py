"""Each local worker's share of this machine."""

import os
from pathlib import Path

from deepspeech_tf.config.devices import DeviceOptions, choose_gpus
from deepspeech_tf.console import count, log
from deepspeech_tf.errors import UserError
from deepspeech_tf.tools.doctor.probes import cuda


def cards_for(options: DeviceOptions, workers: int) -> list[str]:
    """Each one's CUDA_VISIBLE_DEVICES, or nothing if they will find no GPU."""
    cards = [] if options.wanted == "cpu" else cuda.listed_by_tensorflow(cuda.probe().cards)
    if not cards:
        return []
    typed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [typed.split(",")[card.index].strip() if typed else str(card.index) for card in cards]
    chosen = [names[number] for number in choose_gpus(options.gpus, len(cards))]
    each, left_over = divmod(len(chosen), workers)
    if left_over:
        raise UserError(
            f"{count(len(chosen), 'GPU')} cannot be shared equally by --local_workers {workers}. Choose the cards "
            "with --gpus, or pass --device cpu. One process uses all of a machine's GPUs without --local_workers."
        )
    return [",".join(chosen[start : start + each]) for start in range(0, len(chosen), each)]


def cores_for(workers: int) -> list[list[int]]:
    """Equal shares, since the slowest sets the pace. The threads of one physical core stay together."""
    cores = sorted(os.sched_getaffinity(0), key=lambda core: (_first_sibling(core), core))
    each = len(cores) // workers
    if not each:
        log.warning(
            "%s share %s, so this is no faster than fewer.", count(workers, "worker"), count(len(cores), "core")
        )
        return [cores] * workers
    return [cores[number * each : (number + 1) * each] for number in range(workers)]


def _first_sibling(core: int) -> int:
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return core
