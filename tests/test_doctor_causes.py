"""Each cause, planted on a simulated machine, is the one that the doctor's real probes name."""

# ruff: noqa: F811
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.devices.runtime import choose_cards
from deepspeech_tf.errors import UserError
from deepspeech_tf.tools.doctor import render, startup
from deepspeech_tf.tools.doctor.diagnosis import diagnose
from deepspeech_tf.tools.doctor.probes import framework, libraries
from simulated_machine import CRASH, HANG, PCI, Card, answer, compiled, machine  # noqa: F401

GTX_1060 = Card("GeForce GTX 1060", major=6, minor=1, cores=10, total_mib=3072, used_mib=100)


def examined(**options):
    """The stand-in for TensorFlow gets a process only if the test makes it misbehave. test_doctor.py starts it."""
    if answer("on_listing"):
        return diagnose(with_trials=False, **options)
    gpus = tuple(name for name in answer("listed").split(";") if name)
    seen = framework.Framework("2.22.0", "3.16.0", computes=True, gpus=gpus)
    with mock.patch.object(framework, "probe", return_value=seen):
        return diagnose(with_trials=False, **options)


def check(diagnosis, verdict, severity, name, words):
    """It is the only finding of its weight: no wall of maybes."""
    found = [finding for finding in diagnosis.findings if finding.severity == severity]
    assert (diagnosis.verdict, [finding.id for finding in found]) == (verdict, [name])
    assert found[0] is diagnosis.findings[0]
    assert found[0].cause and found[0].evidence and found[0].fix
    for word in words:
        assert word in str(found[0])
    return found[0]


def broken(name, *words, **options):
    return check(examined(**options), "gpu-unusable", "error", name, words)


def hindered(name, *words):
    return check(examined(), "gpu", "warning", name, words)


def absent(name, *words):
    diagnosis = examined()
    assert not diagnosis.machine.gpu_present
    return check(diagnosis, "cpu", "info", name, words)


def healthy():
    diagnosis = examined()
    assert (diagnosis.verdict, diagnosis.findings) == ("gpu", [])


def after_running(finding):
    """Apply the fix's `export` or `unset` line as a shell would. Returns LD_LIBRARY_PATH."""
    command = next(line for line in finding.fix.splitlines() if line.split()[0] in ("export", "unset"))
    script = f'{command}; printf %s "$LD_LIBRARY_PATH"'
    return subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout


# Healthy machines


def test_healthy_desktop_raises_no_alarm(machine):
    healthy()
    assert startup.review_gpus().findings == []


def test_healthy_container_raises_no_alarm_though_cdi_says_void_and_the_bus_is_hidden(machine):
    machine.in_container()
    machine.remove(PCI, "proc/driver")
    machine.env(NVIDIA_VISIBLE_DEVICES="void", CUDA_VISIBLE_DEVICES="0")
    machine.write("sys/fs/cgroup/cpu.max", "max 100000\n")
    healthy()


@pytest.mark.parametrize("container", [False, True])
@pytest.mark.slow
def test_healthy_wsl2_raises_no_alarm(machine, container):
    machine.in_wsl()
    if container:
        machine.in_container()
    healthy()


def test_working_compatibility_library_raises_no_alarm(machine):
    machine.remove("usr/lib/libcuda*")
    machine.place(compiled("driver.c"), machine.lib / "compat/libcuda.so.1")
    machine.env(LD_LIBRARY_PATH=f"{machine.lib}/compat:{machine.lib}")
    healthy()


@pytest.mark.parametrize("mask", [0x4, 0x2])
@pytest.mark.slow
def test_power_cap_and_default_clocks_are_not_called_throttling(machine, mask):
    machine.cards(Card(throttle=mask, clock=1500))
    healthy()


# No GPU


def test_machine_without_a_gpu_gets_one_sentence(machine):
    machine.without_nvidia()
    machine.pci_card(0x0AC0, driver="snd_hda_intel", kind="0x040300")  # NVIDIA's, but no GPU
    machine.env(CUDA_VISIBLE_DEVICES="")
    absent("no-gpu")
    assert startup.explain_no_gpu() == startup.NoGpu(False, "This machine has no NVIDIA GPU.")


