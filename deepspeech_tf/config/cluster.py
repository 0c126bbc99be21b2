"""The options of training in several processes."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option
from deepspeech_tf.errors import UserError

SYNCHRONOUS, ASYNCHRONOUS, ALONE = "multi_worker", "parameter_server", "alone"


@dataclass(frozen=True)
class ClusterOptions:
    """Several machines"""

    strategy: str = option(
        "",
        "Train with the processes that TF_CONFIG or Slurm names. multi_worker: in step, by all-reduce. "
        "parameter_server: each at its own pace. alone: ignore them.",
        choices=(SYNCHRONOUS, ASYNCHRONOUS, ALONE),
    )
    local_workers: int = option(
        0, "Start and watch this many workers on this machine. Implies --strategy multi_worker.", minimum=0, maximum=256
    )
    parameter_servers: int = option(1, "Parameter servers, under Slurm or --local_workers.", minimum=1, maximum=64)
    cluster_port: int = option(
        0, "Under Slurm, the port of each node's first task. 0: derived from the job's id.", minimum=0, maximum=65000
    )
    join_timeout: float = option(300.0, "Seconds to wait for every process to join, and to connect.", above=0)
    worker_timeout: float = option(30.0, "Seconds of silence after which a process counts as frozen.", minimum=1)
    horovod: bool = option(False, "Not supported: --strategy takes its place.")

    def __post_init__(self) -> None:
        if self.horovod:
            raise UserError(
                "--horovod is not needed: leave it out, with horovodrun. All of a machine's GPUs are used by default. "
                "For several machines, run the same command on each with --strategy multi_worker; see docs/cluster.md."
            )
        if self.local_workers and self.strategy == ALONE:
            raise UserError("--strategy alone and --local_workers contradict each other. Pass one of them.")

    @property
    def wanted(self) -> str:
        """The strategy, or "" for one process."""
        if self.strategy == ALONE:
            return ""
        return self.strategy or (SYNCHRONOUS if self.local_workers else "")
