"""Trains our network on our batches in PyTorch, with its own LSTM and CTC and fused Adam: python pytorch.py FOLDER

The features are in memory, already augmented, before an epoch's clock starts.
"""

import sys
import time
from pathlib import Path

import torch
from torch.nn import functional

import turns
from torch_networks import NETWORKS, count_parameters


def run(folder: Path) -> None:
    torch.set_flush_denormal(True)
    job, network = turns.read_job(folder, count_parameters, lambda job: NETWORKS[job["model"]["model"]](job))
    options = job["optimizer"]
    optimizer = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[options["optimizer"]](
        network.parameters(),
        options["learning_rate"],
        (options["beta1"], options["beta2"]),
        options["epsilon"],
        options["weight_decay"] if options["optimizer"] == "adamw" else 0.0,
        fused=True,
    )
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
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item()
        turns.end_turn(time.perf_counter() - started, loss=total / sum(len(batch[1]) for batch in batches))


if __name__ == "__main__":
    run(Path(sys.argv[1]))
