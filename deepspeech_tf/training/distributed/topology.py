"""Who takes part in a run, from TF_CONFIG or from Slurm's variables."""

import ipaddress
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deepspeech_tf.config.cluster import ASYNCHRONOUS, SYNCHRONOUS, ClusterOptions
from deepspeech_tf.errors import UserError

LOOPBACK = "127.0.0.1"
_JOBS = ("chief", "worker", "ps")
_EXAMPLE = '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'
_MOST_TASKS = 4096
_ADDRESS = re.compile(r"([A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\]):([0-9]{1,5})")


@dataclass(frozen=True)
class Task:
    job: str
    index: int
    host: str
    port: int

    @property
    def name(self) -> str:
        names = {"chief": "the chief", "worker": f"worker {self.index}", "ps": f"parameter server {self.index}"}
        return names[self.job]

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"


@dataclass(frozen=True)
class Topology:
    strategy: str
    tasks: tuple[Task, ...]  # the chief comes first, then the workers, in TensorFlow's order
    me: Task

    @property
    def chief(self) -> Task:
        return self.tasks[0]

    @property
    def workers(self) -> list[Task]:
        """The tasks that compute gradients."""
        return [task for task in self.tasks if task.job == "worker" or self.strategy == SYNCHRONOUS]

    @property
    def on_loopback(self) -> bool:
        return self.me.host == LOOPBACK

    @property
    def addresses(self) -> dict[str, list[str]]:
        return {job: [task.address for task in tasks] for job, tasks in itertools.groupby(self.tasks, lambda t: t.job)}


def roles(strategy: str, tasks: int, servers: int) -> list[str]:
    """The job of each task, in the order of their ranks."""
    if strategy == SYNCHRONOUS:
        return ["worker"] * tasks
    return ["chief", *["ps"] * servers, *["worker"] * (tasks - servers - 1)]


def tf_config(jobs: Sequence[str], addresses: Sequence[str], rank: int) -> dict[str, Any]:
    cluster: dict[str, list[str]] = {}
    for job, address in zip(jobs, addresses, strict=True):
        cluster.setdefault(job, []).append(address)
    return {"cluster": cluster, "task": {"type": jobs[rank], "index": jobs[:rank].count(jobs[rank])}}


def find(options: ClusterOptions, variables: Mapping[str, str]) -> Topology:
    if variables.get("TF_CONFIG", "").strip():
        return _checked(options.wanted, _parsed(variables["TF_CONFIG"]))
    if "SLURM_STEP_NODELIST" in variables:
        return _checked(options.wanted, _from_slurm(options, variables))
    advice = "Set TF_CONFIG"
    if "SLURM_JOB_ID" in variables:
        advice = "This is a Slurm job, so start the command with srun. Otherwise set TF_CONFIG"
    raise UserError(
        f"--strategy {options.wanted} needs to know the other processes. {advice}, as in '{_EXAMPLE}', "
        "or pass --local_workers 2 to start them all on this machine."
    )


def _in_slurm_shell(variables: Mapping[str, str]) -> bool:
    """Under `srun --ntasks 4 --pty bash` Slurm counts four tasks, but what is typed there runs only once."""
    if "SLURM_PTY_PORT" not in variables or variables.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    # The tasks of an srun that is typed in that shell inherit its variables, but have no terminal.
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def siblings(variables: Mapping[str, str]) -> str:
    """The evidence that this command was started as one of several, or "" if there is none."""
    if variables.get("TF_CONFIG", "").strip():
        cluster = _parsed(variables["TF_CONFIG"]).get("cluster")
        tasks = (
            sum(len(each) for each in cluster.values() if isinstance(each, list)) if isinstance(cluster, dict) else 0
        )
        if tasks > 1:
            return f"TF_CONFIG names {tasks} processes"
    starters = {"SLURM_STEP_NUM_TASKS": "Slurm", "HOROVOD_SIZE": "Horovod", "OMPI_COMM_WORLD_SIZE": "MPI"}
    if _in_slurm_shell(variables):
        del starters["SLURM_STEP_NUM_TASKS"]
    for name, starter in starters.items():
        if re.fullmatch("[0-9]{1,9}", value := variables.get(name, "")) and int(value) > 1:
            return f"{starter} has started this command {value} times ({name})"
    return ""


def _wrong(problem: str) -> UserError:
    return UserError(f"TF_CONFIG {problem}. It should look like '{_EXAMPLE}'.")


