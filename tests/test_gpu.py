"""What only a real GPU can confirm: `make gpu-check`. Each test also runs on a pretended one (gpu_trials.py)."""

import json
import os
import subprocess
import sys

import pytest

from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.tools.doctor.machine import examine
from helpers import DATA, ROOT, run_script

pytestmark = pytest.mark.slow

RECURRENT_RESULTS = ["outputs", "streamed outputs", "last state"]
RECURRENT_RESULTS += [f"gradient of {name}" for name in ("inputs", "kernel", "recurrent_kernel", "bias")]


def on_cpu(command, options):
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    result = run_script(command, "--device", "cpu", *flags)
    assert result.code == 0, result.err


def losses_on_cpu(folder, options):
    output = folder / "clips.json"
    model = {name: options[name] for name in ("checkpoint_dir", "test_files")}
    on_cpu("evaluate", {**model, "test_output_file": output})
    return [clip["loss"] for clip in json.loads(output.read_text())]


@pytest.fixture(scope="module", params=["gpu", "pretend"])
def found(request, tmp_path_factory):
    """Trains on the CPU, goes on from there on the GPU, and tests the result on the CPU."""
    # A card that CUDA offers and TensorFlow cannot use must fail these tests, not skip them.
    if request.param == "gpu" and not examine().cuda.cards:
        pytest.skip("CUDA offers no GPU; `deepspeech-tf doctor` says why")
    folder = tmp_path_factory.mktemp(request.param)
    options = {
        "train_files": str(DATA / "en/dev.csv"),
        "test_files": str(DATA / "en/dev.csv"),
        "alphabet_config_path": str(DATA / "alphabet.txt"),
        "checkpoint_dir": str(folder / "checkpoints"),
        "n_hidden": 32,
        "epochs": 2,
        "learning_rate": 0.003,
        "train_batch_size": 16,
        "test_batch_size": 16,
    }
    (folder / "options.json").write_text(json.dumps(options))
    on_cpu("train", options)
    trials = subprocess.run(
        [sys.executable, ROOT / "tests/gpu_trials.py", request.param, folder],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=3600,  # a new card may compile its kernels first
    )
    assert trials.returncode == 0, trials.stderr
    return {
        **json.loads((folder / "trials.json").read_text()),
        "run": runlog.read_run(folder / "checkpoints"),
        "losses back on the CPU": losses_on_cpu(folder, options),
    }


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_cudnn_equals_the_cpu_kernel_in_outputs_and_gradients(found, kind):
    assert found[f"{kind} errors"] == pytest.approx(dict.fromkeys(RECURRENT_RESULTS, 0), abs=1e-4)


@pytest.mark.parametrize("batch", ["confident", "long"])
def test_ctc_on_cudnn_equals_the_cpu_kernel(found, batch):
    assert found["ctc errors"][f"{batch} loss"] < 0.02
    assert found["ctc errors"][f"{batch} gradient"] < 1e-3  # cuDNN's fault on confident frames would give about 1


def test_the_traced_network_holds_the_cudnn_ops_and_no_loop(found):
    operations = set(found["step operations"])
    assert {"CudnnRNNV3", "CudnnRNNBackpropV3"} <= operations
    assert not {"While", "StatelessWhile"} & operations


def test_a_checkpoint_from_the_cpu_gives_the_same_loss_on_the_gpu(found):
    assert found["loss as received"] == pytest.approx(found["run"].events("test")[0]["loss"], rel=0.01)


def test_the_gpu_goes_on_training_where_the_cpu_stopped(found):
    run = found["run"]
    assert run.events("start")[1]["step"] == run.events("stop")[0]["step"] > 0
    assert found["loss after training"] < 0.9 * found["loss as received"]


def test_a_checkpoint_from_the_gpu_gives_the_same_loss_on_the_cpu(found):
    losses = found["losses back on the CPU"]
    assert sum(losses) / len(losses) == pytest.approx(found["loss after training"], rel=0.01)


def test_an_export_made_beside_a_gpu_needs_none(found):
    nodes = found["exported nodes"]
    assert "MatMul" in {operation for operation, _ in nodes}
    assert [node for node in nodes if node[0].startswith(("Cudnn", "Nccl")) or "GPU" in node[1]] == []
