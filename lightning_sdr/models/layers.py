"""The layers of cuda-convnet that PyTorch lacks, or runs slowly on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import override

_INITIAL_STD = 0.01


def with_gaussian_weights(layer: nn.Conv2d | nn.Linear, std: float = _INITIAL_STD) -> nn.Module:
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class LocallyConnected2d(nn.Module):
    """A 3×3 convolution with padding 1 whose every position has its own filters and biases.

    `weight` is (position and output channel, patch), a patch being ordered row, column, channel.
    """

    def __init__(
        self, in_channels: int, out_channels: int, side: int, std: float = _INITIAL_STD
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.side = in_channels, out_channels, side
        # A row for each filter, as in a linear layer, so that per-filter scales and fans hold.
        filters = side * side * out_channels
        self.weight = nn.Parameter(torch.randn(filters, 9 * in_channels) * std)
        self.bias = nn.Parameter(torch.zeros(filters))

    @override
    def forward(self, images: Tensor) -> Tensor:
        side, positions, count = self.side, self.side**2, images.shape[0]
        # With channels innermost, patches are block copies, and one batched product does the rest.
        padded = functional.pad(images, (1, 1, 1, 1)).permute(2, 3, 0, 1).contiguous()
        rows = torch.cat([padded[shift : shift + side] for shift in range(3)], dim=3)
        rows = rows.unflatten(3, (3, 1, self.in_channels))
        patches = torch.cat([rows[:, shift : shift + side] for shift in range(3)], dim=4)
        outputs = torch.baddbmm(
            self.bias.view(positions, self.out_channels, 1),
            self.weight.view(positions, self.out_channels, -1),
            patches.view(positions, count, 9 * self.in_channels).transpose(1, 2),
        )
        return outputs.view(side, side, self.out_channels, count).permute(3, 2, 0, 1)

    @override
    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, side={self.side}"


class CrossChannelNorm(nn.Module):
    """`nn.LocalResponseNorm(9, alpha=0.001, beta=0.75)`, with its sums as a 1×1 convolution."""

    window: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        window = torch.ones(channels, channels).triu(-4).tril(4)
        self.register_buffer("window", window.view(channels, channels, 1, 1), persistent=False)

    @override
    def forward(self, images: Tensor) -> Tensor:
        # Scaling before squaring keeps float16 from overflowing.
        sums = functional.conv2d(images * (0.001 / 9) * images, self.window)
        root = (sums + 1).rsqrt()
        return images * root * root.sqrt()
