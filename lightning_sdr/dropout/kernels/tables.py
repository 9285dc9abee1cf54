"""From the units' moments to what a sampler needs, which is chiefly one scale for each unit.

Each pass over the units needs a sum from the pass before, so one program makes them all. The
launch's other programs meanwhile clear the tallies of the multinomial sampler.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_sdr.dropout import intervals

RANDOM_RANGE = tl.constexpr(intervals.RANDOM_RANGE)
_ELEMENTS = 8192
_WARPS = 16
_CLEARED = tl.constexpr(4 * _ELEMENTS)


class Table(NamedTuple):
    """One number a unit. `probabilities` is in the caller's order, and the rest in memory order.

    The Bernoulli sampler keeps a unit with a chance of 1 over its scale. The multinomial one also
    needs the `ends` of the units' intervals, and `tallies`, a zero for each row and unit.
    """

    probabilities: Tensor
    scales: Tensor
    ends: Tensor | None
    tallies: Tensor | None


@triton.jit
def _index_for_caller(unit, n_units, n_channels):
    return unit % n_channels * (n_units // n_channels) + unit // n_channels


@triton.jit
def _store_norms(
    source, norms, n_parts, n_units, n_channels, PARTS: tl.constexpr, UNITS: tl.constexpr
):
    """Return the norms' sum, and how many are above 0. With no PARTS, `source` has the norms."""
    sums, live = tl.zeros((UNITS,), tl.float32), tl.zeros((UNITS,), tl.int32)
    first = 0
    while first < n_units:
        unit = first + tl.arange(0, UNITS)
        if PARTS == 0:
            at = _index_for_caller(unit, n_units, n_channels)
            norm = tl.load(source + at, unit < n_units, 0.0)
        else:
            squares = tl.zeros((PARTS, UNITS), tl.float32)
            first_part = 0
            while first_part < n_parts:
                part = first_part + tl.arange(0, PARTS)[:, None]
                inside = (part < n_parts) & (unit[None, :] < n_units)
                squares += tl.load(source + part * n_units + unit[None, :], inside, 0.0)
                first_part += PARTS
            norm = tl.sqrt_rn(tl.sum(squares, 0))
        tl.store(norms + unit, norm, unit < n_units)
        sums += norm
        live += (norm > 0).to(tl.int32)
        first += UNITS
    return tl.sum(sums), tl.sum(live)


@triton.jit
def _probabilities(norms, inverse, unit, n_units):
    p = tl.load(norms + unit, unit < n_units, 0.0) * inverse
    return tl.where(p > 0, p, 0.0)  # An infinite norm gives NaN, which becomes 0 here.


@triton.jit
def _keep_factor(norms, inverse, n_units, k, UNITS: tl.constexpr):
    """Solve Σ min(1, c·pᵢ) = k for c by Newton's method, which is exact once no more are capped."""
    factor = k.to(tl.float32)
    capped = 0
    capped_before = -1
    while capped > capped_before:
        masses, full = tl.zeros((UNITS,), tl.float32), tl.zeros((UNITS,), tl.int32)
        first = 0
        while first < n_units:
            p = _probabilities(norms, inverse, first + tl.arange(0, UNITS), n_units)
            is_full = p * factor >= 1
            masses += tl.where(is_full, 0.0, p)
            full += is_full.to(tl.int32)
            first += UNITS
        capped_before = capped
        capped = tl.sum(full)
        mass = tl.maximum(tl.sum(masses), 1e-30)
        factor = tl.maximum(factor, tl.math.div_rn((k - capped).to(tl.float32), mass))
    return factor


@triton.jit
def _width(chance):
    """Return how many of the random integers stand for a chance: at least one, unless it is 0."""
    return tl.where(chance > 0, tl.maximum(tl.ceil(chance * RANDOM_RANGE), 1.0), 0.0).to(tl.int32)