@pytest.mark.parametrize(
    ("marker", "advice"),
    [
        (".dockerenv", "docker run --rm -it --gpus all"),
        ("run/.containerenv", "--device nvidia.com/gpu=all"),
        (".singularity.d", "--nv"),
    ],
)
@pytest.mark.slow
def test_container_with_no_sign_of_nvidia_still_gets_its_run_line(machine, marker, advice):
    machine.without_nvidia()
    machine.in_container(marker)
    absent("container-without-gpu", advice, "--gpus all")


def test_wsl2_without_a_windows_driver(machine):
    machine.in_wsl()
    machine.remove("usr/lib/wsl")
    machine.tensorflow_lists()
    absent("wsl-no-driver", "in Windows")


def test_macos(machine, monkeypatch):
    machine.without_nvidia()
    monkeypatch.setattr(sys, "platform", "darwin")
    absent("macos", "CPU")


def test_native_windows_with_an_nvidia_driver(machine, monkeypatch):
    machine.without_nvidia()
    machine.write("Windows/System32/nvcuda.dll")
    machine.env(SYSTEMROOT=machine.root / "Windows")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        broken("native-windows", "WSL2")


# Hardware and kernel driver


def test_card_without_any_driver(machine):
    machine.without_kernel_module()
    machine.without_driver_libraries()
    broken("no-driver", "10de:2504", "ubuntu-drivers install")


def test_module_not_loaded(machine):
    machine.without_kernel_module()
    broken("module-not-loaded", "dkms", "NVML returns 9")


@pytest.mark.parametrize(("state", "name"), [("\x01", "secure-boot"), ("\x00", "module-not-loaded")])
def test_secure_boot_is_blamed_only_when_on(machine, state, name):
    machine.without_kernel_module()
    machine.write("sys/firmware/efi/efivars/SecureBoot-8be4df61", f"\x06\0\0\0{state}")
    broken(name)


@pytest.mark.parametrize(("holder", "name"), [("nouveau", "nouveau"), ("vfio-pci", "vfio")])
def test_card_held_by_another_driver(machine, holder, name):
    machine.without_kernel_module(held_by=holder)
    broken(name, holder)


def test_old_card_is_not_told_to_install_a_driver(machine):
    machine.without_kernel_module(device=0x17C8)  # GTX 980 Ti
    broken("card-too-old", "Maxwell", "--device cpu")


def test_driver_after_580_on_pascal(machine):
    machine.without_kernel_module(device=0x1C03)  # GTX 1060
    machine.driver_libraries(machine.lib, "590.48.01")
    broken("driver-too-new", "590.48.01", "nvidia-driver-580")


def test_open_module_on_volta(machine):
    machine.pci_card(0x1DB4, driver="")
    machine.kernel_module("570.86.15", is_open=True)
    machine.cards()
    machine.cuda_fails(100)
    broken("driver-too-new", "open kernel module", "proprietary")


def test_driver_updated_without_a_reboot(machine):
    machine.kernel_module("550.120")
    machine.cuda_fails(803, nvml=18)
    broken("driver-mismatch", "550.120", "570.86.15", "sudo reboot")


def test_driver_too_old_though_it_starts(machine):
    machine.answers(cuda_version=11040, driver="470.256.02")
    machine.tensorflow_lists()
    broken("driver-too-old", "470.256.02", "11.4", "525")


def test_card_lost(machine):
    machine.cards(Card(code=15))
    machine.cuda_fails(100)
    broken("card-lost", "fallen off the bus")


def test_fabric_manager_not_running(machine):
    machine.cuda_fails(802)
    broken("fabric-not-ready", "nvidia-fabricmanager")


def test_uvm_broken_by_suspend_or_missing(machine):
    machine.cuda_fails(999)
    broken("uvm-broken", "modprobe -r nvidia_uvm")
    machine.remove("dev/nvidia-uvm")
    broken("uvm-broken", "nvidia-modprobe -c 0 -u")


def test_mig_without_an_instance(machine):
    machine.cards(Card("A100", mig=1))
    machine.cuda_fails(100)
    broken("mig-without-instance", "MIG-")


def test_linux_driver_inside_wsl2(machine):
    machine.in_wsl()
    machine.driver_libraries(machine.lib)
    machine.cuda_fails(100, nvml=9)
    broken("wsl-linux-driver", "apt purge")


