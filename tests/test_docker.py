"""The image's parts, without building it. `make docker-check` builds it."""

import configparser
import dataclasses
import os
import re
import runpy
import subprocess
import sys
import venv

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from deepspeech_tf.config.devices import DEVICE_VARIABLE
from deepspeech_tf.tools.doctor.probes import libraries
from deepspeech_tf.tools.doctor.rules import fixes
from helpers import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()
ENTRYPOINT = ROOT / "docker/entrypoint.py"
IMAGE = {"python_version": "3.12", "python_full_version": "3.12.0", "sys_platform": "linux"}
KEPT_VARIABLES = ("XDG_DATA_HOME", "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR")


def requirements(text):
    """Those that apply in the image, by name."""
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    parsed = (Requirement(line) for line in lines if line and not line.startswith("-"))
    return {canonicalize_name(each.name): each for each in parsed if not each.marker or each.marker.evaluate(IMAGE)}


@pytest.fixture(scope="module")
def locked():
    versions = {}
    for name, requirement in requirements((ROOT / "docker/requirements.lock").read_text()).items():
        (pin,) = requirement.specifier
        assert pin.operator == "==", name
        versions[name] = pin.version
    return versions


def test_the_lock_satisfies_setup_cfg(locked):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    wanted = requirements(setup["options"]["install_requires"] + "\n" + setup["options.extras_require"]["gpu"])
    unmet = [str(each) for name, each in wanted.items() if name not in locked or locked[name] not in each.specifier]
    assert unmet == [], "run: bash docker/lock.sh"


def test_the_lock_agrees_with_requirements_txt(locked):
    pinned = requirements((ROOT / "requirements.txt").read_text())
    common = pinned.keys() & locked.keys()
    assert {"tensorflow", "keras", "numpy"} <= common
    assert [name for name in common if locked[name] not in pinned[name].specifier] == [], "run: bash docker/lock.sh"


def test_the_lock_holds_every_cuda_library_and_the_cudnn_that_the_doctor_advises(locked):
    packages = {f"nvidia-{folder.replace('_', '-')}-cu12" for folder in libraries.REQUIRED.values()}
    assert packages | {"nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12"} <= locked.keys()
    assert f"nvidia-cudnn-cu12=={locked['nvidia-cudnn-cu12']}" == fixes.CUDNN_PIN


def test_the_image_insists_on_a_gpu_and_is_not_root():
    assert f"{DEVICE_VARIABLE}=gpu" in DOCKERFILE
    assert re.findall(r"^USER (.*)", DOCKERFILE, re.MULTILINE) == ["1000:1000"]


def test_the_docs_give_the_run_line_that_the_doctor_prints():
    docs = (ROOT / "docs/docker.md").read_text()
    assert fixes.DOCKER_RUN in docs
    assert fixes.PODMAN_RUN in docs


def build_faults(cudnn, **changes):
    healthy = [libraries.Library(name, f"/lib/{name}") for name in libraries.REQUIRED if name != libraries.CUDNN]
    every = (*healthy, libraries.Library(libraries.CUDNN, **cudnn))
    found = libraries.Libraries(every, ptxas="/bin/ptxas", libdevice="/lib/libdevice")
    faults = runpy.run_path(str(ROOT / "docker/check_libraries.py"))["faults"]
    return " ".join(faults(libraries.Build(folder="tensorflow"), dataclasses.replace(found, **changes)))


