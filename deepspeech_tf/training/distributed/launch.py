"""The entry point of each process in a distributed run: join the others, train, and exit together."""

import dataclasses
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from deepspeech_tf import files, preflight
from deepspeech_tf.config.cluster import ALONE, ASYNCHRONOUS, SYNCHRONOUS, ClusterOptions
from deepspeech_tf.config.inference import TestOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import options_of
from deepspeech_tf.console import count, log
from deepspeech_tf.data.manifests.split import with_auto_split
from deepspeech_tf.errors import Interrupted, UserError, explain_os_error
from deepspeech_tf.training.distributed import agreement, supervisor, topology
from deepspeech_tf.training.distributed.channel import RESUMES, Channel

Show = Callable[[str], None]

_PEER_FAILURE_WAIT_S = 4.0


def is_for_several(config: Config) -> bool:
    """Raises if this is one of several commands that would each train a model of its own."""
    options, trains = config.cluster, config.data.train_files or config.data.auto_input_dataset
    if supervisor.is_supervised():
        return True
    others = topology.siblings(os.environ) if trains and options.strategy != ALONE else ""
    if others and options.local_workers:
        raise UserError(f"{others}, and --local_workers would start more for each. Leave it out, and pass --strategy.")
    if others and not options.wanted:
        raise UserError(
            f"{others}, and without --strategy each would train a model of its own. Pass --strategy {SYNCHRONOUS} or "
            f"{ASYNCHRONOUS} to train one together (with srun or TF_CONFIG), or --strategy {ALONE} if you mean that."
        )
    _warn_of_unused_flags(options, bool(trains), bool(config.training.time_phases_every))
    return bool(trains and options.wanted)


def _warn_of_unused_flags(options: ClusterOptions, trains: bool, times_phases: bool) -> None:
    changed = [each.name for each in options_of(ClusterOptions) if getattr(options, each.name) != each.default]
    if not (trains and options.wanted):
        if idle := [f"--{name}" for name in changed if name != "strategy" or options.wanted]:
            needed = "--train_files" if options.wanted else "--strategy or --local_workers"
            log.warning("No effect without %s: %s.", needed, ", ".join(idle))
        return
    by_hand = bool(os.environ.get("TF_CONFIG", "").strip()) and not options.local_workers
    if "parameter_servers" in changed and (by_hand or options.wanted != ASYNCHRONOUS):
        log.warning("--parameter_servers has no effect with TF_CONFIG, or without --strategy %s.", ASYNCHRONOUS)
    if "cluster_port" in changed and (by_hand or options.local_workers):
        log.warning("--cluster_port has no effect with TF_CONFIG or --local_workers.")
    if options.wanted == ASYNCHRONOUS and times_phases:
        log.warning("--time_phases_every has no effect under a parameter server, where the chief computes nothing.")


def run(config: Config, show: Show) -> int:
    """Returns only to the supervisor of --local_workers, with their exit code."""
    if config.cluster.local_workers and not supervisor.is_supervised():
        return supervisor.supervise(config.cluster, config.devices, config.given)
    supervisor.end_with_supervisor()
    channel = Channel(topology.find(config.cluster, os.environ), config.cluster)
    try:
        _run_task(config, channel, show)
    except UserError as error:
        channel.fail(str(error), 2)
    except OSError as error:
        channel.fail(explain_os_error(error), 2)
    except (KeyboardInterrupt, Interrupted) as stop:
        number = stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT
        channel.shut_down(str(stop) or "Interrupted.", 128 + number)
        raise
    except Exception as error:
        # An error from TensorFlow may only follow from another process's failure. Give the channel time to name it.
        time.sleep(min(config.cluster.worker_timeout, _PEER_FAILURE_WAIT_S))
        with channel.exit_lock:
            traceback.print_exception(error, file=sys.stderr)
        channel.fail(f"{type(error).__name__}: {' '.join(str(error).split())[-1000:]}\n{RESUMES}", 1)
    channel.shut_down("", 0)
    return channel.exit(0)


def _run_task(config: Config, channel: Channel, show: Show) -> None:
    cluster = channel.topology
    log.info(
        "This is %s, one of %s under --strategy %s.", cluster.me, count(len(cluster.tasks), "task"), cluster.strategy
    )
    channel.join()
    # The cluster flags are no part of a run's identity, so it resumes with any number of workers.
    own = {each.name for each in options_of(ClusterOptions)}
    config = dataclasses.replace(config, given={name: value for name, value in config.given.items() if name not in own})
    if channel.is_chief and config.data.auto_input_dataset:
        with_auto_split(config.data)  # before the others, who may share its disk
    fix = "Start each with the same flags and the same installation."
    channel.agree(
        agreement.option_facts(config),
        lambda found: agreement.require_same(found, "their settings", fix) and None,
        among=cluster.tasks[1:],
    )
    if cluster.me.job == "ps":
        _run_parameter_server(channel)
    if not channel.is_chief:
        config = _without_chief_options(config)
        if not cluster.on_loopback:  # the home folder may be on a network's disk, where SQLite must not be shared
            os.environ["XDG_CACHE_HOME"] = str(files.cache_folder() / f"worker-{cluster.me.index}")
    config, listings = preflight.check(config)
    with channel.longer_timeout():
        from deepspeech_tf import job
        from deepspeech_tf.training.distributed import parameter_server, synchronous
        from deepspeech_tf.training.distributed.engine import DistributedEngine

    if cluster.strategy == SYNCHRONOUS:
        engine: DistributedEngine = synchronous.SynchronousEngine(channel)
    else:
        engine = parameter_server.ChiefEngine(channel) if channel.is_chief else parameter_server.WorkerEngine(channel)
    if channel.is_chief:
        job.run(config, listings, show, engine)
    else:
        engine.serve(config, listings)


def _without_chief_options(config: Config) -> Config:
    """A worker neither tests nor writes summaries, so it must not need those files."""
    return dataclasses.replace(
        config,
        data=dataclasses.replace(config.data, test_files=()),
        training=dataclasses.replace(config.training, summary_dir=""),
        testing=TestOptions(),
    )


def _run_parameter_server(channel: Channel) -> NoReturn:
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    with channel.longer_timeout():
        from deepspeech_tf.training.distributed import parameter_server

        _server = parameter_server.start_server(channel.topology)
    while True:
        channel.receive(channel.topology.chief)
