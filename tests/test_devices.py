"""The table of --device and --train_cudnn. What the doctor finds on each machine is tested with the doctor."""

import pytest

from deepspeech_tf import runtime
from deepspeech_tf.config.schema import DeviceOptions
from deepspeech_tf.doctor import startup
from deepspeech_tf.errors import UserError

CHOICES = {"auto": DeviceOptions(), "cudnn": DeviceOptions(train_cudnn=True), "gpu": DeviceOptions(device="gpu")}


def choose(monkeypatch, machine, options):
    monkeypatch.setattr(startup, "gpu_findings", list)
    monkeypatch.setattr(startup, "explain_no_gpu", lambda: startup.NoGpu(machine == "unusable", "Cause. Fix."))
    return runtime.choose_device(options, gpu_listed=machine == "usable")


@pytest.mark.parametrize("choice", CHOICES)
def test_a_usable_gpu_is_used(monkeypatch, choice):
    assert choose(monkeypatch, "usable", CHOICES[choice]) == (True, "")


@pytest.mark.parametrize(("machine", "choice"), [("unusable", "cudnn"), ("unusable", "gpu"), ("none", "gpu")])
def test_a_demanded_gpu_that_is_not_there_stops_the_run(monkeypatch, machine, choice):
    with pytest.raises(UserError, match=r"Cause\. Fix\."):
        choose(monkeypatch, machine, CHOICES[choice])


@pytest.mark.parametrize(("machine", "choice"), [("unusable", "auto"), ("none", "cudnn")])
def test_falling_back_to_the_cpu_warns(monkeypatch, machine, choice):
    on_gpu, warning = choose(monkeypatch, machine, CHOICES[choice])
    assert (on_gpu, "CPU" in warning, "Cause. Fix." in warning) == (False, True, True)


def test_the_cpu_needs_no_warning_when_it_is_all_there_is_or_was_asked_for(monkeypatch):
    assert choose(monkeypatch, "none", CHOICES["auto"]) == (False, "")
    assert choose(monkeypatch, "usable", DeviceOptions(device="cpu")) == (False, "")


def test_the_environment_sets_the_default_device_and_the_flag_beats_it(monkeypatch):
    monkeypatch.setenv("DEEPSPEECH_TF_DEVICE", "gpu")
    assert (DeviceOptions().wanted, DeviceOptions(device="auto").wanted) == ("gpu", "auto")
