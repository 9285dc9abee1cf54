"""ε, with mean 0 and variance 1. A tensor's values follow from its name and the draw alone.

A SplitMix64 hash of a weight's place is cut into 16-bit integers, which are looked up among the
law's quantiles. That is the same on every device, and on a CPU it is faster than `normal_`.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Distribution

from lightning_sdr._checks import check_choice
from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed, seeded_global_generator
from lightning_sdr.noise.context import WeightContext

Law = str | Distribution
Bound = Callable[[Tensor, Tensor, WeightContext], Tensor]
_Array = NDArray[np.float64]
_Words = NDArray[np.uint64]

_QUANTILES = 2**16
# One random 64-bit word makes this many values.
WORD = 4
# The constants of SplitMix64 (Steele, Lea and Flood, 2014): each shift, then its multiplier.
STRIDE = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 0))
# A large tensor is worked on in pieces that fit a CPU's cache, or that keep a GPU's launches few.
_CPU_PIECE, _ACCELERATOR_PIECE = 2**17, 2**24


def add_noise(
    weight: Tensor, sigma: Tensor, law: Law, context: WeightContext, bounded: Bound
) -> None:
    """Add `bounded` σ times ε to `weight` in place. σ broadcasts to it."""
    draw, name = context.clock.draw, context.name
    key = np.array([derive_seed(name) ^ derive_seed(draw)], np.uint64)
    start, done = int(mix(key)[0]), 0
    for piece, own_sigma in in_pieces(weight, sigma.expand_as(weight)):
        count, counter = piece.numel(), (start + done // WORD * STRIDE) % 2**64
        if isinstance(law, Distribution):
            epsilon = _sample(law, piece, derive_seed(draw, name, done))
        elif piece.is_cpu:
            epsilon = by_numpy(law, counter, count)
        else:
            epsilon = by_torch(law, counter, count, piece.device)
        piece.addcmul_(bounded(own_sigma, piece, context), epsilon.view(piece.shape))
        done += count


def in_pieces(weight: Tensor, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Cut two tensors of one shape into rows. Each piece but the last is whole words of ε."""
    limit = _CPU_PIECE if weight.is_cpu else _ACCELERATOR_PIECE
    if weight.numel() <= limit:
        return iter([(weight, other)])
    row = weight[0].numel()
    granule = math.lcm(row, WORD)
    rows = max(1, limit // granule) * granule // row
    return zip(torch.split(weight, rows), torch.split(other, rows), strict=True)


def mix(words: _Words) -> _Words:
    """Turn counters into random words, in place."""
    shifted = np.empty_like(words)
    for shift, multiplier in _ROUNDS:
        words ^= np.right_shift(words, np.uint64(shift), out=shifted)
        if multiplier:
            words *= np.uint64(multiplier)
    return words


def by_numpy(law: str, counter: int, count: int) -> Tensor:
    words = np.arange(-(-count // WORD), dtype=np.uint64)
    words *= np.uint64(STRIDE)
    words += np.uint64(counter)
    # No index is out of range, and the default mode would spend time on checking that.
    return torch.from_numpy(quantiles(law).take(mix(words).view(np.uint16)[:count], mode="wrap"))


def by_torch(law: str, counter: int, count: int, device: torch.device) -> Tensor:
    """Return the values of `by_numpy`, made on the device."""
    words = torch.arange(-(-count // WORD), device=device)
    words.mul_(_signed(STRIDE)).add_(_signed(counter))
    for shift, multiplier in _ROUNDS:
        words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        if multiplier:
            words *= _signed(multiplier)
    indices = words.view(torch.int16)[:count].int().bitwise_and_(0xFFFF)
    return quantiles_on(law, device).index_select(0, indices)


def _signed(word: int) -> int:
    """Torch has no arithmetic on uint64, but int64 wraps around alike."""
    return word - 2**64 if word >= 2**63 else word


def _sample(law: Distribution, like: Tensor, seed: int) -> Tensor:
    """A user's law keeps its own sampler, as a table would cut heavy tails short."""
    with seeded_global_generator(seed, law.mean.device):
        standardised: Tensor = (law.sample(like.shape) - law.mean) / law.variance.sqrt()
    return standardised.to(like.device, torch.float32)


def _inverse(cdf: Callable[[_Array], _Array], top: float, shares: _Array) -> _Array:
    points = np.linspace(0, 1, 2**18) ** 2 * top  # Finest near 0, where both laws are flat.
    return np.interp(shares, cdf(points), points)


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
