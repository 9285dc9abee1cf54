"""σ as users and loggers see it. Under FSDP2 every process must make these calls."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_sdr.noise import shards
from lightning_sdr.noise.bank import Bank
from lightning_sdr.noise.weights import norms


def spread(sigma: Tensor, shape: torch.Size, padding_row: int | None) -> Tensor:
    """Give a σ that many weights share their shape, but not their memory."""
    if sigma.shape == shape:
        return sigma
    if padding_row is not None:
        sigma = sigma.expand(torch.broadcast_shapes(sigma.shape, (shape[0], 1))).clone()
        sigma[padding_row] = 0
    return sigma.expand(shape)


def by_name(banks: Sequence[Bank]) -> dict[str, Tensor]:
    """Return each σ with its parameter's shape and sharding."""
    found = {}
    for bank in banks:
        means, sigmas = bank.presenter.sigmas(bank.means())
        for slot, mean, sigma in zip(bank.slots, means.tensors, sigmas, strict=True):
            if sigma is not None:
                part = bank.presenter.own_part(spread(sigma, mean.shape, slot.context.padding_row))
                found[slot.name] = shards.sharded_like(part, slot.parameter)
    return found


def _sums(bank: Bank) -> Tensor:
    """Return the sums of σ, σ² and μ², and the number of weights."""
    shown, found = bank.presenter.sigmas(bank.means())
    means, sigmas = [], []
    for (mean, context), sigma in zip(shown, found, strict=True):
        if sigma is not None and mean.numel():
            if context.padding_row is not None:
                sigma = spread(sigma, mean.shape, context.padding_row)
            # One value of each broadcast axis stands for all of it.
            if 0 in sigma.stride():
                sigma = sigma[tuple(slice(None if step else 1) for step in sigma.stride())]
            means.append(mean)
            sigmas.append(sigma.to(mean.device, torch.float32))
    sums = torch.zeros(4, dtype=torch.float64)
    if means:
        each = torch.stack([norms(sigmas, 1), norms(sigmas), norms(means).float()]).cpu().double()
        counts = torch.tensor([[t.numel() for t in some] for some in (means, sigmas)]).double()
        repeats = counts[0] / counts[1]
        sums = torch.stack([each[0] * repeats, each[1] ** 2 * repeats, each[2] ** 2, counts[0]])
        sums = sums.sum(1)
    return shards.sum_over(shown.shared_by, sums)


def summary(banks: Sequence[Bank]) -> dict[str, float]:
    sigma, squared_sigma, squared_mean, count = sum(map(_sums, banks), torch.zeros(4)).tolist()
    return {
        "sigma_mean": sigma / count if count else 0.0,
        "noise_to_weight": math.sqrt(squared_sigma / squared_mean) if squared_mean else 0.0,
    }