def test_the_build_accepts_only_a_cudnn_of_the_right_series_that_loads_and_finds_nvrtc(tmp_path):
    venv.create(tmp_path, symlinks=True)
    [site] = tmp_path.glob("lib/python*/site-packages")
    for library in ("cudnn/lib/libcudnn.so.9", "cuda_nvrtc/lib/libnvrtc.so.12"):
        (site / "nvidia" / library).parent.mkdir(parents=True)
        (site / "nvidia" / library).touch()
    right = {"path": str(site / "nvidia/cudnn/lib/libcudnn.so.9"), "version": (9, 10, 2)}
    assert "would not find ../../nvrtc/lib" in build_faults(right)
    [link] = re.findall(r"^RUN (ln .*nvrtc.*)", DOCKERFILE, re.MULTILINE)
    subprocess.run(link, shell=True, check=True, env={"PATH": f"{tmp_path}/bin:{os.defpath}"})
    assert build_faults(right) == ""
    assert "ptxas is missing" in build_faults(right, ptxas="")
    assert "libcudnn.so.9 does not load: absent" in build_faults({"error": "absent"})
    assert "cuDNN is 9.9.0" in build_faults({**right, "version": (9, 9, 0)})
    assert "cuDNN is 9.11.0" in build_faults({**right, "version": (9, 11, 0)})


@pytest.fixture
def entrypoint(tmp_path, monkeypatch):
    """Its namespace, in an empty folder, with an environment of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"PATH": os.defpath})
    namespace = runpy.run_path(str(ENTRYPOINT))["main"].__globals__
    namespace["MOUNTS"] = tmp_path / "mountinfo"
    namespace["MOUNTS"].write_text(f"1 0 0:1 / / rw - overlay overlay rw\n2 1 8:1 /me {tmp_path} rw - ext4 sda rw\n")
    return namespace


@pytest.mark.parametrize("words", [["train", "--epochs", "1"], ["export"], ["--help"], ["trian"], []])
def test_a_command_or_a_typo_goes_to_deepspeech_tf(entrypoint, words):
    assert entrypoint["resolve"](words) == ["deepspeech-tf", *words]


@pytest.mark.parametrize("words", [["sh", "-c", "ls"], ["./mine.sh"]])
def test_a_program_runs_as_itself(entrypoint, words):
    assert entrypoint["resolve"](words) == words


def test_a_bin_script_is_the_mounted_one_or_else_the_images(entrypoint, tmp_path, capsys):
    resolve = entrypoint["resolve"]
    assert resolve(["python", "bin/train.py", "--help"]) == [sys.executable, str(ROOT / "bin/train.py"), "--help"]
    assert "runs the image's" in capsys.readouterr().err
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/train.py").touch()
    assert resolve(["bin/train.py"]) == ["bin/train.py"]


def test_default_folders_go_into_the_mount_unless_the_user_chose_others(entrypoint, tmp_path, capsys):
    os.environ["XDG_CACHE_HOME"] = "/mine"
    entrypoint["keep_files"](tmp_path)
    inside = [name for name in KEPT_VARIABLES if os.environ[name].startswith(str(tmp_path))]
    assert inside == ["XDG_DATA_HOME", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR"]
    assert capsys.readouterr().err == ""


def test_a_hugging_face_cache_that_is_mounted_in_the_home_is_used(entrypoint, tmp_path):
    os.environ["HOME"] = str(tmp_path / "home")
    entrypoint["keep_files"](tmp_path)
    assert "HF_HOME" not in os.environ
    (cache := tmp_path / "home" / ".cache" / "huggingface").mkdir(parents=True)
    entrypoint["keep_files"](tmp_path)
    assert os.environ["HF_HOME"] == str(cache)


def test_with_no_mount_it_warns_that_checkpoints_will_be_lost(entrypoint, tmp_path, capsys):
    entrypoint["keep_files"](tmp_path / "unmounted")
    warning = capsys.readouterr().err
    assert '-v "$PWD:' in warning
    assert "checkpoints are lost" in warning
    assert not set(KEPT_VARIABLES) & set(os.environ)


def test_the_entry_point_becomes_the_program_so_that_signals_reach_it():
    with subprocess.Popen([sys.executable, ENTRYPOINT, "sh", "-c", "echo $$; exit 7"], stdout=subprocess.PIPE) as shell:
        assert int(shell.communicate()[0]) == shell.pid
    assert shell.returncode == 7