def test_wsl2_without_its_gpu_device(machine):
    machine.in_wsl()
    machine.remove("dev/dxg")
    machine.cuda_fails(100, nvml=9)
    broken("wsl-no-driver", "/dev/dxg", "19044")


# Containers, permissions and variables


def test_container_started_without_gpus_on_a_host_that_has_one(machine):
    machine.in_container()
    machine.remove("dev/nvidia*")
    machine.without_driver_libraries()
    broken("container-without-gpu", "--gpus all", "--shm-size=1g", "deepspeech-tf doctor", "Container Toolkit")


def test_container_variable_withholds_the_devices(machine):
    machine.in_container()
    machine.remove("dev/nvidia0")
    machine.env(NVIDIA_VISIBLE_DEVICES="none")
    machine.cards()
    machine.cuda_fails(100)
    broken("container-withholds-gpu", "-e NVIDIA_VISIBLE_DEVICES=all")


def test_container_variable_withholds_libcuda(machine):
    machine.in_container()
    machine.remove("usr/lib/libcuda*")
    machine.tensorflow_lists()
    machine.env(NVIDIA_DRIVER_CAPABILITIES="utility")
    broken("container-withholds-gpu", "lacks compute")


@pytest.mark.parametrize(("container", "name"), [(True, "container-lost-gpu"), (False, "gpu-blocked")])
def test_device_files_barred_by_a_cgroup(machine, container, name):
    if container:
        machine.in_container()
    machine.refuse_device_files(errno.EPERM)
    machine.cuda_fails(100, nvml=999)
    broken(name, "EPERM")


def test_no_permission_on_the_device_files(machine):
    for node in machine.root.glob("dev/nvidia*"):
        node.chmod(0o660)
    machine.refuse_device_files(errno.EACCES)
    machine.cuda_fails(100, nvml=4)
    broken("no-permission", "0660", "usermod -aG")
    machine.in_container()
    broken("no-permission", f"--group-add {os.getegid()}")


@pytest.mark.parametrize("value", ["", "-1"])
def test_variable_hides_every_card(machine, value):
    machine.env(CUDA_VISIBLE_DEVICES=value)
    machine.cuda_fails(100)
    broken("gpus-hidden", "unset CUDA_VISIBLE_DEVICES", "RTX 3060")


@pytest.mark.parametrize(("value", "code"), [("1", 100), ("gpu0", 100), ("GPU-1234", 100), ("0,0", 101)])
@pytest.mark.slow
def test_variable_names_no_card(machine, value, code):
    machine.env(CUDA_VISIBLE_DEVICES=value)
    machine.cuda_fails(code)
    broken("visible-devices-invalid", "0: GeForce RTX 3060 (GPU-a0a0a0a0-", "PCI_BUS_ID")


def test_valid_variable_is_not_blamed(machine):
    machine.env(CUDA_VISIBLE_DEVICES="0")
    machine.cuda_fails(100)
    broken("cuda-fails")


def test_list_of_cards_cut_at_its_first_invalid_entry(machine):
    machine.cards(Card(), Card(), offered=[0])
    machine.env(CUDA_VISIBLE_DEVICES="0,5,1")
    hindered("visible-devices-invalid", 'from "5" onwards')


# libcuda


@pytest.mark.parametrize(("folder", "code", "name"), [("stubs", 34, "stub-libcuda"), ("compat", 804, "compat-libcuda")])
def test_wrong_libcuda_found_first(machine, folder, code, name):
    machine.place(compiled("driver.c"), machine.root / "my cuda" / folder / "libcuda.so.1")
    machine.env(LD_LIBRARY_PATH=f"{machine.root}/my cuda/{folder}/:{machine.lib}")
    machine.cuda_fails(code)
    assert after_running(broken(name, f"{folder}/libcuda.so.1")) == str(machine.lib)


def test_libcuda_missing_or_damaged(machine):
    machine.remove("usr/lib/libcuda*")
    machine.tensorflow_lists()
    broken("libcuda-missing", "not installed")
    machine.write("usr/lib/libcuda.so.1")
    broken("libcuda-missing", "file too short")


