"""Fine-tunes an encoder by the method of Transformers' CTC example: python transformers_ctc.py FOLDER

As there: a new output layer, frozen convolutions, masked spans, no dropout, clips grouped by length, and AdamW with
clipping, a warm-up and linear decay. Its 500 steps of warm-up at 32 clips each could fill an hour of a CPU, so here
batches are smaller and the schedule follows the clock. Activations are kept, since computing them again costs time.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

STARTED = time.monotonic()  # the imports are part of a user's time

import numpy as np
import torch
from transformers import AutoConfig, AutoFeatureExtractor, AutoModelForCTC

RATE, WARM_UP_SHARE, BATCHES_SORTED_TOGETHER = 16_000, 0.1, 50
NO_DROPOUT = dict.fromkeys(
    ("attention_dropout", "activation_dropout", "feat_proj_dropout", "hidden_dropout", "final_dropout", "layerdrop"),
    0.0,
)


def batches(lengths: np.ndarray, size: int) -> Iterator[np.ndarray]:
    random, group_size = np.random.default_rng(0), size * BATCHES_SORTED_TOGETHER
    while True:
        for group in np.split(random.permutation(len(lengths)), range(group_size, len(lengths), group_size)):
            parts = np.split(group[np.argsort(lengths[group])], range(size, len(group), size))
            yield from (parts[index] for index in random.permutation(len(parts)))


def load_model(name: str, letters: int) -> Any:
    options = {"vocab_size": letters + 1, "pad_token_id": letters, "ctc_loss_reduction": "mean", **NO_DROPOUT}
    if AutoConfig.from_pretrained(name).model_type == "wav2vec2-bert":
        options["add_adapter"] = True  # as Hugging Face's guide to it does. Without, the loss falls far more slowly
    model = AutoModelForCTC.from_pretrained(
        name, mask_time_prob=0.05, ctc_zero_infinity=True, ignore_mismatched_sizes=True, **options
    )
    model.lm_head.reset_parameters()
    if model.config.architectures[0].endswith("ForCTC"):  # a recogniser may lack the vector for masked frames
        torch.nn.init.uniform_(model.base_model.masked_spec_embed)
    if hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()
    return model


def run(folder: Path) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    job = json.loads((folder / "job.json").read_text())
    train, dev = (list(np.load(folder / f"{name}.npz").values()) for name in ("train", "dev"))
    letters, allowed_s = sorted(set("".join(job["transcripts"]))), job["minutes"] * 60
    labels = [torch.tensor([letters.index(letter) for letter in text]) for text in job["transcripts"]]
    extractor, model = AutoFeatureExtractor.from_pretrained(job["model"]), load_model(job["model"], len(letters))
    name = extractor.model_input_names[0]
    inputs = [{name: extractor(samples, sampling_rate=RATE)[name][0]} for samples in train]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=0.0, fused=True)
    precision = torch.autocast("cpu", torch.bfloat16, enabled=job["bfloat16"])

    model.train()
    steps, audio_s = 0, 0.0
    for indices in batches(np.array(list(map(len, train))), job["batch_size"]):
        done = min((time.monotonic() - STARTED) / allowed_s, 1)
        optimizer.param_groups[0]["lr"] = job["rate"] * min(done / WARM_UP_SHARE, (1 - done) / (1 - WARM_UP_SHARE))
        batch = extractor.pad([inputs[index] for index in indices], return_tensors="pt")
        targets = torch.nn.utils.rnn.pad_sequence([labels[index] for index in indices], True, -100)
        with precision:
            loss = model(**batch, labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps, audio_s = steps + 1, audio_s + sum(len(train[index]) for index in indices) / RATE
        print(f"{done:.1%} of the time: step {steps}, loss {loss.item():.3f}", file=sys.stderr)
        if done == 1:
            break

    model.eval()
    heard = []
    for samples in dev:
        with torch.inference_mode(), precision:
            best = model(**extractor(samples, sampling_rate=RATE, return_tensors="pt")).logits[0].argmax(1)
        heard.append("".join(letters[label] for label in best.unique_consecutive() if label < len(letters)))
    print(json.dumps({"steps": steps, "audio_seconds": audio_s, "heard": heard}))


if __name__ == "__main__":
    run(Path(sys.argv[1]))
