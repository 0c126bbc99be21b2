"""Faults are planted, and `speed` must name them."""

import json
import time

import numpy as np
import pytest
import soundfile

from corpora import demo_rows, make_csv
from deepspeech_tf.backend import tf
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.manifests.csv import write_csv
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.tools.doctor.gpu_meter import GpuSample
from deepspeech_tf.training.monitor import Advisor
from deepspeech_tf.training.step import TrainStep


@pytest.fixture
def speed(cli, tmp_path):
    csv = make_csv(tmp_path / "train.csv", 32)
    flags = ("--train_files", csv, "--checkpoint_dir", tmp_path / "run", "--seconds", 1, "--device", "cpu")
    return lambda *more: cli("speed", *flags, "--n_hidden", 16, "--train_batch_size", 4, *more)


def test_healthy_run_is_measured_projected_and_writes_no_checkpoint(speed, tmp_path):
    more = ("--feature_cache", tmp_path / "cache", "--n_hidden", 256, "--dev_files", tmp_path / "train.csv")
    figures = json.loads(speed("--json", "--epochs", 7, *more, "--trace", "--trace_dir", tmp_path / "trace").out)
    assert figures["verdict"]["id"] in ("compute", "small_operations")
    assert figures["traces"] == 1
    assert list(figures["phase_seconds"]) == ["forward", "loss", "backward", "update"]
    assert figures["run_seconds"] == pytest.approx(7 * figures["epoch_seconds"])
    assert list((tmp_path / "trace").rglob("*.xplane.pb"))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_slow_reader(speed, monkeypatch):
    read = Sample.read
    monkeypatch.setattr("deepspeech_tf.data.read_ahead.usable_cores", lambda: 1)
    monkeypatch.setattr(Sample, "read", lambda sample, rate: (time.sleep(0.06), read(sample, rate))[1])
    verdict = speed().out.split("Verdict:")[1]
    assert "waiting for input" in verdict
    assert "--feature_cache" in verdict


@pytest.mark.slow
def test_retracing_step(speed, monkeypatch):
    init = TrainStep.__init__

    def without_a_signature(step, *arguments):
        init(step, *arguments)
        step.gradient_graph = tf.function(step.gradient_graph.python_function, autograph=False)

    monkeypatch.setattr(TrainStep, "__init__", without_a_signature)
    assert json.loads(speed("--json").out)["verdict"]["id"] == "retracing"


@pytest.mark.slow
def test_wasteful_padding(speed, tmp_path):
    soundfile.write(tmp_path / "long.wav", np.random.default_rng(0).normal(0, 0.1, 16000 * 12), 16000)
    write_csv(tmp_path / "train.csv", [*demo_rows(7), (tmp_path / "long.wav", "a")])
    figures = json.loads(speed("--json", "--train_batch_size", 8, "--feature_cache", tmp_path / "cache").out)
    assert (figures["verdict"]["id"], figures["padding_share"] > 0.7) == ("padding", True)


@pytest.mark.parametrize(
    ("utilisation", "throttling", "expected"), [(0.95, (), None), (0.2, (), "gpu_idle"), (0.9, ("hot",), "throttling")]
)
def test_gpu_samples_become_one_hint(utilisation, throttling, expected):
    samples = [GpuSample(utilisation, 1, 2, throttling)] * 3
    config = Config.of(train_batch_size=16)
    hint = Advisor(config.training, config.augmentation, "").hint(0.01, samples)
    assert (hint and hint.id) == expected


@pytest.mark.slow
def test_comparison_with_the_cpu_runs_without_cudnn_beside_a_gpu(speed, monkeypatch):
    from deepspeech_tf.tools.speed.measure import Benchmark

    rates, phases = [], Benchmark.phases

    def also_on_the_cpu(bench, budget_s):
        with monkeypatch.context() as patch:
            patch.setattr(
                tf.config, "list_logical_devices", lambda kind=None: [tf.config.LogicalDevice("/GPU:0", "GPU")]
            )
            rates.append(bench.step_on_cpu(0.1))
        return phases(bench, budget_s)

    monkeypatch.setattr(Benchmark, "phases", also_on_the_cpu)
    assert speed().code == 0
    assert rates[0] > 0
