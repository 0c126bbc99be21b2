"""Joining, agreeing and failing, in real processes that never get as far as loading TensorFlow."""

# ruff: noqa: F811
import contextlib
import os
import signal
import socket
import sys
import time

import pytest

from clusters import addresses, is_alive, listening_hosts, needs_linux, start, tf_config, until  # noqa: F401
from helpers import DATA, script

pytestmark = [needs_linux, pytest.mark.slow]  # they wait for timeouts

# A worker whose work is the code that it is given.
WORKER = """
import os, sys, time
from deepspeech_tf.training.distributed import topology
from deepspeech_tf.training.distributed import watchdog
from deepspeech_tf.training.distributed.channel import Channel
from deepspeech_tf.config.cluster import ClusterOptions

options = ClusterOptions("multi_worker", worker_timeout=2)
channel = Channel(topology.find(options, os.environ), options)
channel.join()
dog = watchdog.Watchdog(channel)
channel.agree(0, lambda found: None)
print("joined", flush=True)
exec(sys.argv[1])
channel.agree(0, lambda found: None)
if channel.is_chief:
    channel.shut_down("", 0)
    channel.exit(0)
time.sleep(600)
"""
FOR_EVER = "time.sleep(600)"


@pytest.fixture
def workers(start):
    def run(*work):
        cluster = {"worker": addresses(len(work))}
        processes = [
            start([sys.executable, "-c", WORKER, code], TF_CONFIG=tf_config(cluster, "worker", index))
            for index, code in enumerate(work)
        ]
        for process in processes:
            process.until_it_says("joined")
        return processes

    return run


@pytest.fixture
def train(start, tmp_path):
    def run(cluster, index, *flags):
        words = "--train_files", DATA / "en/dev.csv", "--checkpoint_dir", tmp_path, "--strategy", "multi_worker"
        return start(script("train", *words, *flags), TF_CONFIG=tf_config({"worker": cluster}, "worker", index))

    return run


@pytest.mark.parametrize(
    ("victim", "number", "words"),
    [(2, signal.SIGKILL, "has died"), (1, signal.SIGSTOP, "is frozen"), (0, signal.SIGSTOP, "is frozen")],
)
def test_a_lost_process_is_named_by_all_the_others(workers, victim, number, words):
    processes = workers(*[FOR_EVER] * 3)
    processes.pop(victim).send_signal(number)
    for process in processes:
        process.ends_with(1, f"Error: Worker {victim} (127.0.0.1:", words)


def test_of_two_that_are_stuck_the_one_that_keeps_the_other_waiting_is_named(workers):
    work = "for wait in 0, 0, 600:\n with dog.watch(watchdog.{}): time.sleep(wait)"
    for process in workers(work.format("EXCHANGING"), work.format("READING")):
        process.ends_with(1, "Error: Worker 1 (127.0.0.1:", "is stuck: it has been reading its clips")


def test_an_exchange_that_hangs_with_all_alive_is_named(workers):
    work = "for wait in 0, 0, 600:\n with dog.watch(watchdog.EXCHANGING): time.sleep(wait)"
    for process in workers(work, work):
        process.ends_with(1, "is stuck: it has been exchanging a step", "NCCL_SOCKET_IFNAME")


def test_long_work_is_not_taken_for_a_freeze(workers):
    loading = "import ctypes\nwith channel.longer_timeout(): ctypes.PyDLL(None).sleep(4)"  # which keeps Python's lock
    compiling = "with dog.watch(watchdog.COMPUTING): time.sleep(4)"
    waiting = "for wait in 0, 0, 4:\n with dog.watch(watchdog.EXCHANGING): time.sleep(wait)"
    for process in workers("time.sleep(4)", waiting, compiling, loading):
        process.ends_with(0)


def test_a_failure_elsewhere_lets_a_save_finish(workers):
    chief, _ = workers(
        "with channel.exit_lock: time.sleep(3); print('saved', flush=True)", "time.sleep(1); os._exit(9)"
    )
    chief.ends_with(1, "saved", "has died")


def test_those_that_never_join_are_named_and_a_stray_connection_is_passed_over(train):
    cluster = addresses(3)
    other, chief = train(cluster, 1), train(cluster, 0, "--join_timeout", 6)

    def knock():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", cluster[0].split(":")[1])) as stray:
            stray.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return True

    until(lambda: knock() or chief.poll())
    for process in (chief, other):
        process.ends_with(2, f"these have not joined: worker 2 ({cluster[2]}).", "--join_timeout")


def test_what_a_worker_sends_before_the_chief_looks_is_not_lost(train):
    cluster = addresses(2)
    chief = train(cluster, 0)
    until(lambda: listening_hosts(chief.pid))
    chief.send_signal(signal.SIGSTOP)
    other = train(cluster, 1, "--epochs", 2)
    other.until_it_says("This is worker 1")
    time.sleep(1)
    chief.send_signal(signal.SIGCONT)
    chief.ends_with(2, "--epochs is 2")


def test_a_missing_chief_is_named(train):
    cluster = addresses(2)
    train(cluster, 1, "--join_timeout", 0.2).ends_with(2, f"worker 0 ({cluster[0]}) still does not answer")


def test_workers_that_disagree_are_named_with_what_differs(train):
    cluster = addresses(2)
    for process in (train(cluster, 0), train(cluster, 1, "--learning_rate", 0.5, "--log_level", 2)):
        process.ends_with(2, f"--learning_rate is 0.5 on worker 1 ({cluster[1]}), but 0.001 on worker 0.")
        assert "log_level" not in process.said
    cluster = addresses(3)
    for process in (train(cluster[:2], 0), train(cluster, 1)):
        process.ends_with(2, "TF_CONFIG's cluster is", cluster[2])


def test_a_port_that_is_taken_is_named(train):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        train([*addresses(1), f"127.0.0.1:{port}"], 1).ends_with(2, f"Port {port} cannot be opened")


def test_a_killed_supervisor_leaves_nothing_behind_not_even_a_frozen_worker(start, tmp_path):
    job = start(
        script("train", "--train_files", DATA / "en/dev.csv", "--checkpoint_dir", tmp_path, "--local_workers", 2)
    )
    job.until_it_says("This is worker 0")
    children = job.children
    os.kill(children["worker 0"], signal.SIGSTOP)
    job.kill()
    until(lambda: not any(map(is_alive, children.values())), 60)


def test_a_mistake_in_a_local_run_is_one_message_and_exit_code_2(start, tmp_path):
    job = start(script("train", "--train_files", "nowhere.csv", "--checkpoint_dir", tmp_path, "--local_workers", 2))
    job.ends_with(2, "nowhere.csv does not exist")
    assert job.said.count("Error:") == 1
