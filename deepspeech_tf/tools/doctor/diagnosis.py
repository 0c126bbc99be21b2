"""The doctor's whole examination, from the hardware to real work on each GPU."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from deepspeech_tf import console
from deepspeech_tf.console import log
from deepspeech_tf.tools.doctor.child import PATIENCE_S
from deepspeech_tf.tools.doctor.finding import Finding
from deepspeech_tf.tools.doctor.machine import Machine, examine
from deepspeech_tf.tools.doctor.probes import all_reduce, framework, trials
from deepspeech_tf.tools.doctor.rules import cards, chain, several, software
from deepspeech_tf.tools.doctor.rules import trials as trial_rules

Verdict = Literal["gpu", "cpu", "no-gpu", "gpu-unusable", "tensorflow-broken"]


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    findings: list[Finding]  # the first broken link comes first
    device: str  # what was asked for: auto, gpu or cpu
    machine: Machine
    tensorflow: framework.Framework
    trials: list[trials.Trials]
    all_reduce: all_reduce.AllReduce | None

    @property
    def usable(self) -> bool:
        return self.verdict in ("gpu", "cpu")


def diagnose(device: str = "auto", with_trials: bool = True, patience_s: float = PATIENCE_S) -> Diagnosis:
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(framework.probe, patience_s, with_gpus=device != "cpu")
        machine = examine(patience_s)
        seen = pending.result()
    fault = software.tensorflow_fault(machine, seen)
    found = _gpu_findings(machine, seen, asked=device != "cpu" and not fault)
    if device != "cpu" and _has_error(found) and seen.failure and seen.failure.stage == framework.LISTING:
        fault = None  # TensorFlow only met the broken driver that is already named

    tried, joined = [], None
    if with_trials and not fault and not _has_error(found):
        sound = cards.in_use(machine)
        for index in (each for each in range(len(seen.gpus)) if each in sound or not sound):
            tried.append(trials.probe(f"GPU:{index}", patience_s, _Progress()))
            found += trial_rules.findings(tried[-1])
        if len(tried) > 1 and not _has_error(found):
            joined = all_reduce.probe([each.device for each in tried], patience_s, _Progress())
            found += several.of_all_reduce(joined, machine.host)

    verdict: Verdict
    if device == "cpu":
        verdict = "cpu"
        found = [_with(each, "warning") if each.severity == "error" else each for each in found]
    elif _has_error(found):
        verdict = "gpu-unusable"
    elif device == "gpu" and not seen.gpus and not machine.gpu_present:
        verdict, found = "no-gpu", [_with(each, "error") for each in found]
    else:
        verdict = "gpu" if seen.gpus else "cpu"
    found += filter(None, (fault, software.unsupported_version(machine, seen), software.io_fault(seen)))
    verdict = "tensorflow-broken" if fault else verdict
    return Diagnosis(verdict, chain.worst_first(found), device, machine, seen, tried, joined)


def _gpu_findings(machine: Machine, seen: framework.Framework, asked: bool) -> list[Finding]:
    """`asked`: whether TensorFlow had its say on the GPUs."""
    if seen.gpus:
        return chain.with_gpus_listed(machine)
    link = chain.why_no_gpu(machine, seen.log) if asked else chain.broken_link(machine)
    return [link] if link else cards.findings(machine)


def _has_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _with(finding: Finding, severity: Literal["error", "warning"]) -> Finding:
    return dataclasses.replace(finding, severity=severity)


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
