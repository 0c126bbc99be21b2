"""Transformers on PyTorch, encoding or fine-tuning the clips of encoder_speed.py: python torch_encoders.py FOLDER

It has fused attention, only the layers that ours uses, and no dropout. Whisper runs on the batch's own length, where
Transformers' own encoder would insist on 30 s.
"""

import copy
import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from transformers import AutoConfig, AutoFeatureExtractor, AutoModel

import turns

NO_RANDOMNESS = ("layerdrop", "mask_time_prob", "mask_feature_prob")


def load(job: dict[str, Any]) -> Any:
    config = AutoConfig.from_pretrained(job["model"], num_hidden_layers=job["layers"])
    config.update({name: 0.0 for name in config.to_dict() if name.endswith(("dropout", *NO_RANDOMNESS))})
    if config.model_type == "whisper":
        config.update({"encoder_layers": job["layers"], "decoder_layers": 0})
    model = AutoModel.from_pretrained(job["model"], config=config, attn_implementation="sdpa", dtype=torch.float32)
    return model.encoder if config.model_type == "whisper" else model


def layer_outputs(model: Any, extractor: Any, clips: list[np.ndarray]) -> list[torch.Tensor]:
    """The front end's, and then each layer's."""
    inputs = extractor(clips, sampling_rate=16_000, padding="longest", return_tensors="pt").to(model.dtype)
    if model.config.model_type != "whisper":
        return list(model(**inputs, output_hidden_states=True).hidden_states)
    x = functional.gelu(model.conv2(functional.gelu(model.conv1(inputs.input_features)))).transpose(1, 2)
    outputs = [x + model.embed_positions.weight[: x.shape[1]]]
    for layer in model.layers:
        outputs.append(layer(outputs[-1], None))
    return outputs


@torch.inference_mode()
def encode(model: Any, extractor: Any, mixed_layers: int, clips: list[np.ndarray]) -> np.ndarray:
    read = layer_outputs(model, extractor, clips)[1:][-mixed_layers:]
    mixed = sum(functional.layer_norm(x, x.shape[-1:]) for x in read) / len(read)
    return mixed.bfloat16()[-1].float().numpy()


def tuner(job: dict[str, Any], model: Any) -> Any:
    """The layers train on stored outputs of the front end, under an output layer."""
    [precision], width = job["precisions"], model.config.hidden_size
    layers = model.layers if model.config.model_type == "whisper" else model.encoder.layers
    output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, job["classes"]))
    weights = [*layers.parameters(), *output.parameters()]
    optimizer = torch.optim.AdamW(weights, 1e-5, weight_decay=0.1, fused=True)
    layers.train()

    def step(*arrays: np.ndarray) -> None:
        x, lengths, labels, label_lengths = map(torch.from_numpy, arrays)
        mask = (torch.arange(x.shape[1]) < lengths[:, None])[:, None, None]
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            for layer in layers:
                x = layer(x, attention_mask=mask)
                x = x[0] if isinstance(x, tuple) else x
            logits = output(x)
        log_probs = logits.float().log_softmax(2).transpose(0, 1)
        loss = functional.ctc_loss(log_probs, labels, lengths, label_lengths, job["classes"] - 1, "sum", True)
        (loss / len(lengths)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def run(folder: Path) -> None:
    torch.set_flush_denormal(True)
    job = turns.read_plain_job(folder)
    model, extractor = load(job), AutoFeatureExtractor.from_pretrained(job["model"])
    if job["tunes"]:
        turns.take_turns(folder, {f"pytorch {job['precisions'][0]}": tuner(job, model)}, turns.read_batch)
    forms = {
        "float32": lambda: model,
        "bfloat16": lambda: copy.deepcopy(model).bfloat16(),
        "int8": lambda: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}),
    }
    encoders = {
        f"pytorch {name}": functools.partial(encode, forms[name](), extractor, job["mixed_layers"])
        for name in job["precisions"]
    }
    turns.take_turns(folder, encoders, turns.read_clips)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
