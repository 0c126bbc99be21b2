"""The doctor as a command, a TensorFlow that misbehaves, the trials, and the GPU meter."""

# ruff: noqa: F811
import dataclasses
import importlib.util
import json
import os
import re
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from deepspeech_tf.tools.doctor import child, render
from deepspeech_tf.tools.doctor.diagnosis import diagnose
from deepspeech_tf.tools.doctor.probes import libraries, trials
from deepspeech_tf.tools.doctor.rules import fixes
from deepspeech_tf.tools.doctor.rules import trials as trial_rules
from helpers import ROOT, run_script
from simulated_machine import CRASH, Card, machine  # noqa: F401

SLOW = pytest.mark.slow


def report(cli, *words):
    result = cli("doctor", "--json", *words)
    parsed = json.loads(result.out)
    return result.code, parsed["verdict"], parsed["findings"]


def python(code):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT)])}
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)


# The command


def test_exit_codes_follow_the_device_asked_for(machine, cli):
    assert report(cli, "--device", "gpu", "--notrials") == (0, "gpu", [])
    machine.cuda_fails(803)
    code, verdict, [finding] = report(cli)
    assert (code, verdict, finding["id"], finding["severity"]) == (2, "gpu-unusable", "driver-mismatch", "error")
    assert list(finding) == ["id", "severity", "cause", "evidence", "fix"]
    assert report(cli, "--device", "cpu") == (0, "cpu", [{**finding, "severity": "warning"}])
    machine.without_nvidia()
    assert report(cli)[:2] == (0, "cpu")
    assert report(cli, "--device", "gpu")[:2] == (2, "no-gpu")


def test_image_started_without_gpus_prints_the_run_line_and_fails(machine):
    machine.without_nvidia()
    machine.in_container()
    result = run_script("doctor", env={"DEEPSPEECH_TF_DEVICE": "gpu"})
    assert result.code == 2
    assert re.search(r"^ +docker run .*--gpus all .* deepspeech-tf doctor$", result.out, re.MULTILINE)


def test_bad_options_are_refused(machine, cli):
    assert "Pass one of them" in cli("doctor", "--json", "--markdown").err
    machine.env(DEEPSPEECH_TF_DEVICE="cuda")
    result = cli("doctor")
    assert result.code == 2 and "DEEPSPEECH_TF_DEVICE" in result.err


def test_report_lists_memory_holders_and_library_versions(machine, cli):
    machine.write("proc/900/comm", "Xorg\x1b[2J\n")
    machine.cards(Card(holder=900))
    out = cli("doctor", "--notrials").out
    assert "11.7 GiB of 12.0 GiB free. Held by Xorg\\u001b[2J (pid 900) 300 MiB." in out
    assert "libcudnn.so.9: 9.10.2" in out and "libcudart.so.12: 12.9" in out
    assert "No work was tried" in out


def test_a_terminal_gets_wrapped_advice_and_whole_commands(machine):
    machine.without_nvidia()
    machine.in_container()
    findings = render.as_text(diagnose(), width=60).split("\n\n", 1)[1]
    assert [line.strip() for line in findings.splitlines() if len(line) > 60] == [fixes.DOCKER_RUN]


def test_what_a_start_up_hook_prints_does_not_disturb_the_probes(machine, cli):
    machine.write(machine.site / "sitecustomize.py", "print('Welcome', end='', flush=True)")
    assert report(cli, "--notrials") == (0, "gpu", [])


def test_markdown_holds_no_name_or_secret(machine, cli, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "bench7.lab.example")
    machine.env(USER="quill", HOME="/srv/people/quill", HF_TOKEN="hf_abcdef123456", CUDA_VISIBLE_DEVICES="4")
    machine.env(LD_LIBRARY_PATH=f"{machine.lib}:/srv/people/quill/lib:/mnt/c/Users/Q Uill/lib:/data/quill_env")
    machine.cuda_fails(100)
    machine.on_import("tensorflow", "raise OSError('``` bench7 hf_abcdef123456 https://me:pw@mirror.example')")
    out = cli("doctor", "--markdown").out
    for private in ("uill", "people", "bench7", "hf_abcdef", "me:pw", "a0a0a0a0"):
        assert private not in out
    assert "visible-devices-invalid" in out and "~/lib" in out
    assert out.count("\n````") == 2  # the quoted backticks do not end the block


def test_common_account_names_do_not_garble_the_advice(monkeypatch):
    monkeypatch.setenv("USER", "nvidia")
    assert render.redact("nvidia-smi in /home/nvidia/env") == "nvidia-smi in /home/<user>/env"


