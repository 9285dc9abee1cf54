"""Laws of ε, each with mean 0 and variance 1."""

import math
from collections.abc import Callable
from functools import cache
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Distribution

from lightning_sdr._checks import check_choice
from lightning_sdr._errors import RefusalError

Law = str | Distribution
_Array = NDArray[np.float64]
_QUANTILES = 2**16


def _inverse(cdf: Callable[[_Array], _Array], top: float, shares: _Array) -> _Array:
    grid = np.linspace(0, 1, 2**18) ** 2 * top  # Finest near 0, where both laws are flat.
    return np.interp(shares, cdf(grid), grid)


def _normal(shares: _Array) -> _Array:
    return np.array(list(map(NormalDist().inv_cdf, shares.tolist())))


_NAMED: dict[str, Callable[[_Array], _Array]] = {
    "gaussian": _normal,
    "uniform": lambda shares: shares,
    "gamma": lambda shares: _inverse(lambda x: 1 - (1 + x) * np.exp(-x), 20, shares),
    "beta": lambda shares: _inverse(lambda x: 1 - (1 - x) ** 5 * (1 + 5 * x), 1, shares),
    "lognormal": lambda shares: np.exp(0.5 * _normal(shares)),
    "binomial": lambda shares: np.sign(shares - 0.5),
}


@cache
def quantiles(name: str) -> NDArray[np.float32]:
    """Return the law's 65,536 equally likely values, one for each 16-bit integer."""
    values = _NAMED[name]((np.arange(_QUANTILES) + 0.5) / _QUANTILES)
    table: NDArray[np.float32] = ((values - values.mean()) / values.std()).astype(np.float32)
    return table


@cache
def quantiles_on(name: str, device: torch.device) -> Tensor:
    return torch.tensor(quantiles(name), device=device)


def checked_law(distribution: Law) -> Law:
    if not isinstance(distribution, Distribution):
        check_choice("distribution", distribution, _NAMED)
        return distribution
    if (distribution.batch_shape + distribution.event_shape).numel() != 1:
        raise RefusalError(f"distribution must be the law of one number, got {distribution}.")
    try:
        mean, variance = float(distribution.mean), float(distribution.variance)
    except NotImplementedError:
        mean = variance = math.nan
    if not (math.isfinite(mean) and 0 < variance < math.inf):
        raise RefusalError(
            f"distribution must state a finite variance above 0, got {distribution} "
            f"with variance {variance}."
        )
    return distribution
