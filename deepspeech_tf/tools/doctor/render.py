"""A diagnosis as text for a terminal, as JSON, and as Markdown for a forum."""

import contextlib
import getpass
import json
import os
import platform
import re
import shlex
import socket
from collections.abc import Iterator
from dataclasses import asdict

from deepspeech_tf import __version__, console
from deepspeech_tf.tools.doctor.diagnosis import Diagnosis
from deepspeech_tf.tools.doctor.finding import UNLIMITED_WIDTH, describe, dotted, size
from deepspeech_tf.tools.doctor.machine import Machine
from deepspeech_tf.tools.doctor.probes.framework import Framework
from deepspeech_tf.tools.doctor.rules import cards, trials

FORMAT_VERSION = 1
_HEADINGS = {"error": "Problem", "warning": "Warning", "info": "Note"}

Row = tuple[str, str]
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|PASS$|KEY|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
# Accounts and hosts with these names identify nobody, and replacing the words would garble the advice.
_COMMON_NAMES = frozenset(
    "root user admin ubuntu debian linux localhost docker nvidia cuda gpu cpu python tensorflow keras "  # noqa: SIM905
    "deepspeech host container machine train test app dev lib usr home workspace doctor".split()
)


def summary(diagnosis: Diagnosis) -> str:
    if diagnosis.verdict == "gpu":
        name = " and the ".join(diagnosis.tensorflow.gpus)
        if diagnosis.trials:
            return f"The GPU is usable: training will run on the {name}."
        return f"TensorFlow lists the {name}, and nothing speaks against it. No work was tried on it."
    if diagnosis.verdict == "cpu":
        why = "as --device cpu asks" if diagnosis.device == "cpu" else "since there is no NVIDIA GPU to use"
        return f"TensorFlow works. Training will run on the CPU, {why}."
    return {
        "no-gpu": "--device gpu cannot be met: there is no NVIDIA GPU to use.",
        "gpu-unusable": "The NVIDIA GPU cannot be used until the problem above is fixed.",
        "tensorflow-broken": "TensorFlow does not work, so nothing can be trained, even on the CPU.",
    }[diagnosis.verdict]


def rows(diagnosis: Diagnosis) -> list[Row]:
    """What was seen at each link of the chain."""
    found = [*_driver_rows(diagnosis.machine), *_software_rows(diagnosis.machine, diagnosis.tensorflow)]
    for tried in diagnosis.trials:
        for trial in tried.done:
            times = f"{trial.seconds * 1e3:.1f} ms (CPU {trial.cpu_seconds * 1e3:.1f} ms"
            times += f", first run {console.duration(trial.first_seconds)})"
            kernel = " with cuDNN" if trial.kernel else ""
            found.append((f"Trials on {tried.device}", f"{trial.name}{kernel}: {times}, {trials.agreement(trial)}"))
    if (joined := diagnosis.all_reduce) and not joined.failure:
        took = f"{size(joined.size_bytes)} in {joined.seconds * 1e3:.1f} ms{' with NCCL' if joined.with_nccl else ''}"
        link = f"a link of {joined.bytes_per_second * 8 / 1e9:.1f} Gbit/s"
        found.append(("All-reduce", f"{', '.join(joined.devices)}: {took}, {link}"))
    return found


def _driver_rows(machine: Machine) -> Iterator[Row]:
    host, cuda = machine.host, machine.cuda
    system = f"{platform.system()} {host.kernel or platform.release()}{' (WSL)' if host.wsl else ''}"
    yield "System", f"{system}, Python {platform.python_version()}, deepspeech-tf {__version__}"
    if host.platform != "linux":
        return
    for line in [str(card) for card in host.pci_cards] or ["no NVIDIA card is visible on the PCI bus"]:
        yield "Hardware", line
    version = machine.nvml.driver_version or host.module_version or "none seen"
    yield "Kernel driver", f"{version} (open module)" if host.open_module else version
    if host.container:
        yield "Container", f"{host.container}, with {', '.join(host.nodes) or 'no GPU device file'}"
    for name, value in host.variables.items():
        yield "Environment", f"{name}={shlex.quote(value)}"
    serves = f" It serves CUDA up to {dotted(cuda.version)}." if cuda.version else ""
    yield "libcuda", f"{cuda}{serves}"
    if (machine.nvml.code != 0 or machine.nvml.failure) and machine.gpu_present:
        yield "NVML", str(machine.nvml)
    shown = []
    for card in cuda.cards:
        shown.append(machine.nvml.card(card.uuid))
        yield f"GPU {card.index}", f"{card.name}, compute capability {dotted(card.capability)}"
        yield f"GPU {card.index}", cards.memory_use(shown[-1]) if shown[-1] else "Its memory cannot be read."
    for state in machine.nvml.cards:
        if state not in shown and state.mig_instances is None:
            what = f"{state.name}. {cards.memory_use(state)}" if state.name else f"NVML returns {state.code}."
            yield "Not offered", f"nvidia-smi's card {state.index}: {what}"