@pytest.mark.parametrize(
    ("code", "name"),
    [(34, "stub-libcuda"), (100, "container-without-gpu"), (803, "driver-mismatch"), (999, "cuda-fails")],
)
@pytest.mark.slow
def test_libcuda_that_loads_and_fails_is_reported_though_all_hardware_is_hidden(machine, code, name):
    machine.in_container()
    machine.remove(PCI, "proc/driver", "dev/nvidia*", "usr/lib/libnvidia-ml*")
    machine.cuda_fails(code)
    finding = broken(name, f"returns {code}")
    assert startup.explain_no_gpu() == startup.NoGpu(True, str(finding))


@pytest.mark.slow
def test_cuda_works_but_nvml_does_not(machine):
    machine.tensorflow_lists()
    machine.answers(nvml_init=18)
    broken("driver-mismatch", "NVML returns 18")
    machine.answers(nvml_init=CRASH)
    broken("nvml-fails", "SIGSEGV")
    machine.remove("usr/lib/libnvidia-ml*")
    machine.in_container()
    broken("nvml-fails", "NVML was not found", "NVIDIA_DRIVER_CAPABILITIES=compute,utility")


def test_crashing_driver(machine):
    machine.cuda_fails(CRASH, nvml=CRASH)
    machine.answers(on_listing="os.abort()")  # TensorFlow meets the same driver, and is not to blame
    finding = broken("driver-crashes", "cuInit", "SIGSEGV")
    assert startup.explain_no_gpu() == startup.NoGpu(True, str(finding))


@pytest.mark.slow
def test_hanging_driver(machine):
    machine.cuda_fails(HANG)
    broken("driver-hangs", "cuInit", patience_s=2)


# The TensorFlow build and the CUDA libraries


def test_cpu_wheel_over_the_gpu_wheel(machine):
    machine.tensorflow_build(cuda=False, distribution="tensorflow_cpu")
    machine.tensorflow_lists()
    broken("cpu-only-tensorflow", "uninstall -y tensorflow tensorflow-cpu", "tensorflow[and-cuda]")


def test_no_cuda_libraries(machine):
    shutil.rmtree(machine.site / "nvidia")
    machine.tensorflow_lists()
    finding = broken("cuda-library-missing", "libcudart.so.12", "libcudnn.so.9", "tensorflow[and-cuda]")
    assert startup.explain_no_gpu() == startup.NoGpu(True, str(finding))


def test_cudnn_8_where_9_is_needed(machine):
    folder = machine.site / "nvidia/cudnn/lib"
    (folder / "libcudnn.so.9").rename(folder / "libcudnn.so.8")
    machine.tensorflow_lists()
    assert "libcudart" not in str(broken("cuda-library-missing", "libcudnn.so.9", "libcudnn.so.8"))


@pytest.mark.slow
def test_libraries_in_another_site_folder_load_after_the_printed_fix(machine, monkeypatch):
    shutil.move(machine.site / "nvidia", machine.root / "user site/nvidia")
    monkeypatch.syspath_prepend(machine.root / "user site")
    machine.tensorflow_lists()
    machine.env(LD_LIBRARY_PATH=after_running(broken("cuda-library-missing", "not beside TensorFlow")))
    libraries = examined().machine.libraries
    assert len(libraries.all) == 7 and not libraries.broken


@pytest.mark.slow
def test_missing_dependency_of_a_library_is_named(machine):
    needed = compiled("library.c", "-Wl,-soname,libnvJitLink.so.12")
    needy = compiled("library.c", "-Wl,--no-as-needed", str(needed))
    machine.place(needy, machine.site / "nvidia/cusparse/lib/libcusparse.so.12")
    machine.tensorflow_lists()
    broken("cuda-library-broken", "libcusparse.so.12", "libnvJitLink.so.12")


def test_crashing_library(machine):
    machine.answers(cudnn=CRASH)
    machine.tensorflow_lists()
    broken("cuda-library-broken", "libcudnn.so.9", "SIGSEGV")


def test_older_cudnn_on_the_library_path_wins_over_pips(machine):
    machine.place(compiled("library.c"), machine.root / "torch/lib/libcudnn.so.9")
    machine.env(LD_LIBRARY_PATH=f"{machine.lib}:{machine.root}/torch/lib")
    machine.answers(cudnn=90100)
    finding = broken("cudnn-too-old", "torch/lib/libcudnn.so.9 is 9.1.0")
    assert after_running(finding) == str(machine.lib)
    assert startup.review_gpus().findings == [finding]


