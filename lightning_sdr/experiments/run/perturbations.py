"""What deployment does to weights: rounding, and noise."""

from typing import Literal

import torch
from torch import nn

from lightning_sdr import Rounding, round_weights
from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed
from lightning_sdr.experiments.groups import uneven_weights
from lightning_sdr.noise.deploy import exactly


def grid_name(bits: int) -> Literal["torchao", "symmetric"]:
    """torchao has no grid that is wider than 8 bits."""
    return "torchao" if bits <= 8 else "symmetric"


def _weight_tensors(model: nn.Module) -> list[nn.Parameter]:
    tensors = [p for p in model.parameters() if p.ndim >= 2 and p.is_floating_point() and p.numel()]
    if not tensors:
        raise RefusalError(
            "bits and weight_noise change parameters of two or more dimensions, and "
            f"{type(model).__name__} has none; leave both options out."
        )
    return tensors


@torch.no_grad()
def _round_symmetrically(model: nn.Module, bits: int) -> None:
    """Round each output channel to 2**bits - 1 even levels that span ± its largest magnitude."""
    transposed = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
    groups = {id(m.weight): m.groups for m in model.modules() if isinstance(m, transposed)}
    for weight in _weight_tensors(model):
        channels = weight.float().reshape(1, 1, len(weight), -1)
        if count := groups.get(id(weight)):
            channels = weight.float().reshape(count, len(weight) // count, weight.shape[1], -1)
        step = channels.abs().amax(dim=(1, 3), keepdim=True) / (2 ** (bits - 1) - 1)
        rounded = torch.where(step > 0, (channels / step).round() * step, 0)
        weight.copy_(rounded.reshape(weight.shape))


def round_to_bits(model: nn.Module, bits: int, group_size: int | None) -> None:
    if grid_name(bits) == "torchao":
        _weight_tensors(model)
        exact = exactly(uneven_weights(model, group_size))
        round_weights(model, Rounding(bits, group_size=group_size), exclude=exact or None)
    else:
        _round_symmetrically(model, bits)


@torch.no_grad()
def add_noise(model: nn.Module, level: float, seed: int) -> None:
    """Add Gaussian noise whose standard deviation is `level` times each tensor's rms."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "weight noise"))
    for weight in _weight_tensors(model):
        noise = torch.randn(weight.shape, generator=generator).to(weight.device)
        weight.add_(noise * (level * weight.float().square().mean().sqrt()))
