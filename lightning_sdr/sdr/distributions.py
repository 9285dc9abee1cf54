"""Laws of ε. Each fills a float32 tensor in place, with mean 0 and variance 1."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Generator, Tensor
from torch.distributions import Distribution

from lightning_sdr._checks import check_choice
from lightning_sdr._seeding import derive_seed, seeded_global_generator

Fill = Callable[[Tensor, Generator], Tensor]


def _gaussian(out: Tensor, generator: Generator) -> Tensor:
    return out.normal_(generator=generator)


def _uniform(out: Tensor, generator: Generator) -> Tensor:
    return out.uniform_(-math.sqrt(3), math.sqrt(3), generator=generator)


def _sum_exponentials(out: Tensor, count: int, generator: Generator) -> Tensor:
    """Draw a gamma variable of whole shape: torch's gamma sampler takes no generator."""
    term = torch.empty_like(out)
    out.zero_()
    for _ in range(count):
        out.sub_(term.uniform_(generator=generator).neg_().log1p_())
    return out


def _gamma(out: Tensor, generator: Generator) -> Tensor:
    return _sum_exponentials(out, 2, generator).sub_(2).div_(math.sqrt(2))


def _beta(out: Tensor, generator: Generator) -> Tensor:
    _sum_exponentials(out, 2, generator)
    out.div_(_sum_exponentials(torch.empty_like(out), 5, generator).add_(out))
    return out.sub_(2 / 7).div_(math.sqrt(10 / (49 * 8)))


def _lognormal(out: Tensor, generator: Generator) -> Tensor:
    mean = math.exp(0.125)
    out.normal_(std=0.5, generator=generator).exp_()
    return out.sub_(mean).div_(mean * math.sqrt(math.expm1(0.25)))


def _binomial(out: Tensor, generator: Generator) -> Tensor:
    return out.random_(2, generator=generator).mul_(2).sub_(1)


_NAMED: dict[str, Fill] = {
    "gaussian": _gaussian,
    "uniform": _uniform,
    "gamma": _gamma,
    "beta": _beta,
    "lognormal": _lognormal,
    "binomial": _binomial,
}


def _custom(
    law: Distribution, mean: float, std: float, out: Tensor, generator: Generator
) -> Tensor:
    # A Distribution draws from the global generator only, so lend it our seed.
    seed = derive_seed(generator.initial_seed(), "next")
    generator.manual_seed(seed)
    with seeded_global_generator(seed, law.mean.device):
        return out.copy_((law.sample(out.shape).view_as(out) - mean) / std)


def standardised(distribution: str | Distribution) -> Fill:
    if not isinstance(distribution, Distribution):
        check_choice("distribution", distribution, _NAMED)
        return _NAMED[distribution]
    if (distribution.batch_shape + distribution.event_shape).numel() != 1:
        raise ValueError(f"distribution must be the law of one number, got {distribution}.")
    try:
        mean, variance = float(distribution.mean), float(distribution.variance)
    except NotImplementedError:
        mean = variance = math.nan
    if not (math.isfinite(mean) and 0 < variance < math.inf):
        raise ValueError(
            f"distribution must state a finite variance above 0, got {distribution} "
            f"with variance {variance}."
        )
    return partial(_custom, distribution, mean, math.sqrt(variance))
