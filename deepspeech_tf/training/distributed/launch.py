"""The way into a run of several processes, and each process's life from joining to its exit."""

import dataclasses
import os
import signal
import sys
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
from deepspeech_tf.training.distributed.link import RESUMES, Link

Show = Callable[[str], None]


def is_for_several(config: Config) -> bool:
    """Refuses to be one of several commands that would each train a model of their own."""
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
    _warn_of_idle_flags(config, bool(trains))
    return bool(trains and options.wanted)


def _warn_of_idle_flags(config: Config, trains: bool) -> None:
    options = config.cluster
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
    if options.wanted == ASYNCHRONOUS and config.training.time_phases_every:
        log.warning("--time_phases_every has no effect under a parameter server, where the chief computes nothing.")


def run(config: Config, show: Show) -> int:
    """Returns only to the supervisor of --local_workers, with their exit code."""
    if config.cluster.local_workers and not supervisor.is_supervised():
        return supervisor.supervise(config)
    supervisor.end_with_supervisor()
    link = Link(topology.find(config.cluster, os.environ), config.cluster)
    try:
        _take_part(config, link, show)
    except UserError as error:
        link.fail(str(error), 2)
    except OSError as error:
        link.fail(explain_os_error(error), 2)
    except (KeyboardInterrupt, Interrupted) as stop:
        number = stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT
        link.end(str(stop) or "Interrupted.", 128 + number)
        raise
    except Exception as error:
        _crash(link, error)
    link.end("", 0)
    return link.exit(0)


def _crash(link: Link, error: Exception) -> NoReturn:
    link.await_verdict()
    with link.undisturbed:
        traceback.print_exception(error, file=sys.stderr)
    link.fail(f"{type(error).__name__}: {' '.join(str(error).split())[-1000:]}\n{RESUMES}", 1)


def _take_part(config: Config, link: Link, show: Show) -> None:
    cluster = link.topology
    log.info(
        "This is %s, one of %s under --strategy %s.", cluster.me, count(len(cluster.tasks), "task"), cluster.strategy
    )
    link.join()
    # How a run is spread out must not make it another run.
    own = {each.name for each in options_of(ClusterOptions)}
    config = dataclasses.replace(config, given={name: value for name, value in config.given.items() if name not in own})
    if link.leads and config.data.auto_input_dataset:
        with_auto_split(config.data)  # before the others, who may share its disk
    fix = "Start each with the same flags and the same installation."
    link.settle(
        agreement.of_options(config),
        lambda found: agreement.require_same(found, "their settings", fix) and None,
        among=cluster.tasks[1:],
    )
    if cluster.me.job == "ps":
        _hold_weights(link)
    if not link.leads:
        config = _without_chiefs_work(config)
        if not cluster.on_loopback:  # the home folder may be on a network's disk, where SQLite must not be shared
            os.environ["XDG_CACHE_HOME"] = str(files.cache_folder() / f"worker-{cluster.me.index}")
    config, listings = preflight.check(config)
    with link.may_fall_silent():
        from deepspeech_tf import job
        from deepspeech_tf.training.distributed import asynchronous, synchronous

    own_pace = asynchronous.Coordinator if link.leads else asynchronous.Worker
    member = synchronous.InStep if cluster.strategy == SYNCHRONOUS else own_pace
    if link.leads:
        job.run(config, listings, show, member(link))
    else:
        member(link).serve(config, listings)


def _without_chiefs_work(config: Config) -> Config:
    """So that a worker needs none of the files for it."""
    return dataclasses.replace(
        config,
        data=dataclasses.replace(config.data, test_files=()),
        training=dataclasses.replace(config.training, summary_dir=""),
        testing=TestOptions(),
    )


def _hold_weights(link: Link) -> NoReturn:
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    with link.may_fall_silent():
        from deepspeech_tf.training.distributed import asynchronous

        _server = asynchronous.start_server(link.topology)
    while True:
        link.receive(link.topology.chief)