def _software_rows(machine: Machine, seen: Framework) -> Iterator[Row]:
    build = machine.build
    if not build.folder and not seen.version:
        yield "TensorFlow", "not installed"
        return
    made_for = "the CPU only"
    if build.with_cuda:
        capabilities = ", ".join(map(dotted, build.capabilities))
        made_for = f"CUDA {dotted(build.cuda)}, cuDNN {dotted(build.cudnn)}, capabilities {capabilities}"
    versions = f"{seen.version} with Keras {seen.keras_version}" if seen.keras_version else "does not import"
    yield "TensorFlow", f"{versions}, built for {made_for}"
    for library in machine.libraries.all:
        loaded = f"{dotted(library.version)} {library.path}".strip()
        yield "CUDA libraries", f"{library.name}: {'not found' if library.missing else library.error or loaded}"
    if machine.libraries.all:
        yield "CUDA compiler", f"ptxas: {machine.libraries.ptxas or 'not found'}"
        yield "CUDA compiler", f"libdevice: {machine.libraries.libdevice or 'not found'}"
    if seen.computes:
        gpus = [f"GPU:{index} ({name})" for index, name in enumerate(seen.gpus)]
        yield "Devices", ", ".join(["CPU:0", *gpus])
        yield "tensorflow-io", _io_state(seen)


def _io_state(seen: Framework) -> str:
    if seen.io_error or seen.failure:
        return "broken"
    if not seen.io_version:
        return "not installed (it has no wheel after Python 3.12); only --trim_silence needs it"
    unused = "" if seen.io_compiled else "; its compiled operations do not load, and are not needed"
    return f"{seen.io_version}, works for --trim_silence{unused}"


def as_text(diagnosis: Diagnosis, width: int = UNLIMITED_WIDTH) -> str:
    table, previous = [], ""
    for link, text in rows(diagnosis):
        table.append(("" if link == previous else link, text))
        previous = link
    findings = [describe(finding, f"{_HEADINGS[finding.severity]}: ", width) for finding in diagnosis.findings]
    # Process names and other programs' errors are quoted, and must not steer the terminal.
    return console.escaped("\n\n".join([console.table(table), *findings, console.wrap(summary(diagnosis), width)]))


def as_json(diagnosis: Diagnosis) -> str:
    report: dict[str, object] = {
        "version": FORMAT_VERSION,
        "verdict": diagnosis.verdict,
        "summary": summary(diagnosis).replace("the problem above", "the first finding"),
        "findings": [asdict(finding) for finding in diagnosis.findings],
        "chain": [{"link": link, "seen": text} for link, text in rows(diagnosis)],
        "trials": [{"device": each.device, **asdict(trial)} for each in diagnosis.trials for trial in each.done],
        "all_reduce": None,
    }
    if (joined := diagnosis.all_reduce) and not joined.failure:
        report["all_reduce"] = {name: value for name, value in asdict(joined).items() if name not in ("failure", "log")}
    return json.dumps(report, indent=2)


def as_markdown(diagnosis: Diagnosis) -> str:
    """All that the machine said goes in one code block, where no forum reads it as markup."""
    body = redact(as_text(diagnosis))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    names = "".join(f", `{finding.id}`" for finding in diagnosis.findings)
    heading = f"### deepspeech-tf doctor\n\nVerdict: **{diagnosis.verdict}** (`--device {diagnosis.device}`){names}"
    return f"{heading}\n\n{fence}text\n{body}\n{fence}"


def _user_names() -> set[str]:
    names = {os.environ.get(name, "") for name in ("USER", "LOGNAME", "USERNAME", "SUDO_USER")}
    with contextlib.suppress(KeyError, OSError, ImportError):  # a container's user may have no name
        names.add(getpass.getuser())
    return names


def _host_names() -> set[str]:
    names = {socket.gethostname(), os.environ.get("HOSTNAME", "")}
    return names | {name.partition(".")[0] for name in names}


def redact(text: str) -> str:
    """Take what identifies a person or a machine out of text that will be posted in public."""
    # TensorFlow's errors are quoted, and anything can end up in those.
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= 6:
            text = text.replace(value, "<secret>")
    text = re.sub(r"(?<=://)[^/\s@]+@", "<secret>@", text)
    home = os.path.expanduser("~").rstrip("/\\")
    if home:
        text = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", text)
    # Other people's folders, and Windows's as WSL2 sees them, whose names may hold spaces.
    text = re.sub(r"([/\\](?:home|Users)[/\\])(?:[^/\\:\n]+(?=[/\\])|[\w.-]+)", r"\1<user>", text)
    for names, mask in ((_host_names(), "<host>"), (_user_names(), "<user>")):
        for name in sorted(names, key=len, reverse=True):
            if len(name) > 1 and name.lower() not in _COMMON_NAMES:
                text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", mask, text)
    return re.sub(r"\b(GPU|MIG)-[0-9a-f]{8}[0-9a-f-]*", r"\1-<uuid>", text)
