"""The learning rate over a run."""

import math

from deepspeech_tf.config.training import OptimizerOptions


def rate_at(options: OptimizerOptions, peak: float, epochs_done: float, epochs: int) -> float:
    """For the step whose middle lies `epochs_done` into a run of `epochs`."""
    warmup = min(options.warmup_epochs, epochs / 2)  # a shortened run must still reach its rate
    if epochs_done < warmup:
        return peak * epochs_done / warmup
    if options.lr_schedule == "constant":
        return peak
    done = min(1.0, (epochs_done - warmup) / (epochs - warmup))
    left = (1 + math.cos(math.pi * done)) / 2 if options.lr_schedule == "cosine" else (1 - done) ** options.decay_power
    final = min(options.final_learning_rate, peak)
    return final + (peak - final) * left


def describe(options: OptimizerOptions, peak: float, epochs: int) -> str:
    name = {"adam": "Adam", "adamw": "AdamW", "novograd": "NovoGrad", "muon": "Muon"}[options.optimizer]
    text = f"{name} at a rate of {peak:g}"
    if options.warmup_epochs:
        text += f", warmed up until epoch {min(options.warmup_epochs, epochs / 2):g} of this run"
    if options.lr_schedule != "constant":
        text += f", with {options.lr_schedule} decay to {min(options.final_learning_rate, peak):g} at its end"
    return text
