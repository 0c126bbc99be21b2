"""Who takes part, what each gets of a machine, and what is said of their work. No process is started."""

# ruff: noqa: F811
import contextlib
import dataclasses
import json
import os
import socket

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusters import tf_config
from deepspeech_tf import api
from deepspeech_tf.backend import tf
from deepspeech_tf.cli.train import COMMAND
from deepspeech_tf.config.cluster import ClusterOptions
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.manifests.corpus import ClipSet, Corpus
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.errors import UserError
from deepspeech_tf.tools.doctor.gpu_meter import GpuSample
from deepspeech_tf.training.distributed import agreement, launch, parameter_server, rendezvous, supervisor, topology
from deepspeech_tf.training.metrics import ReplicaStats, ReplicaTotals
from helpers import DATA
from simulated_machine import Card, machine  # noqa: F401
from steps import make_step

SLURM = {
    "SLURM_JOB_ID": "601",
    "SLURM_STEP_NODELIST": "gpu[09-10],big",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "1",
}
TWO = {"worker": ["a:1", "b:1"]}


def found(strategy="multi_worker", **variables):
    return topology.find(ClusterOptions(strategy), variables)


def test_tf_config_puts_the_chief_first_and_keeps_one_machine_on_loopback():
    cluster = found(TF_CONFIG=tf_config({"worker": ["a:1", "[fe80::2]:1"], "chief": ["c:1"]}, "worker", 1))
    assert [str(task) for task in cluster.workers] == ["the chief (c:1)", "worker 0 (a:1)", "worker 1 ([fe80::2]:1)"]
    assert (cluster.me.name, cluster.on_loopback) == ("worker 1", False)
    cluster = found(TF_CONFIG=tf_config({"worker": ["localhost:1", "[::1]:2"]}, "worker", 0))
    assert cluster.on_loopback and cluster.addresses == {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}


def test_slurms_variables_give_each_task_its_role_and_port():
    cluster = found(**SLURM)
    assert cluster.addresses == {"worker": ["gpu09:10032", "gpu09:10033", "gpu10:10032", "gpu10:10033", "big:10032"]}
    assert cluster.me.name == "worker 3"
    cluster = found("parameter_server", **SLURM)
    assert (cluster.chief.address, cluster.addresses["ps"], cluster.me.name) == (
        "gpu09:10032",
        ["gpu09:10033"],
        "worker 1",
    )
    one_node = {"SLURM_STEP_NODELIST": "gpu09", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
    assert found(**SLURM | one_node).on_loopback
    assert topology.expand_hosts("r[1-2]n[8,10].lab") == ["r1n8.lab", "r1n10.lab", "r2n8.lab", "r2n10.lab"]


@pytest.mark.parametrize(
    ("strategy", "variables", "words"),
    [
        ("multi_worker", {}, "set TF_CONFIG|Set TF_CONFIG"),
        ("multi_worker", {"SLURM_JOB_ID": "1"}, "with srun"),
        ("multi_worker", {"TF_CONFIG": "{cluster: 1}"}, "is not JSON"),
        ("multi_worker", {"TF_CONFIG": json.dumps({"cluster": TWO})}, 'needs a "cluster" and a "task"'),
        ("multi_worker", {"TF_CONFIG": tf_config(TWO, "worker", 2)}, "not in its cluster"),
        ("multi_worker", {"TF_CONFIG": tf_config({"worker": ["a"]}, "worker", 0)}, "not HOST:PORT"),
        ("multi_worker", {"TF_CONFIG": tf_config({"worker": ["a:1", "a:1"]}, "worker", 0)}, "to two tasks"),
        ("multi_worker", {"TF_CONFIG": tf_config({"worker": ["a:1", "localhost:1"]}, "worker", 0)}, "cannot reach"),
        ("multi_worker", {"TF_CONFIG": tf_config(TWO | {"evaluator": ["e:1"]}, "worker", 0)}, 'job "evaluator"'),
        ("multi_worker", {"TF_CONFIG": tf_config(TWO | {"ps": ["p:1"]}, "worker", 0)}, "--strategy parameter_server"),
        ("parameter_server", {"TF_CONFIG": tf_config(TWO, "worker", 0)}, 'no "chief" or "ps"'),
        ("multi_worker", SLURM | {"SLURM_STEP_NODELIST": "n[1-99999999999]"}, "SLURM_STEP_NODELIST is"),
        ("multi_worker", SLURM | {"SLURM_NODEID": "2"}, "contradict"),
        (
            "parameter_server",
            SLURM | {"SLURM_STEP_NODELIST": "a,b", "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_LOCALID": "0"},
            "--ntasks",
        ),
    ],
)
def test_a_cluster_that_cannot_be_is_explained(strategy, variables, words):
    with pytest.raises(UserError, match=words):
        found(strategy, **variables)


ANY_JSON = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(["worker", "a:1", "b:70000", "localhost:2", ""]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["worker", "ps", "type", "index"]), inner)
    ),
    max_leaves=8,
)