def _parsed(text: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _wrong(f"is not JSON ({error}). Put single quotes around it, and double ones inside") from None
    if not isinstance(config, dict):
        raise _wrong("is not a JSON object")
    return config


def _checked(strategy: str, config: Mapping[str, Any]) -> Topology:
    cluster, task = config.get("cluster"), config.get("task")
    if not (isinstance(cluster, dict) and isinstance(task, dict)):
        raise _wrong('needs a "cluster" and a "task"')
    for job, addresses in cluster.items():
        if job not in _JOBS:
            raise _wrong(f"has the job {json.dumps(job)}, and there are only {', '.join(_JOBS)}")
        if not isinstance(addresses, list):
            raise _wrong(f'needs a list of addresses for "{job}"')
    tasks = [_task(job, index, address) for job in _JOBS for index, address in enumerate(cluster.get(job, ()))]
    _check_roles(strategy, [each.job for each in tasks])
    local = [each for each in tasks if _is_loopback(each.host)]
    if len(local) == len(tasks):
        tasks = [Task(each.job, each.index, LOOPBACK, each.port) for each in tasks]
    elif local:
        raise UserError(f"TF_CONFIG: other machines cannot reach {local[0]}. Give every task its machine's name.")
    for address, same in itertools.groupby(sorted(each.address for each in tasks)):
        if len(list(same)) > 1:
            raise UserError(f"TF_CONFIG gives {address} to two tasks. Give each a port of its own.")
    wanted = task.get("type"), str(task.get("index", 0))
    me = next((each for each in tasks if (each.job, str(each.index)) == wanted), None)
    if me is None:
        raise _wrong(f"has the task {json.dumps(task)}, which is not in its cluster. Indices count from 0")
    return Topology(strategy, tuple(tasks), me)


def _task(job: str, index: int, address: object) -> Task:
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if not match or not 0 < int(match[2]) < 2**16:
        raise _wrong(f"has the address {json.dumps(address)}, which is not HOST:PORT")
    return Task(job, index, match[1], int(match[2]))


def _check_roles(strategy: str, jobs: list[str]) -> None:
    if not jobs or jobs.count("chief") > 1:
        raise _wrong("needs some tasks, and at most one chief")
    if strategy == SYNCHRONOUS and "ps" in jobs:
        raise UserError(f'TF_CONFIG has "ps" tasks. Leave them out, or pass --strategy {ASYNCHRONOUS}.')
    if strategy == ASYNCHRONOUS and (missing := [f'"{job}"' for job in _JOBS if job not in jobs]):
        raise UserError(
            f'--strategy {ASYNCHRONOUS} needs a "chief", a "worker" and a "ps" in TF_CONFIG\'s cluster, which has no '
            f"{' or '.join(missing)}. Add that, or pass --strategy {SYNCHRONOUS}."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _from_slurm(options: ClusterOptions, variables: Mapping[str, str]) -> dict[str, Any]:
    """Tasks are counted node by node, whichever way Slurm has dealt them out."""

    def read(name: str, parse: Any) -> Any:
        try:
            return parse(variables[name])
        except (KeyError, ValueError):
            state = f'is "{variables[name]}", which cannot be read' if name in variables else "is not set"
            raise UserError(f"Slurm's {name} {state}. Start the command with srun, or set TF_CONFIG.") from None

    hosts, counts = read("SLURM_STEP_NODELIST", expand_hosts), read("SLURM_STEP_TASKS_PER_NODE", _expand_counts)
    node, place = read("SLURM_NODEID", int), read("SLURM_LOCALID", int)
    if len(hosts) != len(counts) or not (0 <= node < len(hosts) and 0 <= place < counts[node]):
        raise UserError(
            f"Slurm's variables contradict each other: {len(hosts)} nodes, with {counts} tasks, of which this is "
            f"number {place} on node {node}. Start the command with srun, or set TF_CONFIG."
        )
    if options.wanted == ASYNCHRONOUS and sum(counts) < (fewest := options.parameter_servers + 2):
        raise UserError(
            f"--strategy {ASYNCHRONOUS} needs at least {fewest} tasks: the chief, --parameter_servers "
            f"{options.parameter_servers} and a worker. Slurm has started {sum(counts)}; raise --ntasks."
        )
    # Below the ports that Linux hands out, and apart from those of the last few hundred jobs.
    port = options.cluster_port or 10000 + read("SLURM_JOB_ID", int) % 600 * 32
    hosts = hosts if len(hosts) > 1 else [LOOPBACK]
    addresses = [f"{host}:{port + n}" for host, tasks in zip(hosts, counts, strict=True) for n in range(tasks)]
    jobs = roles(options.wanted, len(addresses), options.parameter_servers)
    return tf_config(jobs, addresses, sum(counts[:node]) + place)


def expand_hosts(text: str) -> list[str]:
    """Slurm's "a[01-02,7],b" -> a01, a02, a7, b. Raises ValueError."""
    name = r"(?:[A-Za-z0-9_.-]|\[[0-9,-]+\])+"
    if not re.fullmatch(f"{name}(?:,{name})*", text):
        raise ValueError(text)
    hosts: list[str] = []
    for pattern in re.findall(name, text):
        pieces = re.split(r"\[(.*?)\]", pattern)
        choices = [_bounded(_numbers(piece)) if odd % 2 else [piece] for odd, piece in enumerate(pieces)]
        hosts = _bounded(itertools.chain(hosts, map("".join, itertools.product(*choices))))
    return hosts


def _numbers(ranges: str) -> Iterator[str]:
    for each in ranges.split(","):
        first, dash, last = each.partition("-")
        numbers = range(int(first), int(last if dash else first) + 1)
        if not numbers:
            raise ValueError(each)
        yield from (str(number).zfill(len(first)) for number in numbers)


def _expand_counts(text: str) -> list[int]:
    """Slurm's "2(x3),1" -> 2, 2, 2, 1."""
    counts: list[int] = []
    for each in text.split(","):
        if not (match := re.fullmatch(r"([1-9][0-9]{0,2})(?:\(x([1-9][0-9]{0,3})\))?", each)):
            raise ValueError(each)
        counts = _bounded(iter(counts + [int(match[1])] * int(match[2] or 1)))
    return counts


def _bounded(items: Iterator[Any]) -> list[Any]:
    taken = list(itertools.islice(items, _MOST_TASKS + 1))
    if len(taken) > _MOST_TASKS:
        raise ValueError("too many")
    return taken
