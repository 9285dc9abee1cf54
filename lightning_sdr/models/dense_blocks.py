"""DenseNet for small images (Huang et al. 2017), as a plain network."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from typing_extensions import override

from lightning_sdr._checks import check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.models.arguments import MAX_DEPTH, MAX_WIDTH, check_weight_count

_BLOCKS = 3
_BOTTLENECK_WIDTH = 4
# Backward adds a gradient to every piece. Joining them now and then trades memory for time.
_MOST_PIECES = 5


def _conv(in_channels: int, out_channels: int, size: int) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, size, padding=size // 2, bias=False)
    nn.init.normal_(conv.weight, std=math.sqrt(2 / (size * size * out_channels)))
    return conv


@contextmanager
def _scratch_statistics(norm: nn.Module) -> Iterator[None]:
    """Let `norm` update copies of its running statistics, so that a batch counts once."""
    buffers = dict(norm.named_buffers(recurse=False))
    for name, buffer in buffers.items():
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for name, buffer in buffers.items():
            setattr(norm, name, buffer)


class ConvUnit(nn.Module):
    """BatchNorm, ReLU, convolution and dropout."""

    def __init__(self, in_channels: int, out_channels: int, size: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(in_channels)
        self.relu = nn.ReLU(inplace=True)
        self.conv = _conv(in_channels, out_channels, size)
        self.dropout = nn.Dropout(dropout)

    @override
    def forward(self, features: Tensor | list[Tensor]) -> Tensor:
        """Given a list, work on its concatenation, but keep only the pieces for backward."""
        if isinstance(features, Tensor):
            output = self._convolve(features)
        elif torch.compiler.is_compiling():
            # The compiler separates the statistics' update from what it recomputes.
            output = checkpoint(self._convolve, *features, use_reentrant=False)
        else:
            # Recomputation stops at the convolution's input, so that runs only once.
            output = checkpoint(
                self._convolve,
                *features,
                use_reentrant=False,
                context_fn=lambda: (nullcontext(), _scratch_statistics(self.norm)),
            )
        dropped: Tensor = self.dropout(output)
        return dropped

    def _convolve(self, *pieces: Tensor) -> Tensor:
        features = torch.cat(pieces, dim=1) if len(pieces) > 1 else pieces[0]
        output: Tensor = self.conv(self.relu(self.norm(features)))
        return output


class DenseBlock(nn.Module):
    """Layers that each see the block's input and the outputs of all the layers before them."""

    def __init__(self, layers: list[nn.Module], memory_efficient: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.memory_efficient = memory_efficient

    @override
    def forward(self, features: Tensor) -> Tensor:
        if self.memory_efficient and torch.is_grad_enabled():
            pieces = [features]
            for layer in self.layers:
                if len(pieces) > _MOST_PIECES:
                    pieces = [torch.cat(pieces, dim=1)]
                pieces = [*pieces, layer(pieces)]
            return torch.cat(pieces, dim=1)
        for layer in self.layers:
            features = torch.cat([features, layer(features)], dim=1)
        return features


def _dense_layer(channels: int, growth_rate: int, bottleneck: bool, dropout: float) -> nn.Module:
    if not bottleneck:
        return ConvUnit(channels, growth_rate, 3, dropout)
    width = _BOTTLENECK_WIDTH * growth_rate
    return nn.Sequential(
        ConvUnit(channels, width, 1, dropout), ConvUnit(width, growth_rate, 3, dropout)
    )


def _layers_per_block(depth: int, bottleneck: bool) -> int:
    step = 2 * _BLOCKS if bottleneck else _BLOCKS
    count, extra = divmod(check_integer("depth", depth, 1, MAX_DEPTH) - 4, step)
    if extra or count < 1:
        below = max(count, 1) * step + 4
        raise RefusalError(
            f"depth must be {step}n + 4 {'with' if bottleneck else 'without'} bottlenecks, "
            f"such as {below} or {below + step}, got {depth}."
        )
    return count


def _estimated_weights(count: int, growth_rate: int, bottleneck: bool, compression: float) -> float:
    per_input_channel = (_BOTTLENECK_WIDTH if bottleneck else 9) * growth_rate
    second_convolution = 9 * _BOTTLENECK_WIDTH * growth_rate**2 if bottleneck else 0
    channels, weights = 2.0 * growth_rate, 0.0
    for number in range(1, _BLOCKS + 1):
        mean_width = channels + (count - 1) * growth_rate / 2
        weights += count * (mean_width * per_input_channel + second_convolution)
        channels += count * growth_rate
        weights += compression * channels**2 if number < _BLOCKS else 0
        channels *= compression
    return weights


def densenet(
    depth: int,
    *,
    growth_rate: int,
    bottleneck: bool,
    compression: float,
    memory_efficient: bool,
    dropout: float,
    num_classes: int,
    in_channels: int,
) -> nn.Module:
    count = _layers_per_block(depth, bottleneck)
    channels = 2 * check_integer("growth_rate", growth_rate, 1, MAX_WIDTH)
    check_number("compression", compression, 0, 1, open_low=True)
    check_weight_count(
        _estimated_weights(count, growth_rate, bottleneck, compression), "depth or growth_rate"
    )
    parts: OrderedDict[str, nn.Module] = OrderedDict(stem=_conv(in_channels, channels, 3))
    for number in range(1, _BLOCKS + 1):
        widths = range(channels, channels + count * growth_rate, growth_rate)
        layers = [_dense_layer(width, growth_rate, bottleneck, dropout) for width in widths]
        parts[f"block{number}"] = DenseBlock(layers, memory_efficient)
        channels += count * growth_rate
        if number < _BLOCKS:
            kept = max(1, math.floor(channels * compression))
            parts[f"transition{number}"] = ConvUnit(channels, kept, 1, dropout)
            parts[f"pool{number}"] = nn.AvgPool2d(2)
            channels = kept
    classifier = nn.Linear(channels, num_classes)
    nn.init.zeros_(classifier.bias)
    parts.update(
        norm=nn.BatchNorm2d(channels),
        relu=nn.ReLU(inplace=True),
        average=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        classifier=classifier,
    )
    return nn.Sequential(parts)