def test_every_finding_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "deepspeech_tf/tools/doctor").rglob("*.py"))
    # An id opens a Finding, a (name, cause) pair, or follows the clues in the table of trial failures.
    in_code = set(
        re.findall(
            r'(?:(?:Finding|problem|warning|note)\(|name, cause = \(?|",?\),\n)\s*"([a-z]+(?:-[a-z]+)*)",', source
        )
    )
    table = (ROOT / "docs/gpu.md").read_text().partition("| `id` | Cause |")[2].partition("\n\n")[0]
    rows = (line.split("|")[1] for line in table.splitlines() if line.startswith("| `"))
    assert {name for row in rows for name in re.findall("`(.+?)`", row)} == in_code


# A TensorFlow that misbehaves


def test_tensorflow_missing(machine, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packages = tmp_path / "packages"
    packages.mkdir()
    for name in ("absl", "tqdm", "yaml"):  # nor is nvidia-ml-py there
        (packages / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    machine.env(PYTHONPATH=packages)
    command = [tmp_path / "env/bin/python", ROOT / "bin/doctor.py", "--json", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    [finding] = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["id"]) == (2, "tensorflow-missing")
    assert f"{tmp_path}/env/bin/python -m pip install 'tensorflow[and-cuda]" in finding["fix"]
    assert "slim installation" in finding["fix"] and "`pip install .`" in finding["fix"]


@pytest.mark.parametrize(
    ("package", "code", "name", "words"),
    [
        ("tensorflow", "import os; os.kill(os.getpid(), 4)", "tensorflow-crashes", "AVX"),
        ("tensorflow", "print('last words', flush=True); raise SystemExit(0)", "tensorflow-crashes", "last words"),
        ("keras", "raise ImportError('no optree')", "tensorflow-crashes", "importing Keras"),
        pytest.param("tensorflow", "import time; time.sleep(600)", "tensorflow-hangs", "importing", marks=SLOW),
        pytest.param("tensorflow", "while True: pass", "tensorflow-hangs", "no answer", marks=SLOW),
    ],
)
def test_broken_tensorflow_is_a_finding_even_without_a_gpu(machine, cli, package, code, name, words):
    machine.without_nvidia()
    machine.on_import(package, code)
    exit_code, verdict, findings = report(cli, "--timeout", 1.5 if "hangs" in name else 10)
    assert (exit_code, verdict, findings[0]["id"]) == (2, "tensorflow-broken", name)
    assert words in str(findings[0])


@pytest.mark.slow
def test_slow_import_that_keeps_working_is_not_called_a_hang(machine, cli):
    slow = "import time\nkept = []\nfor _ in range(30): kept.append(b'x' * 2**20); time.sleep(0.1)"
    machine.on_import("tensorflow", slow)
    assert report(cli, "--notrials", "--timeout", 1.5) == (0, "gpu", [])


@pytest.mark.parametrize("code", ["raise ImportError('undefined symbol')", "import os; os.abort()"])
def test_broken_tensorflow_io_is_only_a_warning(machine, cli, code):
    machine.on_import("tensorflow_io", code)
    exit_code, verdict, [finding] = report(cli, "--notrials")
    assert (exit_code, verdict, finding["id"]) == (0, "gpu", "tensorflow-io-broken")


def test_other_tensorflow_version_is_named(machine, cli):
    machine.write(machine.site / "keras/__init__.py", "__version__ = '2.15.0'")
    assert [finding["id"] for finding in report(cli, "--notrials")[2]] == ["tensorflow-version"]


def test_startup_check_does_not_import_tensorflow(machine, tmp_path):
    machine.on_import("tensorflow", f"open({str(tmp_path / 'imported')!r}, 'w')")
    done = python(
        "from deepspeech_tf.tools.doctor.startup import *; print(explain_no_gpu().present, review_gpus().findings)"
    )
    assert done.stdout == "True []\n"
    assert not (tmp_path / "imported").exists()


# The real TensorFlow


@pytest.mark.slow
def test_real_tensorflow_lists_and_skips_the_cards_that_the_rules_expect(machine):
    machine.cards(Card(), Card("T400", major=7, minor=5, cores=6), Card("GTX 980 Ti", major=5, minor=2))
    machine.with_real_tensorflow()
    result = run_script("doctor", "--json", "--notrials", "--timeout", 60)
    parsed = json.loads(result.out)
    seen = {row["link"]: row["seen"] for row in parsed["chain"]}
    assert (result.code, parsed["verdict"]) == (0, "gpu")
    assert seen["Devices"] == "CPU:0, GPU:0 (GeForce RTX 3060), GPU:1 (GTX 980 Ti)"
    causes = {finding["id"]: finding["cause"] for finding in parsed["findings"]}
    assert "T400" in causes["small-card-skipped"] and causes["card-too-old"].endswith("It is left out.")
    assert seen["TensorFlow"].startswith("2.22.")
    assert ("works" if importlib.util.find_spec("tensorflow_io") else "not installed") in seen["tensorflow-io"]


def test_build_is_read_from_the_headers(machine):
    headers = machine.site / "tensorflow/include/third_party/gpus"
    config = '#define TF_CUDA_VERSION "12.8.1"\n#define TF_CUDA_COMPUTE_CAPABILITIES 75, 120\n'
    machine.write(headers / "cuda/cuda_config.h", config)
    machine.write(headers / "cudnn/include/cudnn_version.h", "#define CUDNN_MAJOR 9\n#define CUDNN_MINOR 12\n")
    found = libraries.read_build()
    assert (found.cuda, found.cudnn, found.capabilities) == ((12, 8, 1), (9, 12), ((7, 5), (12, 0)))


@pytest.fixture(scope="module")
def real_trials():
    stages = []
    return trials.probe("CPU:1", on_wait=lambda stage, _: stages.append(stage)), stages


@pytest.mark.slow
def test_trials_run_on_a_logical_cpu_and_agree_with_the_first(real_trials):
    tried, stages = real_trials
    assert tried.failure is None
    assert [trial.name for trial in tried.done] == ["matrix product", "convolution", "LSTM step", "CTC loss"]
    assert all(trial.difference < 1e-5 and trial.seconds > 0 for trial in tried.done)
    assert "running the LSTM step on CPU:1" in stages
    # The check for cuDNN can fail: the CPU's LSTM and loss do not use it.
    lstm, ctc = [finding for finding in trial_rules.findings(tried) if finding.id == "slow-kernel"]
    assert ("LSTM" in lstm.cause, "CTC" in ctc.cause) == (True, True)


def test_lstm_trial_is_traced_with_cudnn_beside_a_gpu(monkeypatch):
    from deepspeech_tf.backend import tf
    from deepspeech_tf.tools.doctor import workloads

    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    real = tf.config.list_logical_devices
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: [gpu] if kind == "GPU" else real(kind))
    function, _ = workloads.trace(workloads.lstm_step, on_gpu=True)
    assert {"CudnnRNNV3", "CudnnRNNBackpropV3"} <= workloads.operations(function)


def test_comparison_notices_a_wrong_gradient():
    from deepspeech_tf.tools.doctor import workloads

    right = workloads.run(workloads.ctc, "CPU:0")
    losses, gradient = right.values
    off = dataclasses.replace(right, values=[losses, gradient * 1.1])
    assert workloads.difference(off, right) == pytest.approx(0.1, rel=1e-3)
    assert workloads.difference(dataclasses.replace(right, values=[losses, gradient * float("nan")]), right) is None


# What the trials show

GOOD = trials.Trial("matrix product", 0.002, 0.5, 0.1, 3e-4, "")


@pytest.mark.parametrize(
    ("change", "verdict", "names"),
    [
        ({}, "gpu", []),
        ({"difference": 0.2}, "gpu-unusable", ["wrong-result"]),
        ({"difference": None}, "gpu-unusable", ["wrong-result"]),
        ({"seconds": 0.3}, "gpu", ["gpu-slower-than-cpu"]),
    ],
)
def test_trial_results_decide_the_verdict(machine, monkeypatch, change, verdict, names):
    done = (dataclasses.replace(GOOD, **change),)
    monkeypatch.setattr(trials, "probe", lambda device, *_: trials.Trials(device, done))
    diagnosis = diagnose()
    assert (diagnosis.verdict, [finding.id for finding in diagnosis.findings]) == (verdict, names)
    assert "Trials on GPU:0  matrix product" in render.as_text(diagnosis)
    assert json.loads(render.as_json(diagnosis))["trials"][0]["cpu_seconds"] == 0.1


def test_gpu_that_is_listed_but_cannot_work_is_unusable(machine, cli):
    machine.cards(Card(), Card())  # the stand-in for TensorFlow can list them, and no more
    code, verdict, findings = report(cli)
    assert (code, verdict) == (2, "gpu-unusable")
    assert [(each["id"], each["severity"]) for each in findings] == [("trial-fails", "error")] * 2


@pytest.mark.parametrize(
    ("error", "log", "name"),
    [
        ("raised InternalError: CUDA_ERROR_INVALID_PTX", "", "no-kernels-for-card"),
        ("raised InternalError: CUDA_ERROR_INVALID_HANDLE", "", "no-kernels-for-card"),
        ("ended with code 1", "LLVM ERROR: PTX version 8.5 does not support target", "no-kernels-for-card"),
        ("raised ResourceExhaustedError: OOM", "", "memory-held"),
        ("raised UnknownError: JIT compilation failed", "E0] libdevice not found at ./x", "cuda-compiler-missing"),
        ("raised DNN library initialization failed", "E0] Loaded runtime CuDNN library: 9.1.0", "cudnn-too-old"),
        ("was killed by SIGABRT", "E0] Could not create cudnn handle", "cudnn-fails"),
        ("gave no answer for 180 s", "", "trial-hangs"),
    ],
)
def test_failed_trial_is_explained_from_its_error_or_log(error, log, name):
    failure = child.Failure("running the convolution on GPU:0", error, hung="no answer" in error)
    [finding] = trial_rules.findings(trials.Trials("GPU:0", (GOOD,), failure, log))
    assert finding.id == name and "convolution" in finding.evidence


@pytest.mark.slow
def test_all_reduce_is_tried_and_timed_on_logical_cpus():
    tried = trials.probe_all_reduce(["CPU:0", "CPU:1", "CPU:2"], patience_s=60)
    assert (tried.failure, tried.correct, tried.with_nccl) == (None, True, False)
    assert tried.bytes_per_second == pytest.approx(4 / 3 * trials.ALL_REDUCE_BYTES / tried.seconds)


@pytest.mark.parametrize(
    ("change", "verdict", "name", "words"),
    [
        ({}, "gpu", None, "All-reduce       GPU:0, GPU:1: 32 MiB in 4.0 ms with NCCL, a link of 67.1 Gbit/s"),
        ({"seconds": 0.2}, "gpu", "all-reduce-slow", "200 ms"),
        ({"with_nccl": False}, "gpu", "nccl-unused", "without NCCL"),
        ({"correct": False, "log": "x NCCL WARN No peer"}, "gpu-unusable", "all-reduce-fails", '"No peer"'),
        ({"failure": child.Failure("summing", "gave no answer", True)}, "gpu-unusable", "all-reduce-hangs", "P2P"),
        ({"failure": child.Failure("summing", "was killed by SIGBUS")}, "gpu-unusable", "shared-memory-small", "shm"),
    ],
)
@pytest.mark.slow
def test_all_reduce_decides_the_verdict_on_several_cards(machine, monkeypatch, change, verdict, name, words):
    machine.cards(Card(), Card())
    good = {"seconds": 0.004, "correct": True, "with_nccl": True}
    monkeypatch.setattr(trials, "probe", lambda device, *_: trials.Trials(device, (GOOD,)))
    monkeypatch.setattr(
        trials, "probe_all_reduce", lambda devices, *_: trials.AllReduce(tuple(devices), **good | change)
    )
    diagnosis = diagnose()
    assert (diagnosis.verdict, [finding.id for finding in diagnosis.findings]) == (verdict, [name] * bool(name))
    assert words in render.as_text(diagnosis)
    assert bool(json.loads(render.as_json(diagnosis))["all_reduce"]) == ("failure" not in change)


# The meter

SAMPLE = "from deepspeech_tf.tools.doctor.gpu_meter import *; meter = GpuMeter.open(); print(meter and meter.sample())"


def test_meter_reads_the_card_that_cuda_puts_first(machine):
    machine.cards(Card(), Card(utilisation=85, used_mib=1, total_mib=2, throttle=0x24), offered=[1, 0])
    assert python(SAMPLE).stdout == (
        "GpuSample(utilisation=0.85, memory_used_bytes=1048576, memory_total_bytes=2097152, throttling=('too hot',))\n"
    )


def test_meter_reads_every_card_in_use(machine):
    machine.cards(Card(utilisation=10), Card(utilisation=20), Card(utilisation=30))
    code = "print([meter and meter.sample().utilisation for meter in GpuMeter.open_all([2, 0, 3])])"
    assert python(f"{SAMPLE.partition(';')[0]}; {code}").stdout == "[0.3, 0.1, None]\n"


@pytest.mark.slow
def test_meter_does_without_what_a_card_cannot_say(machine):
    machine.cards(Card(utilisation=-1))
    assert "utilisation=None" in python(SAMPLE).stdout
    machine.cards(Card(memory_code=15))
    assert python(SAMPLE).stdout == "None\n"


@pytest.mark.parametrize("answers", [{"cu_init": 100}, {"nvml_init": 9}, {"nvml_init": CRASH}])
@pytest.mark.slow
def test_no_meter_and_no_crash_on_a_broken_driver(machine, answers):
    machine.answers(**answers)
    assert python(SAMPLE).stdout == "None\n"
