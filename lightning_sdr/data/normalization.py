"""From uint8 pixels to a network's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from lightning_sdr._errors import RefusalError

Normalization = Literal["standard", "mean_image", "unit", "imagenet"]
NORMALIZATIONS = get_args(Normalization)

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
# float32 adds up this many squared pixels without rounding.
_EXACT_CHUNK = 256


@dataclass(frozen=True)
class Normalizer:
    mean: Tensor
    scale: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        return images.float().sub_(self.mean).mul_(self.scale)

    def to(self, device: torch.device) -> "Normalizer":
        return Normalizer(self.mean.to(device), self.scale.to(device))


def fixed_normalizer(kind: Normalization, channels: int) -> Normalizer:
    """Return the normaliser for "unit" or "imagenet", which need no pass over the data."""
    if kind == "unit":
        return Normalizer(torch.tensor(0.0), torch.tensor(1 / 255))
    return channel_normalizer(_IMAGENET_MEAN, _IMAGENET_STD, channels, "normalization 'imagenet'")


def channel_normalizer(
    mean: Sequence[float], std: Sequence[float], channels: int, source: str
) -> Normalizer:
    """Return the normaliser for the statistics of `source`, which are of pixels from 0 to 1."""
    if channels != len(mean):
        raise RefusalError(f"{source} needs {len(mean)} channels, got {channels}.")
    centre, spread = 255 * torch.tensor([mean, std]).view(2, -1, 1, 1)
    return Normalizer(centre, 1 / spread)


def fit_normalizer(kind: Normalization, images: Tensor) -> Normalizer:
    """Return the normaliser of that kind for these uint8 (N, C, H, W) training images."""
    if kind in ("unit", "imagenet"):
        return fixed_normalizer(kind, images.shape[1])
    sums, squares = torch.zeros(2, *images.shape[1:], dtype=torch.float64)
    for chunk in images.split(_EXACT_CHUNK):
        pixels = chunk.float()
        sums += pixels.sum(0)
        squares += pixels.square_().sum(0)
    if kind == "mean_image":
        return Normalizer((sums / len(images)).float(), torch.tensor(1.0))
    mean = sums.mean((1, 2), keepdim=True) / len(images)
    variance = squares.mean((1, 2), keepdim=True) / len(images) - mean.square()
    # A constant channel must not divide by zero.
    return Normalizer(mean.float(), torch.where(variance > 1e-6, variance, 1.0).rsqrt().float())
