"""Trains our network on our batches in PyTorch, with its own LSTM, CTC and optimisers: python pytorch.py FOLDER

The features are in memory, already augmented, before an epoch's clock starts.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import turns
from torch_networks import NETWORKS, count_parameters


def updater(network: nn.Module, options: dict[str, Any]) -> Callable[[], None]:
    """PyTorch's own form of our optimiser. The call steps, and clears the gradients."""
    kind, rate = options["optimizer"], options["learning_rate"]
    decay = 0.0 if kind == "adam" else options["weight_decay"]
    if kind == "novograd":
        sys.exit("PyTorch has no NovoGrad.")
    hidden = [m.weight for m in network.modules() if isinstance(m, nn.Conv2d) and m.kernel_size == (1, 1)][:-1]
    # Muon takes only matrices, so it gets the pointwise kernels' memory in that shape.
    matrices = {weight: weight.detach()[:, :, 0, 0] for weight in hidden} if kind == "muon" else {}
    others = [weight for weight in network.parameters() if weight not in matrices]
    betas = options["beta1"], options["beta2"]
    optimizers = [torch.optim.AdamW(others, rate, betas, options["epsilon"], decay, fused=True)]
    if kind == "muon":
        optimizers.append(
            torch.optim.Muon(list(matrices.values()), rate, decay, betas[0], adjust_lr_fn="match_rms_adamw")
        )

    def update() -> None:
        for weight, matrix in matrices.items():
            matrix.grad = weight.grad[:, :, 0, 0]
        for optimizer in optimizers:
            optimizer.step()
        network.zero_grad()

    return update


def run(folder: Path) -> None:
    torch.set_flush_denormal(True)
    job, network = turns.read_job(folder, count_parameters, lambda job: NETWORKS[job["model"]["model"]](job))
    options = job["optimizer"]
    update = updater(network, options)
    while True:
        batches = [list(map(torch.from_numpy, batch)) for batch in turns.read_batches(folder)]
        started, total = time.perf_counter(), 0.0
        for features, lengths, labels, label_lengths in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=job["precision"] == "bfloat16"):
                logits = network(features)
            log_probs = logits.float().log_softmax(2)
            loss = functional.ctc_loss(log_probs, labels, lengths, label_lengths, job["classes"] - 1, "sum", True)
            (loss / len(lengths)).backward()
            if options["gradient_clip_norm"]:
                torch.nn.utils.clip_grad_norm_(network.parameters(), options["gradient_clip_norm"])
            update()
            total += loss.item()
        turns.end_turn(time.perf_counter() - started, loss=total / sum(len(batch[1]) for batch in batches))


if __name__ == "__main__":
    run(Path(sys.argv[1]))
