"""Figures -> the one thing most worth changing, and the report around it."""

import dataclasses
import json
from collections.abc import Sequence

from deepspeech_tf import console
from deepspeech_tf.console import count, duration
from deepspeech_tf.models.family import Family
from deepspeech_tf.tools.doctor.gpu_meter import GpuSample
from deepspeech_tf.tools.speed.figures import Figures
from deepspeech_tf.training.monitor import Advisor, Hint

FORMAT_VERSION = 1
_WASTEFUL_PADDING = 0.25
_EFFICIENT_FRACTION = 0.3  # of the attainable FLOP/s; an LSTM's small products seldom pass a half


def judge(figures: Figures, gpu_samples: Sequence[GpuSample], advisor: Advisor, family: Family) -> Hint:
    """Faults come first, since they distort every other figure."""
    gpu = figures.gpu
    if figures.traces > 1:
        return Hint(
            "retracing",
            f"The step was traced {figures.traces} times instead of once, and each trace takes seconds.",
            "No flag causes this. If you changed the code, give the step an input signature with open batch and "
            "time axes; otherwise please report it.",
        )
    if gpu and not gpu.cudnn and family.recurrent_kind:
        return Hint("no_cudnn", "The recurrent layers are not running on cuDNN.", "Run `deepspeech-tf doctor`.")
    hint = advisor.hint(figures.input_wait_share, gpu_samples)
    if hint and hint.id in ("memory", "input", "throttling"):
        return hint
    if figures.padding_share > _WASTEFUL_PADDING:
        return Hint(
            "padding",
            f"{figures.padding_share:.0%} of the frames are padding, since each batch mixes short and long clips.",
            f"Lower {advisor.batch_flag}, or cut the few longest clips.",
        )
    if hint:
        return hint
    if gpu and gpu.cpu_step_audio_seconds_per_second > figures.step_audio_seconds_per_second / 1.5:
        return Hint("gpu_no_faster", "The GPU is hardly faster than the CPU at this size.", advisor.larger_batches)
    fraction = figures.achieved_flops / figures.attainable_flops
    if fraction < _EFFICIENT_FRACTION:
        cause = f"The step's operations are small, and reach only {fraction:.0%} of what the device can do."
        return Hint("small_operations", cause, advisor.larger_batches)
    return Hint(
        "compute",
        f"Nothing is wrong: the step itself takes the time, at {fraction:.0%} of what the device can do.",
        f"Only less work or {'a faster' if gpu else 'a'} GPU will help: lower {family.size_flag} or --epochs, "
        "or fine-tune with --freeze_source_layers.",
    )


def to_json(figures: Figures, verdict: Hint) -> str:
    record = {"format_version": FORMAT_VERSION, "verdict": vars(verdict), **dataclasses.asdict(figures)}
    return json.dumps(record, indent=2)


def to_text(figures: Figures, verdict: Hint) -> str:
    whole_s = sum(figures.phase_seconds.values())
    rows = {
        "Device": figures.device,
        "First step, with set-up": duration(figures.first_step_seconds),
        "Input pipeline alone": f"{figures.input_audio_seconds_per_second:,.1f} audio s/s",
        "Step alone, from memory": f"{figures.step_audio_seconds_per_second:,.1f} audio s/s",
        "Both together": f"{figures.together_audio_seconds_per_second:,.1f} audio s/s, "
        f"{figures.input_wait_share:.0%} of the time waiting for input",
        "One step": ", ".join(
            f"{name} {seconds * 1000:.0f} ms ({seconds / whole_s:.0%})"
            for name, seconds in figures.phase_seconds.items()
        ),
        "Padding": f"{figures.padding_share:.1%} of the frames",
        "Traced": count(figures.traces, "time"),
        "Arithmetic": f"{figures.achieved_flops / 1e9:,.1f} GFLOP/s, of {figures.attainable_flops / 1e9:,.1f} "
        "in one large matrix product",
    }
    if figures.peak_memory_bytes:
        rows["Peak memory"] = f"{figures.peak_memory_bytes / 1e9:.2f} GB"
    if gpu := figures.gpu:
        rows["GPU utilisation"] = "unknown" if gpu.utilisation is None else f"{gpu.utilisation:.0%}"
        rows["GPU throttling"] = ", ".join(gpu.throttling) or "none seen"
        rows["GPU peak memory"] = f"{gpu.peak_memory_bytes / 1e9:.2f} GB"
        if gpu.cudnn or verdict.id == "no_cudnn":
            rows["cuDNN's recurrent kernel"] = "ran" if gpu.cudnn else "did not run"
        rows["The step on the CPU"] = f"{gpu.cpu_step_audio_seconds_per_second:,.1f} audio s/s"
    rows["Projected"] = (
        f"{duration(figures.epoch_seconds)} an epoch, {duration(figures.run_seconds)} for "
        f"{count(figures.epochs, 'epoch')}"
    )
    for each in figures.projections:
        rows[f"On {each.devices} devices"] = (
            f"{duration(each.run_seconds)} at {each.efficiency:.0%} efficiency: a projection, for "
            f"{figures.gradient_bytes / 1e6:,.1f} MB of gradient over {each.link_gbps:g} Gbit/s"
        )
    if figures.trace_dir:
        rows["Trace"] = f"in {figures.trace_dir}; open it with XProf, or TensorBoard's profile plugin"
    return f"{console.table(rows.items())}\n\nVerdict: {verdict.cause}\nFix:     {verdict.fix}"