def test_new_cudnn_is_a_fault_only_on_pascal_and_volta(machine):
    machine.answers(cudnn=91100)
    machine.cards(Card("GeForce GTX 1660", major=7, minor=5))
    healthy()
    machine.cards(GTX_1060)
    assert startup.review_gpus().findings == [broken("cudnn-too-new", "9.11.0", "nvidia-cudnn-cu12==9.10.2.21")]


def test_cudnn_for_cuda_13(machine):
    machine.answers(cudnn_cuda=13000)
    hindered("cudnn-for-other-cuda", "CUDA 13", "--force-reinstall")


def test_missing_ptxas_is_a_warning_and_missing_libdevice_stops_training(machine):
    (machine.site / "nvidia/cuda_nvcc/bin/ptxas").unlink()
    hindered("cuda-compiler-missing", "ptxas", "nvidia-cuda-nvcc-cu12")
    shutil.rmtree(machine.site / "nvidia/cuda_nvcc")
    broken("cuda-compiler-missing", "libdevice", "nvidia-cuda-nvcc-cu12")
    with pytest.raises(UserError, match="libdevice"):
        choose_cards(DeviceOptions(train_cudnn=True), 1)


def test_the_compiler_is_looked_for_in_tensorflows_order(machine):
    def found():
        seen = libraries.probe(libraries.read_build())
        return Path(seen.ptxas).parents[1], Path(seen.libdevice).parents[2]

    assert found() == (machine.site / "nvidia/cuda_nvcc",) * 2
    machine.env(CUDA_HOME=machine.root / "home")
    for folder in ("opt/cuda", "usr/local/cuda", "home"):
        machine.toolkit(folder)
        assert found() == (machine.root / folder,) * 2
    machine.toolkit("path")
    machine.env(PATH=machine.root / "path/bin")
    assert found() == (machine.root / "path", machine.root / "home")
    assert f"ptxas: {machine.root}/path/bin/ptxas" in render.as_text(examined())


def test_tensorflows_log_is_quoted_when_nothing_else_explains_it(machine):
    machine.tensorflow_lists()
    machine.answers(on_listing="print('W0000 gpu_device.cc:1] Skipping registering GPU devices...')")
    broken("tensorflow-sees-no-gpu", '"Skipping registering GPU devices..."')


# Cards


@pytest.mark.slow
def test_old_card_is_left_out_unless_it_is_named_or_alone(machine):
    old = Card("Tesla K80", major=3, minor=7)
    machine.cards(old)
    broken("card-too-old", "3.7")
    machine.cards(old, Card())
    assert choose_cards(DeviceOptions(train_cudnn=True), 2) == ([1], "")
    machine.cards(old, Card(), offered=[1, 0])
    hindered("card-too-old", "GPU 1 (Tesla K80)", "It is left out")
    assert choose_cards(DeviceOptions(), 2) == ([0], "")
    with pytest.raises(UserError, match="too old"):
        choose_cards(DeviceOptions(gpus="all"), 2)
    assert startup.review_gpus([0]).findings == []
    assert [finding.severity for finding in startup.review_gpus([1]).findings] == ["error"]


def test_small_card_is_skipped_only_beside_a_larger_one(machine):
    small = Card("T400", major=7, minor=5, cores=6)
    machine.cards(small)
    healthy()
    machine.cards(Card(), small)
    machine.tensorflow_lists("GeForce RTX 3060")
    hindered("small-card-skipped", "TF_MIN_GPU_MULTIPROCESSOR_COUNT=6")


def test_threshold_that_skips_every_card(machine):
    machine.env(TF_MIN_GPU_MULTIPROCESSOR_COUNT=40)
    machine.tensorflow_lists()
    broken("small-card-skipped", "TF_MIN_GPU_MULTIPROCESSOR_COUNT=28")


def test_card_newer_than_the_wheel(machine):
    machine.cards(Card("GeForce RTX 5070", major=12, minor=0))
    hindered("kernels-compiled-at-start", "12.0", "CUDA_CACHE_MAXSIZE")


def test_cards_that_tensorflow_cannot_compile_for_are_never_used(machine):
    machine.cards(Card("B200", major=10, minor=0), Card("B300", major=10, minor=3), Card("GB10", major=12, minor=1))
    diagnosis = examined()
    errors = [finding.id for finding in diagnosis.findings if finding.severity == "error"]
    assert (diagnosis.verdict, errors) == ("gpu-unusable", ["no-kernels-for-card"] * 3)
    assert choose_cards(DeviceOptions(), 3)[0] == []
    with pytest.raises(UserError, match=r"\(B200\) is too new"):
        choose_cards(DeviceOptions(train_cudnn=True), 3)


