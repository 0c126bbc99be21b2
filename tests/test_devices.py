"""The table of --device and --train_cudnn. What the doctor finds on each machine is tested with the doctor."""

import dataclasses
import sys

import pytest

from clusters import until
from deepspeech_tf import console, files, stalls
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.devices import runtime
from deepspeech_tf.devices.machine import available_memory_bytes, total_memory_bytes, usable_cores
from deepspeech_tf.errors import UserError
from deepspeech_tf.tools.doctor import startup
from helpers import DATA, run_script
from simulated_machine import machine  # noqa: F401

CHOICES = {"auto": DeviceOptions(), "cudnn": DeviceOptions(train_cudnn=True), "gpu": DeviceOptions(device="gpu")}


def choose(monkeypatch, gpu, options):
    monkeypatch.setattr(startup, "review_gpus", lambda *_: startup.GpuReview([0], []))
    monkeypatch.setattr(startup, "explain_no_gpu", lambda: startup.NoGpu(gpu == "unusable", "Cause. Fix."))
    cards, warning = runtime.choose_cards(options, int(gpu == "usable"))
    return bool(cards), warning


@pytest.mark.parametrize("choice", CHOICES)
def test_a_usable_gpu_is_used(monkeypatch, choice):
    assert choose(monkeypatch, "usable", CHOICES[choice]) == (True, "")


@pytest.mark.parametrize(("gpu", "choice"), [("unusable", "cudnn"), ("unusable", "gpu"), ("none", "gpu")])
def test_a_demanded_gpu_that_is_not_there_stops_the_run(monkeypatch, gpu, choice):
    with pytest.raises(UserError, match=r"Cause\. Fix\."):
        choose(monkeypatch, gpu, CHOICES[choice])


@pytest.mark.parametrize(("gpu", "choice"), [("unusable", "auto"), ("none", "cudnn")])
def test_falling_back_to_the_cpu_warns(monkeypatch, gpu, choice):
    on_gpu, warning = choose(monkeypatch, gpu, CHOICES[choice])
    assert (on_gpu, "CPU" in warning, "Cause. Fix." in warning) == (False, True, True)


def test_the_cpu_needs_no_warning_when_it_is_all_there_is_or_was_asked_for(monkeypatch):
    assert choose(monkeypatch, "none", CHOICES["auto"]) == (False, "")
    assert choose(monkeypatch, "usable", DeviceOptions(device="cpu")) == (False, "")


def test_the_environment_sets_the_default_device_and_the_flag_beats_it(monkeypatch):
    monkeypatch.setenv("DEEPSPEECH_TF_DEVICE", "gpu")
    assert (DeviceOptions().wanted, DeviceOptions(device="auto").wanted) == ("gpu", "auto")


def test_a_step_that_hangs_on_several_gpus_is_named_even_while_native_output_is_hidden(monkeypatch, capfd):
    devices = dataclasses.replace(runtime.start(DeviceOptions(device="cpu")), gpu_indices=(0, 1))
    console.configure(1)
    monkeypatch.setattr(stalls, "PATIENCE_S", 0.1)
    monkeypatch.setattr("sys.stderr", sys.__stderr__)
    with console.native_noise_hidden(), devices.hang_named():
        until(lambda: "Still waiting for a step on several GPUs" in capfd.readouterr().err, 20)


@pytest.mark.slow
def test_train_stops_with_the_doctors_diagnosis_before_any_work(machine, tmp_path):  # noqa: F811
    machine.cuda_fails(803, nvml=18)
    machine.with_real_tensorflow()
    result = run_script(
        "train", "--train_cudnn", "--train_files", DATA / "en/dev.csv", "--checkpoint_dir", tmp_path / "run"
    )
    assert result.code == 2
    assert result.err.startswith("Visible physical devices: CPU:0")
    assert startup.explain_no_gpu().message in result.err
    assert "eboot" in result.err
    assert not (tmp_path / "run").exists()


def plant_cgroups(root, monkeypatch, contents):
    files.write_text(root / "proc/self/cgroup", "4:memory:/slurm/job\n0::/slurm/job/step\n")
    for name, text in contents.items():
        files.write_text(root / "sys/fs/cgroup" / name, text)
    monkeypatch.setattr("deepspeech_tf.devices.machine._ROOT", root)


@pytest.mark.parametrize(
    "contents",
    [
        {"memory.max": "9000", "memory.stat": "anon 2000"},
        {"memory/memory.limit_in_bytes": "9000", "memory/memory.stat": "rss 5\ntotal_rss 2000"},
        {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": "9000", "slurm/job/memory.stat": "anon 2000"},
        {"memory/slurm/job/memory.limit_in_bytes": "9000", "memory/slurm/job/memory.stat": "total_rss 2000"},
    ],
)
def test_the_memory_limit_of_a_container_or_slurm_job_is_heeded(tmp_path, monkeypatch, contents):
    plant_cgroups(tmp_path, monkeypatch, contents)
    assert (total_memory_bytes(), available_memory_bytes()) == (9000, 7000)


@pytest.mark.parametrize(
    ("contents", "cores"),
    [
        ({"slurm/job/cpu.max": "400000 100000"}, 4),
        ({"cpu.max": "300000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores_under_either_kind_of_cgroup(tmp_path, monkeypatch, contents, cores):
    plant_cgroups(tmp_path, monkeypatch, contents)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    assert usable_cores() == cores
