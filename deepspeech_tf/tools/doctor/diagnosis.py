"""The doctor's whole examination, from the hardware to real work on each GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

from deepspeech_tf import console
from deepspeech_tf.console import log
from deepspeech_tf.tools.doctor import startup
from deepspeech_tf.tools.doctor.child import PATIENCE_S
from deepspeech_tf.tools.doctor.finding import Finding
from deepspeech_tf.tools.doctor.machine import Machine, examine
from deepspeech_tf.tools.doctor.probes import framework, trials
from deepspeech_tf.tools.doctor.probes.trials import AllReduce, Trials
from deepspeech_tf.tools.doctor.rules import cards, software
from deepspeech_tf.tools.doctor.rules import trials as trial_rules

Verdict = Literal["gpu", "cpu", "no-gpu", "gpu-unusable", "tensorflow-broken"]


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    findings: list[Finding]  # the first broken link comes first
    device: str  # what was asked for: auto, gpu or cpu
    machine: Machine
    tensorflow: framework.Framework
    trials: list[Trials]
    all_reduce: AllReduce | None

    @property
    def usable(self) -> bool:
        return self.verdict in ("gpu", "cpu")


def diagnose(device: str = "auto", with_trials: bool = True, patience_s: float = PATIENCE_S) -> Diagnosis:
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(framework.probe, patience_s, with_gpus=device != "cpu")
        machine = examine(patience_s)
        seen = pending.result()
    fault = software.tensorflow_fault(machine, seen)
    found = _gpu_findings(machine, seen, tensorflow_looked=device != "cpu" and not fault)
    if device != "cpu" and _has_error(found) and seen.failure and seen.failure.stage == framework.LISTING:
        fault = None  # TensorFlow only met the broken driver that is already named

    tried, joined = [], None
    if with_trials and not fault and not _has_error(found):
        usable = cards.in_use(machine)
        for index in (each for each in range(len(seen.gpus)) if each in usable or not usable):
            tried.append(trials.probe(f"GPU:{index}", patience_s, _Progress()))
            found += trial_rules.findings(tried[-1])
        if len(tried) > 1 and not _has_error(found):
            joined = trials.probe_all_reduce([each.device for each in tried], patience_s, _Progress())
            found += trial_rules.of_all_reduce(joined, machine.host)

    verdict: Verdict
    if device == "cpu":
        verdict = "cpu"
        found = [replace(each, severity="warning") if each.severity == "error" else each for each in found]
    elif _has_error(found):
        verdict = "gpu-unusable"
    elif device == "gpu" and not seen.gpus and not machine.gpu_present:
        verdict, found = "no-gpu", [replace(each, severity="error") for each in found]
    else:
        verdict = "gpu" if seen.gpus else "cpu"
    found += filter(None, (fault, software.unsupported_version(machine, seen), software.io_fault(seen)))
    verdict = "tensorflow-broken" if fault else verdict
    return Diagnosis(verdict, startup.worst_first(found), device, machine, seen, tried, joined)


def _gpu_findings(machine: Machine, seen: framework.Framework, tensorflow_looked: bool) -> list[Finding]:
    if seen.gpus:
        return startup.with_gpus_listed(machine)
    link = startup.why_no_gpu(machine, seen.log) if tensorflow_looked else startup.broken_link(machine)
    return [link] if link else cards.findings(machine)


def _has_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


class _Progress:
    """A line for each trial, and more while one lasts."""

    def __init__(self) -> None:
        self.stage, self.next_line_s = "", 0.0

    def __call__(self, stage: str, seconds: float) -> None:
        if stage != self.stage:
            self.stage, self.next_line_s = stage, console.PLAIN_LINE_INTERVAL_S
            if stage.startswith(("running", "starting TensorFlow")):
                log.info("%s%s...", stage[0].upper(), stage[1:])
        elif seconds > self.next_line_s:
            self.next_line_s += console.PLAIN_LINE_INTERVAL_S
            log.info("Still at it after %s. A new card first compiles its kernels.", console.duration(seconds))