@given(ANY_JSON, ANY_JSON, st.sampled_from(list(SLURM)), st.text("n012[]-,(x)", max_size=12))
def test_any_description_gives_a_cluster_or_an_explanation(cluster, task, name, text):
    for variables in ({"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}, SLURM | {name: text}):
        with contextlib.suppress(UserError):
            topology.siblings(variables)
            result = found(**variables)
            assert result.me in result.tasks


@pytest.mark.parametrize(
    ("name", "value"),
    [("TF_CONFIG", tf_config(TWO, "worker", 0)), ("SLURM_STEP_NUM_TASKS", "4"), ("OMPI_COMM_WORLD_SIZE", "2")],
)
def test_one_of_several_commands_does_not_quietly_train_a_model_of_its_own(cli, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    result = cli("train", "--train_files", "train.csv")
    assert result.code == 2 and name in result.err and "--strategy multi_worker" in result.err
    assert not launch.is_for_several(Config.of(train_files="train.csv", strategy="alone"))
    assert not launch.is_for_several(Config.of(test_files="test.csv"))


def test_flags_that_cannot_work_or_do_nothing_say_so(cli, tmp_path):
    assert "--strategy multi_worker" in cli("train", "--horovod").err
    assert "No effect without --strategy or --local_workers: --join_timeout." in cli("train", "--join_timeout", 5).err
    assert "No effect without --train_files: --local_workers." in cli("train", "--local_workers", 2).err
    with pytest.raises(UserError, match="only in the `train` command"):
        api.train(train_files=DATA / "en/dev.csv", checkpoint_dir=tmp_path, local_workers=2)


def test_local_workers_are_given_the_options_that_were_typed():
    typed = [
        "--config",
        "small-corpus",
        "--train_batch_size",
        "auto",
        "--train_files",
        "a b.csv",
        "c.csv",
        "--noearly_stop",
    ]
    options = COMMAND.parse([*typed, "--augment", "volume[p=0.1,dbfs=-20]", "--augment", "reverb", "--gpus", ""]).given
    assert COMMAND.parse(supervisor.as_flags(options)).given == options


def test_local_workers_share_the_cards(machine):
    machine.cards(*[Card()] * 4)
    assert supervisor.split_gpus(DeviceOptions(), 2) == ["0,1", "2,3"]
    machine.env(CUDA_VISIBLE_DEVICES="4,5,6,7")
    assert supervisor.split_gpus(DeviceOptions(gpus="3,1"), 2) == ["5", "7"]
    assert supervisor.split_gpus(DeviceOptions(device="cpu"), 3) == []
    with pytest.raises(UserError, match="4 GPUs cannot be shared equally"):
        supervisor.split_gpus(DeviceOptions(), 3)


def test_local_workers_get_whole_physical_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(supervisor, "_first_sibling", lambda core: core % 4)
    assert supervisor.split_cores(2) == [[0, 4, 1, 5], [2, 6, 3, 7]]


def test_a_worker_with_other_clips_is_named():
    def corpus(folder, text):
        samples = [Sample(f"{folder}/a.wav", text, "train.csv", 2)]
        return agreement.corpus_facts(Corpus([ClipSet("train", folder, samples, np.array([50]), np.array([1.0]))]))

    tasks = found(**SLURM).tasks
    facts = {tasks[0]: corpus("/data", "yes"), tasks[1]: corpus("/scratch", "yes")}
    agreement.require_same(facts, "the clips", "")
    with pytest.raises(UserError, match=r"clips\. \n  --train_files is 1 usable clip \(checksum \w+\) on worker 2 "):
        agreement.require_same(facts | {tasks[2]: corpus("/data", "no")}, "the clips", "")


@pytest.mark.parametrize("sent", [b"[1]\n", b"\x80\x04K\x01.\n", b"x" * 200])
def test_a_connection_takes_only_whole_bounded_json_objects(monkeypatch, sent):
    monkeypatch.setattr(rendezvous, "MAX_MESSAGE_BYTES", 100)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        contextlib.closing(rendezvous.Connection(server.accept()[0])) as receiver,
    ):
        sender.sendall(b'{"a": 1}\n{"b"')
        assert receiver.receive() == {"a": 1}
        sender.sendall(b": 2}\n")
        assert receiver.receive() == {"b": 2}
        sender.sendall(sent)
        with pytest.raises(ValueError):
            receiver.receive()


def test_a_server_that_lacks_the_output_layer_keeps_the_same_state_for_its_weights():
    step = make_step(optimizer="muon")
    shards = [
        parameter_server.Shard(tf.distribute.get_strategy(), {name: w}, step, "float32")
        for name, w in step.weights.items()
    ]
    assert {name for shard in shards for name in shard.state} == {*step.weights, *step.state}


def test_a_model_too_large_for_its_servers_is_told_how_many_it_needs(monkeypatch):
    step = make_step()
    weight_bytes = 4 * sum(weight.shape.num_elements() for weight in step.weights.values())
    monkeypatch.setattr(parameter_server, "_MAX_SHARD_BYTES", 1.1 * weight_bytes)  # Adam keeps two more of each
    with pytest.raises(UserError, match="Use --parameter_servers 3, or --strategy multi_worker"):
        parameter_server.Servers(tf.distribute.get_strategy(), step, "float32")


def busy(share):
    return [GpuSample(share, 1, 2, ())]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"busy_seconds": 1.2, "clips": 60}, None),
        ({"busy_seconds": 2.0}, "GPU 2 is a straggler: its step takes 200 ms, and the others' 100 ms."),
        ({"input_wait_seconds": 1.0}, "GPU 2 is a straggler: it waits 100 ms a step for input"),
        ({"steps": 3, "clips": 24}, "GPU 2 is a straggler: its step takes 333 ms"),  # under a parameter server
        ({"clips": 0, "busy_seconds": 0.1}, "GPU 2 is mostly idle: it gets 0.0 clips a step, and another 8.0."),
        ({"steps": 0, "clips": 0}, "GPU 2 is idle: it has finished no step."),
        ({"gpu": busy(0.05)}, "GPU 2 is mostly idle: it is busy 5% of the time, and the others 90%."),
    ],
)
def test_only_the_device_that_is_unlike_the_others_is_named(change, words):
    stats = [ReplicaStats(f"GPU {index}", 10, 80, 1.0, 0.0, 2**30, busy(0.9)) for index in range(3)]
    totals = ReplicaTotals()
    totals.add([*stats[:2], dataclasses.replace(stats[2], **change)], 2.0)
    assert [(name, said[: len(words)]) for name, said in totals.outliers()] == [("GPU 2", words)] * bool(words)
    assert totals.table().splitlines()[1].split()[2:] == ["100", "ms", "0%", "40.0", "1.00", "GiB", "90%"]
