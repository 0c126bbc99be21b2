"""This project's networks in PyTorch, from its stock layers. Each maps [batch, frames, size] to time-major logits.

They see padding as PyTorch users usually let them: it counts in batch norm, and a backward direction reads it. Masking
or packing would only slow them. Imported by a Python that has PyTorch and not this project.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional


class DeepSpeech1(nn.Module):
    def __init__(self, job: dict[str, Any]) -> None:
        super().__init__()
        width, self.context = job["model"]["n_hidden"], job["context_frames"]

        def dense(inputs: int) -> tuple[nn.Module, ...]:
            clipped = nn.Hardtanh(0, job["model"]["relu_clip"], inplace=True)
            return nn.Linear(inputs, width), clipped, nn.Dropout(job["dropout_rate"])

        self.below = nn.Sequential(*dense((2 * self.context + 1) * job["feature_size"]), *dense(width), *dense(width))
        self.lstm = nn.LSTM(width, width)
        self.above = nn.Sequential(*dense(width), nn.Linear(width, job["classes"]))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        padded = functional.pad(features, (0, 0, self.context, self.context)).transpose(0, 1)
        return self.above(self.lstm(self.below(padded.unfold(0, 2 * self.context + 1, 1).flatten(2)))[0])


class DeepSpeech2(nn.Module):
    def __init__(self, job: dict[str, Any]) -> None:
        super().__init__()
        options, width, channels = job["model"], job["model"]["n_hidden"], job["model"]["conv_channels"]

        def convolution(inputs: int, size: tuple[int, int], stride: int) -> tuple[nn.Module, ...]:
            padding = [each // 2 for each in size]
            layer = nn.Conv2d(inputs, channels, size, (stride, 2), padding, bias=False)
            return layer, nn.BatchNorm2d(channels), nn.Hardtanh(0, options["relu_clip"], inplace=True)

        layers = *convolution(1, (11, 41), options["stride"]), *convolution(channels, (11, 21), 1)
        self.convolutions = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        kind = {"lstm": nn.LSTM, "gru": nn.GRU}[options["rnn_type"]]
        sizes = [-(-job["feature_size"] // 4) * channels] + [width] * (options["rnn_layers"] - 1)
        self.recurrent = nn.ModuleList(kind(size, width, bidirectional=True) for size in sizes)
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in sizes)
        self.output = nn.Linear(width, job["classes"], bias=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        x = self.convolutions(features[:, None]).permute(2, 0, 3, 1).flatten(2)
        for layer, norm in zip(self.recurrent, self.norms, strict=True):
            forward, backward = layer(x)[0].chunk(2, dim=2)
            x = norm((forward + backward).flatten(0, 1)).view(forward.shape)
        return self.output(x)


class _Block(nn.Module):
    def __init__(self, chain: list[nn.Module], projection: list[nn.Module], activation: list[nn.Module]) -> None:
        super().__init__()
        self.chain, self.projection, self.activation = (
            nn.Sequential(*each) for each in (chain, projection, activation)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.activation(self.chain(x) + self.projection(x))


class QuartzNet(nn.Module):
    """As 2-D convolutions of height one, which can have their channels last. oneDNN is faster so."""

    def __init__(self, job: dict[str, Any]) -> None:
        super().__init__()

        def convolution(
            inputs: int, channels: int, size: int = 1, stride: int = 1, dilation: int = 1, **_: float
        ) -> list[nn.Module]:
            layers = [nn.Conv2d(inputs, channels, 1, bias=False), nn.BatchNorm2d(channels)]
            if size > 1:
                steps = (1, stride), (0, size // 2 * dilation), (1, dilation)
                layers.insert(0, nn.Conv2d(inputs, inputs, (1, size), *steps, groups=inputs, bias=False))
            return layers

        def activation(row: dict[str, Any]) -> list[nn.Module]:
            rate = job["dropout_rate"] * row["dropout"]
            return [nn.ReLU(inplace=True), *([nn.Dropout(rate)] if rate else [])]

        layers, inputs = [], job["feature_size"]
        for number, row in enumerate(job["rows"]):
            chain = convolution(inputs, **row)
            if number == 0 and job["model"]["channels"]:  # a small network's first convolution is a full one
                steps = (1, row["size"]), (1, row["stride"]), (0, row["size"] // 2)
                chain = [nn.Conv2d(inputs, row["channels"], *steps, bias=False), chain[-1]]
            if 0 < number <= job["model"]["blocks"]:
                for _ in range(job["model"]["sub_blocks"] - 1):
                    chain += [*activation(row), *convolution(row["channels"], **row)]
                layers.append(_Block(chain, convolution(inputs, row["channels"]), activation(row)))
            else:
                layers += [*chain, *activation(row)]
            inputs = row["channels"]
        self.layers = nn.Sequential(*layers, nn.Conv2d(inputs, job["classes"], 1)).to(memory_format=torch.channels_last)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.layers(features[:, None].permute(0, 3, 1, 2))[:, :, 0].permute(2, 0, 1)


NETWORKS = {"deepspeech1": DeepSpeech1, "deepspeech2": DeepSpeech2, "quartznet": QuartzNet}


def count_parameters(network: nn.Module) -> int:
    """PyTorch's LSTM has two biases that are only ever added. They count once, as in Keras."""
    lstms = [module for module in network.modules() if isinstance(module, nn.LSTM)]
    twice = sum(weight.numel() for lstm in lstms for name, weight in lstm.named_parameters() if "bias_hh" in name)
    return sum(weight.numel() for weight in network.parameters()) - twice
