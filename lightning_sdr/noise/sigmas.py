"""The σ that is drawn, as users and loggers see it. Under FSDP2 every process must call these."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_sdr.noise.engine import Engine
from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.memory import norm, untracked
from lightning_sdr.noise.rules.base import AdditiveNoise
from lightning_sdr.noise.weight import Weight


def spread(sigma: Tensor, shape: torch.Size, padding_row: int | None) -> Tensor:
    """Give a σ that many weights share their shape, but not their memory."""
    if padding_row is not None and sigma.shape != shape:
        sigma = sigma.expand(torch.broadcast_shapes(sigma.shape, (shape[0], 1))).clone()
        sigma[padding_row] = 0
    return sigma.expand(shape)


def _each(engine: Engine) -> Iterator[tuple[Weight, Tensor, Tensor]]:
    """Yield each weight that has a σ, with its μ and a copy of that σ, as the rule sees them."""
    engine.refresh()
    for weight in engine.weights if engine.rule.uses("sigma") else ():
        mean = engine.shown(weight)
        sigma = mean.float() if weight.is_idle else engine.rule.sigma(mean, weight.context)
        if sigma is not None:
            if isinstance(rule := engine.rule, AdditiveNoise) and not weight.is_idle:
                sigma = rule.bounded(sigma, mean, weight.context)
            own = sigma.to(mean.device, torch.float32, copy=True)
            yield weight, mean, spread(own, mean.shape, weight.context.padding_row)


@untracked()
def by_name(engine: Engine) -> dict[str, Tensor]:
    """Return each σ with its parameter's shape and sharding."""
    found = {
        weight.slot: shards.sharded_like(weight.whole.own_part(sigma), weight.slot.parameter)
        for weight, _, sigma in _each(engine)
    }
    slots = engine.slots or []
    for slot in slots:  # A parameter that was frozen keeps the σ that it had.
        if slot not in found and engine.rule.stores_sigma and "sigma" in slot.context.state:
            found[slot] = slot.state_tensor("sigma").clone()
    return {slot.name: found[slot] for slot in slots if slot in found}


@untracked()
def summary(engine: Engine) -> dict[str, float]:
    figures = engine.rule.figures(engine.clock)
    if not engine.rule.uses("sigma"):
        return figures
    sums = []
    for weight, mean, sigma in _each(engine):
        own = torch.stack([sigma.sum(), norm(sigma).square(), norm(mean).float().square()])
        count = torch.tensor([mean.numel()], device="cpu")
        sums.append((weight.context.shared_by, torch.cat([own.cpu().double(), count.double()])))
    shards.sum_each(sums)
    total = sum((own for _, own in sums), torch.zeros(4, device="cpu")).tolist()
    sigma_sum, squared_sigma, squared_mean, count = total
    return figures | {
        "sigma_mean": sigma_sum / count if count else 0.0,
        "noise_to_weight": math.sqrt(squared_sigma / squared_mean) if squared_mean else 0.0,
    }