@triton.jit
def _store_ends(norms, inverse, ends, n_units, UNITS: tl.constexpr):
    """Lay the units' intervals end to end, and return their total width."""
    total = 0
    first = 0
    while first < n_units:
        unit = first + tl.arange(0, UNITS)
        own = _width(_probabilities(norms, inverse, unit, n_units))
        tl.store(ends + unit, total + tl.cumsum(own, 0), unit < n_units)
        total += tl.sum(own)
        first += UNITS
    return total


@triton.jit(do_not_specialize=["n_parts", "k"])
def build_table(
    source,
    norms,
    probabilities,
    scales,
    ends,
    tallies,
    n_tallies,
    n_parts,
    n_units,
    n_channels,
    k,
    floor,
    PARTS: tl.constexpr,
    UNITS: tl.constexpr,
):
    if tl.program_id(0) == 0:
        total, n_live = _store_norms(source, norms, n_parts, n_units, n_channels, PARTS, UNITS)
        tl.debug_barrier()  # A thread may next read norms that another has stored.
        # If the sum is 0, infinite or NaN, its inverse is 0, and so is every probability.
        inverse = tl.math.div_rn(1.0, tl.where(total > 0, total, float("inf")))
        if tallies is None:
            factor = 0.0
            if n_live > k:
                factor = _keep_factor(norms, inverse, n_units, k, UNITS)
        else:
            total_width = _store_ends(norms, inverse, ends, n_units, UNITS)
            factor = tl.math.div_rn(total_width.to(tl.float32), k.to(tl.float32))

        first = 0
        while first < n_units:
            unit = first + tl.arange(0, UNITS)
            inside = unit < n_units
            p = _probabilities(norms, inverse, unit, n_units)
            tl.store(probabilities + _index_for_caller(unit, n_units, n_channels), p, inside)
            if tallies is None:
                keep = tl.where(p * factor > 0, tl.minimum(tl.maximum(p * factor, floor), 1.0), 1.0)
                whole = tl.full((UNITS,), RANDOM_RANGE, tl.float32)
                scale = tl.math.div_rn(whole, _width(keep).to(tl.float32))
            else:
                own = tl.maximum(_width(p), 1).to(tl.float32)
                scale = tl.where(p > 0, tl.math.div_rn(factor, own), 1.0)
            tl.store(scales + unit, scale, inside)
            first += UNITS
    elif tallies is not None:
        at = (tl.program_id(0) - 1) * _CLEARED + tl.arange(0, _CLEARED)
        tl.store(tallies + at, 0, at < n_tallies)


def make_table(source: Tensor, k: int, floor: float | None, n_rows: int, n_channels: int) -> Table:
    """Build a sampler's table.

    Args:
        source: A matrix from `partial_squares`, or a vector of fixed probabilities.
        k: The number of draws in a row.
        floor: The Bernoulli sampler's lowest chance, or `None` for the multinomial sampler.
        n_rows: The number of masks to draw.
        n_channels: Above 1, the units are those of a channels-last image with so many channels.
    """
    shape = source.shape
    n_units = shape[-1]
    norms = source.new_empty(n_units)
    probabilities, scales = torch.empty_like(norms), torch.empty_like(norms)
    ends, tallies, n_tallies = None, None, 0
    if floor is None:
        n_tallies = n_rows * n_units
        ends = source.new_empty(n_units, dtype=torch.int32)
        tallies = ends.new_empty(n_tallies)
    table = Table(probabilities, scales, ends, tallies)
    # There are only three block sizes, because the kernel is compiled anew for each.
    units = 128 if n_units <= 128 else 1024 if n_units <= 2048 else _ELEMENTS
    parts = _ELEMENTS // units if len(shape) == 2 else 0
    sizes = (n_tallies, shape[0], n_units, n_channels, k)
    build_table[(1 + -(-n_tallies // _CLEARED.value),)](
        source, norms, *table, *sizes, floor, parts, units, num_warps=_WARPS
    )
    return table
