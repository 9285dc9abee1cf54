"""From the units' moments to what a sampler needs: whole tickets, and one scale for each unit.

Each pass over the units needs a sum from the pass before, so one program makes them all. The
launch's other programs meanwhile clear the tallies of the multinomial sampler.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_sdr.dropout import intervals

TICKETS = tl.constexpr(intervals.TICKETS)
_ELEMENTS = 8192
_WARPS = 16
_CLEARED = tl.constexpr(4 * _ELEMENTS)


class Table(NamedTuple):
    """One number a unit. `probabilities` is in the caller's order, and the rest in memory order.

    For the Bernoulli sampler, a unit is kept if a ticket lies below its entry of `tickets`. For
    the multinomial one, `tickets` has the ends of the units' intervals, `tallies` is a zero for
    each row and unit, and `starts` is what turns a tally into a `Mask`'s count.
    """

    probabilities: Tensor
    scales: Tensor
    tickets: Tensor
    starts: Tensor | None
    tallies: Tensor | None


@triton.jit
def rounded_means(scale):
    # Adding 1.5·2²³ rounds half to even, as torch does. The interpreter has no `rint`.
    return (tl.math.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale) + 12582912.0) - 12582912.0


@triton.jit
def _caller_s_order(unit, n_units, n_channels):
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
            at = _caller_s_order(unit, n_units, n_channels)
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
    return tl.where(p > 0, p, 0.0)  # Not NaN, which an infinite norm gives.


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
def _tickets(chance):
    return tl.where(chance > 0, tl.maximum(tl.ceil(chance * TICKETS), 1.0), 0.0).to(tl.int32)


@triton.jit
def _store_ends(norms, inverse, ends, n_units, UNITS: tl.constexpr):
    """Lay the units' tickets end to end, and return how many there are."""
    total = 0
    first = 0
    while first < n_units:
        unit = first + tl.arange(0, UNITS)
        own = _tickets(_probabilities(norms, inverse, unit, n_units))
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
    tickets,
    starts,
    tallies,
    n_tallies,
    n_parts,
    n_units,
    n_channels,
    k,
    CENTRED: tl.constexpr,
    PARTS: tl.constexpr,
    UNITS: tl.constexpr,
):
    if tl.program_id(0) == 0:
        total, n_live = _store_norms(source, norms, n_parts, n_units, n_channels, PARTS, UNITS)
        tl.debug_barrier()  # A thread may next read norms that another has stored.
        # It is 0, which makes every unit dead, if the sum is 0, infinite or NaN.
        inverse = tl.math.div_rn(1.0, tl.where(total > 0, total, float("inf")))
        if tallies is None:
            factor = 0.0
            if n_live > k:
                factor = _keep_factor(norms, inverse, n_units, k, UNITS)
        else:
            n_tickets = _store_ends(norms, inverse, tickets, n_units, UNITS)
            factor = tl.math.div_rn(n_tickets.to(tl.float32), k.to(tl.float32))

        first = 0
        while first < n_units:
            unit = first + tl.arange(0, UNITS)
            inside = unit < n_units
            p = _probabilities(norms, inverse, unit, n_units)
            tl.store(probabilities + _caller_s_order(unit, n_units, n_channels), p, inside)
            if tallies is None:
                own = _tickets(tl.where(p * factor > 0, tl.minimum(p * factor, 1.0), 1.0))
                tl.store(tickets + unit, own, inside)
                scale = tl.math.div_rn(tl.full((UNITS,), TICKETS, tl.float32), own.to(tl.float32))
            else:
                own = tl.maximum(_tickets(p), 1).to(tl.float32)
                scale = tl.where(p > 0, tl.math.div_rn(factor, own), 1.0)
                start = (p == 0).to(tl.int32)
                if CENTRED:
                    start -= rounded_means(scale).to(tl.int32)
                tl.store(starts + unit, start, inside)
            tl.store(scales + unit, scale, inside)
            first += UNITS
    elif tallies is not None:
        at = (tl.program_id(0) - 1) * _CLEARED + tl.arange(0, _CLEARED)
        tl.store(tallies + at, 0, at < n_tallies)


def make_table(source: Tensor, k: int, n_tallies: int, *, n_channels: int, centred: bool) -> Table:
    """Build a sampler's table.

    Args:
        source: A matrix from `partial_squares`, or a vector of fixed probabilities.
        k: The number of draws in a row.
        n_tallies: Rows × units for the multinomial sampler, and 0 for the Bernoulli one.
        n_channels: Above 1, the units are those of a channels-last image with so many channels.
        centred: As in `Mask`.
    """
    n_units = source.shape[-1]
    norms, probabilities, scales = (source.new_empty(n_units) for _ in range(3))
    tickets = source.new_empty(n_units, dtype=torch.int32)
    starts = torch.empty_like(tickets) if n_tallies else None
    tallies = tickets.new_empty(n_tallies) if n_tallies else None
    table = Table(probabilities, scales, tickets, starts, tallies)
    # Few widths, since each is compiled anew.
    units = 128 if n_units <= 128 else 1024 if n_units <= 2048 else _ELEMENTS
    parts = _ELEMENTS // units if source.dim() == 2 else 0
    sizes = (n_tallies, len(source), n_units, n_channels, k)
    build_table[(1 + -(-n_tallies // _CLEARED.value),)](
        source, norms, *table, *sizes, centred, parts, units, num_warps=_WARPS
    )
    return table
