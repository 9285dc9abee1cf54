"""Keep and draw, and restore.

Each block has a seal of two words: the checksum of its draw, and that draw's ticket. The host
cannot tell whether an interrupt came before a launch or after it, so a restore goes by the ticket.
"""

import triton
import triton.language as tl

from lightning_sdr.noise import streams
from lightning_sdr.noise.kernels import blocks, grids, groups, tensors
from lightning_sdr.noise.kernels.blocks import BLOCK, SLOW
from lightning_sdr.noise.kernels.groups import RUN

_STRIDE = tl.constexpr(streams.STRIDE)
_WORD = tl.constexpr(streams.WORD)


@triton.jit
def _mix(word):
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB
    return word ^ (word >> 31)


@triton.jit
def _epsilon(quantiles, key, row, first, places):
    """Return the values of `streams.Stream`. In memory order, one hash serves a word's four."""
    start = _mix(key.to(tl.uint64))
    if tl.load(row + SLOW) == 1:
        counters = first // _WORD + tl.arange(0, BLOCK // _WORD)
        words = _mix(start + counters.to(tl.uint64) * _STRIDE)
        shifts = (16 * tl.arange(0, _WORD)).to(tl.uint64)
        indices = tl.reshape((words[:, None] >> shifts[None, :]).to(tl.int32), (BLOCK,))
    else:
        own = _mix(start + (places // _WORD).to(tl.uint64) * _STRIDE)
        indices = (own >> (16 * (places % _WORD)).to(tl.uint64)).to(tl.int32)
    return tl.load(quantiles + (indices & 0xFFFF), eviction_policy="evict_last")


@triton.jit
def _checksum(bits):
    """Each place has its own odd factor. Were the sum linear, two changes could cancel."""
    factors = (2 * tl.arange(0, BLOCK) + 1).to(tl.uint64) * _STRIDE
    words = bits.to(tl.int32).to(tl.uint32).to(tl.uint64) * factors
    return tl.sum(words ^ (words >> 29)).to(tl.int64)


@triton.jit
def _rounded(values, figures, row, first, left, top, GRID: tl.constexpr, KIND: tl.constexpr):
    if groups.in_runs(row):
        by_run = groups.figures_of(figures, row, first, left, RUN, KIND)
        run_scales, run_inverse = grids.scales_of(by_run, top, GRID, KIND)
        scales, inverse = groups.repeated(run_scales), groups.repeated(run_inverse)
    else:
        largest = groups.figures_of(figures, row, first, left, 1, KIND)
        scales, inverse = grids.scales_of(largest, top, GRID, KIND)
    return grids.levels_of(values, inverse, top, GRID, KIND)[1] * scales + 0.0


@triton.jit
def _drawn(
    mean,
    row,
    first,
    left,
    sigmas,
    figures,
    quantiles,
    key,
    strength,
    DRAW: tl.constexpr,
    KIND: tl.constexpr,
):
    """`strength` is the σ that a tensor shares, a channel's ratio, or a grid's `top`."""
    values = blocks.widen(mean, KIND)
    changes = blocks.is_weight(values, KIND) & (tl.arange(0, BLOCK) < left)
    if DRAW == "torchao" or DRAW == "signed":
        drawn = _rounded(values, figures, row, first, left, strength, DRAW, KIND)
    else:
        places = blocks.logical_places(row, first)
        sigma = tl.full((BLOCK,), 1.0, tl.float32) * strength
        if DRAW == "channel rms" or DRAW == "channel max":
            sigma *= groups.figure_for_each(figures, row, first, left)
        if DRAW == "own" or DRAW == "own or rms":  # noqa: SIM102 (this one is the compiler's)
            if sigmas != 0:
                sigma = blocks.load_sigma(sigmas, row, first, left, places)
        drawn = values + sigma * _epsilon(quantiles, key, row, first, places)
        changes &= ~blocks.is_padding(row, places)
    return tl.where(changes, blocks.narrow(drawn, KIND), mean)


@triton.jit
def _proves_copy(spent, mean, KIND: tl.constexpr):
    """`copies.holds_copy`, for a block that holds all of its spent draw."""
    window = 2.0 ** (-2 / 3 * (23 if tl.float32 == KIND else 10 if tl.float16 == KIND else 7))
    enough = 6 if tl.float32 == KIND else 15 if tl.float16 == KIND else 23
    drawn = blocks.widen(spent, KIND)
    telling = (tl.abs(drawn - blocks.widen(mean, KIND)) > tl.abs(drawn) * window * 2) & (drawn != 0)
    return tl.sum(telling.to(tl.int32)) >= enough


@triton.jit(do_not_specialize=["seed", "ticket", "suspect"])
def keep_and_draw(
    table,
    owners,
    weights,
    kept,
    sigmas,
    figures,
    seals,
    keys,
    quantiles,
    seed,
    ticket,
    strength,
    parts,
    suspect,
    copied,
    bell,
    DRAW: tl.constexpr,
    KIND: tl.constexpr,
):
    """A block that holds the draw whose ticket is `suspect` gets its μ back, and is reported."""
    tensor, row, first, left = blocks.own_block(table, owners)
    weight, keep = tl.load(weights + tensor), tl.load(kept + tensor)
    seal, figure = seals + 2 * tl.program_id(0), tl.load(figures + tensor)
    mean = blocks.load(weight, first, left, KIND)
    if DRAW != "torchao" and DRAW != "signed":  # noqa: SIM102 (this one is the compiler's)
        if (tl.load(seal + 1) == suspect) & (tl.load(seal) == _checksum(mean)):
            before = blocks.load(keep, first, left, KIND)
            if _proves_copy(mean, before, KIND):
                mean = before
                tl.store(copied + tensor, 1)
                tl.store(bell, ticket)

    strength = tl.cast(strength, tl.float32)
    if DRAW == "rms" or DRAW == "own or rms":
        strength *= tensors.rms_of(parts, row)
        # Another kernel might add the parts up in another order.
        tl.store(figure.to(tl.pointer_type(tl.float32)), strength, first == 0)
    sigma, key = tl.load(sigmas + tensor), tl.load(keys + tensor) ^ seed
    drawn = _drawn(mean, row, first, left, sigma, figure, quantiles, key, strength, DRAW, KIND)
    checksum = _checksum(drawn)

    tl.debug_barrier()  # Every thread has read the old seal, and the old values.
    blocks.store(keep, first, left, mean, KIND)
    tl.store(seal, checksum)
    tl.store(seal + 1, ticket)
    blocks.store(weight, first, left, drawn, KIND)


@triton.jit
def _merged(written, drawn, mean, KIND: tl.constexpr):
    """`Bank.absorb`, for one block."""
    now, draw = blocks.widen(written, KIND), blocks.widen(drawn, KIND)
    before = blocks.widen(mean, KIND)
    noise = tl.where(tl.abs(draw - before) < float("inf"), draw - before, 0.0)
    is_mean = tl.sum(((written != mean) & (now != before)).to(tl.int32)) == 0
    untouched = is_mean | (written == drawn) | (now == draw)
    return tl.where(untouched, mean, blocks.narrow(now - noise, KIND))


@triton.jit(do_not_specialize=["seed", "ticket", "again"])
def restore(
    table,
    owners,
    weights,
    kept,
    sigmas,
    figures,
    seals,
    keys,
    quantiles,
    seed,
    ticket,
    strength,
    again,
    absorbed,
    DRAW: tl.constexpr,
    KIND: tl.constexpr,
):
    """Put μ into `weights`, with whatever was added to the draw; or, if `again`, the draw.

    To restore twice is harmless, as a block that holds its kept μ is left so.
    """
    seal = seals + 2 * tl.program_id(0)
    tensor, row, first, left = blocks.own_block(table, owners)
    if tl.load(seal + 1) == ticket:
        weight, keep = tl.load(weights + tensor), tl.load(kept + tensor)
        written, mean = blocks.load(weight, first, left, KIND), blocks.load(keep, first, left, KIND)
        if (_checksum(written) != tl.load(seal)) | (again != 0):
            figure, shared = tl.load(figures + tensor), tl.cast(strength, tl.float32)
            if DRAW == "rms" or DRAW == "own or rms":
                shared = tl.load(figure.to(tl.pointer_type(tl.float32)))
            sigma, key = tl.load(sigmas + tensor), tl.load(keys + tensor) ^ seed
            drawn = _drawn(
                mean, row, first, left, sigma, figure, quantiles, key, shared, DRAW, KIND
            )
            if again != 0:
                mean = drawn
            else:
                mean = _merged(written, drawn, mean, KIND)
                blocks.store(keep, first, left, mean, KIND)
                tl.store(absorbed + tensor, 1)
        blocks.store(weight, first, left, mean, KIND)


@triton.jit(do_not_specialize=["ticket"])
def find_changes(table, owners, weights, seals, ticket, changed, KIND: tl.constexpr):
    seal = seals + 2 * tl.program_id(0)
    tensor, _, first, left = blocks.own_block(table, owners)
    checksum = _checksum(blocks.load(tl.load(weights + tensor), first, left, KIND))
    tl.store(changed + tensor, 1, (tl.load(seal + 1) == ticket) & (tl.load(seal) != checksum))