def test_h100_needs_driver_555_and_older_cards_do_not(machine):
    machine.answers(cuda_version=12040, driver="550.120")
    machine.cards(Card("RTX 4090", major=8, minor=9))
    healthy()
    machine.cards(Card("H100", major=9, minor=0))
    assert startup.review_gpus().findings == [broken("driver-too-old", "H100", "550.120", "555 or later")]
    machine.answers(cuda_version=12050, driver="555.42.06")
    healthy()


def test_card_without_tensor_cores(machine):
    machine.cards(GTX_1060)
    check(examined(), "gpu", "info", "no-tensor-cores", ["float32"])


def test_memory_holders_are_named_on_the_right_card(machine):
    machine.write("proc/4242/comm", "ollama\n")
    machine.cards(Card("Idle card"), Card(used_mib=8192, holder=4242), offered=[1])
    hindered("memory-held", "4.0 GiB of 12.0 GiB free", "ollama (pid 4242) 8.0 GiB")


def test_card_filled_from_outside_the_container(machine):
    machine.cards(Card(used_mib=12200))
    broken("memory-held", "88 MiB", "not visible from here")


def test_our_own_memory_is_not_blamed_on_others(machine):
    machine.cards(Card(used_mib=12200, holder=os.getpid()))
    assert startup.review_gpus().findings == []


def test_compute_modes(machine):
    machine.cards(Card(mode=2))
    broken("compute-prohibited", "--compute-mode=DEFAULT")
    machine.cards(Card(mode=3, holder=77))
    hindered("card-taken", "pid 77")


@pytest.mark.parametrize(("mask", "words"), [(0x48, "too hot."), (0x88, "power supply"), (0x2, "clocks set low")])
def test_throttling(machine, mask, words):
    machine.cards(Card(throttle=mask, clock=600))
    hindered("throttled", words, "600 of 1900 MHz")


@pytest.mark.parametrize(("name", "value"), [("CUDA_LAUNCH_BLOCKING", 1), ("TF_XLA_FLAGS", "--tf_xla_auto_jit=2")])
def test_slow_setting(machine, name, value):
    machine.env(**{name: value})
    hindered("slow-setting", f"unset {name}")


def test_cpu_quota(machine):
    machine.write("sys/fs/cgroup/cpu.max", "50000 100000\n")
    hindered("cpu-quota", "0.5")


# Several cards


@pytest.mark.slow
def test_several_like_cards_raise_no_alarm_and_unlike_ones_do(machine):
    machine.cards(Card(), Card())
    machine.write("dev/shm/file")
    machine.write("sys/class/net/eth0/mtu")
    machine.env(NCCL_SOCKET_IFNAME="ib,eth")
    healthy()
    machine.cards(Card(), Card("GeForce RTX 4090"))
    hindered("cards-differ", "GPU 1 (GeForce RTX 4090)", "--gpus")
    assert startup.review_gpus([1]).findings == []


@pytest.mark.slow
def test_nccl_matters_only_beside_several_cards(machine):
    shutil.rmtree(machine.site / "nvidia/nccl")
    healthy()
    assert [finding.id for finding in startup.review_gpus(with_others=True).findings] == ["nccl-missing"]
    machine.cards(Card(), Card())
    hindered("nccl-missing", "libnccl.so.2", "nvidia-nccl-cu12")


def test_nccl_is_told_of_an_interface_that_is_not_there(machine):
    machine.cards(Card(), Card())
    machine.write("sys/class/net/eth0/mtu")
    machine.env(NCCL_SOCKET_IFNAME="=eth")
    hindered("nccl-interface", "There are: eth0")


def test_dockers_default_shared_memory(machine, monkeypatch):
    machine.cards(Card(), Card())
    machine.in_container()
    usage = shutil.disk_usage(machine.root)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=64 * 2**20))
    hindered("shared-memory-small", "64 MiB", "--shm-size=1g")


def test_mig_instances_that_cuda_does_not_offer(machine):
    machine.cards(Card("A100", mig=1, instances=3))
    hindered("mig-instances-unused", "3 instances")
