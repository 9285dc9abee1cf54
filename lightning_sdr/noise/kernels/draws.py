"""Keep and draw, and restore.

Each block has a record of two words: the checksum of its latest draw, and whether it holds that
now. The host cannot tell if an interrupt came before a launch or after it, so a restore asks the
record. The checksum spares a copy of the draw, which is made again only where it was written to.
"""

import triton
import triton.language as tl

from lightning_sdr.noise import epsilon
from lightning_sdr.noise.kernels import blocks, grids, groups, tensors
from lightning_sdr.noise.kernels.blocks import BLOCK, SLOW
from lightning_sdr.noise.kernels.groups import RUN
from lightning_sdr.noise.rules.delta import MOST_STEPS

_STRIDE = tl.constexpr(epsilon.STRIDE)
_WORD = tl.constexpr(epsilon.WORD)
_MOST_STEPS = tl.constexpr(MOST_STEPS)


@triton.jit
def _mix(word):
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB
    return word ^ (word >> 31)


@triton.jit
def _epsilon(quantiles, key, row, first, places):
    """Return the values of `epsilon.by_numpy`. In memory order, one hash serves a word's four."""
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
def _own_sigma(values, sigma, squared_step, chosen, max_ratio):
    """`DeltaRule.bounded`. A `max_ratio` of 0 is no bound."""
    bound = tl.minimum(tl.abs(values) * max_ratio, tl.sqrt_rn(squared_step) * _MOST_STEPS)
    return tl.where(max_ratio > 0, tl.minimum(sigma, tl.maximum(bound, chosen)), sigma)


@triton.jit
def _drawn(
    mean,
    tensor,
    row,
    first,
    left,
    sigmas,
    squared_steps,
    chosen,
    figures,
    keys,
    quantiles,
    seed,
    strength,
    max_ratio,
    DRAW: tl.constexpr,
    KIND: tl.constexpr,
):
    """`strength` is the σ that a tensor shares, a channel's ratio, or a grid's `top`."""
    values, figure = blocks.widen(mean, KIND), tl.load(figures + tensor)
    changes = blocks.is_weight(values, KIND) & (tl.arange(0, BLOCK) < left)
    if DRAW == "torchao" or DRAW == "signed":
        drawn = _rounded(values, figure, row, first, left, strength, DRAW, KIND)
    else:
        places = blocks.logical_places(row, first)
        sigma = tl.full((BLOCK,), 1.0, tl.float32) * strength
        if DRAW == "channel rms" or DRAW == "channel max":
            sigma *= groups.figure_for_each(figure, row, first, left)
        if DRAW == "own" or DRAW == "own or rms":
            address = tl.load(sigmas + tensor)
            if address != 0:
                stored = blocks.load_sigma(address, row, first, left, places)
                step, floor = tl.load(squared_steps + tensor), tl.load(chosen + tensor)
                sigma = _own_sigma(values, stored, step, floor, tl.cast(max_ratio, tl.float32))
        key = tl.load(keys + tensor) ^ seed
        drawn = values + sigma * _epsilon(quantiles, key, row, first, places)
        changes &= ~blocks.is_padding(row, places)
    return tl.where(changes, blocks.narrow(drawn, KIND), mean)


@triton.jit(do_not_specialize=["seed"])
def keep_and_draw(
    table,
    owners,
    weights,
    kept,
    records,
    sigmas,
    squared_steps,
    chosen,
    figures,
    keys,
    quantiles,
    seed,
    strength,
    max_ratio,
    parts,
    DRAW: tl.constexpr,
    KIND: tl.constexpr,
):
    tensor, row, first, left = blocks.own_block(table, owners)
    weight, record = tl.load(weights + tensor), records + 2 * tl.program_id(0)
    mean = blocks.load(weight, first, left, KIND)
    strength = tl.cast(strength, tl.float32)
    if DRAW == "rms" or DRAW == "own or rms":
        strength *= tensors.rms_of(parts, row)
        # Stored for `restore`, which might add the parts up in another order.
        tl.store(tl.load(figures + tensor).to(tl.pointer_type(tl.float32)), strength, first == 0)
    drawn = _drawn(
        mean, tensor, row, first, left, sigmas, squared_steps, chosen, figures, keys, quantiles,
        seed, strength, max_ratio, DRAW, KIND,
    )  # fmt: skip
    checksum = _checksum(drawn)

    tl.debug_barrier()  # Every thread has read the old values.
    blocks.store(tl.load(kept + tensor), first, left, mean, KIND)
    tl.store(record, checksum)
    tl.store(record + 1, 1)
    blocks.store(weight, first, left, drawn, KIND)


@triton.jit
def _merged(written, drawn, mean, KIND: tl.constexpr):
    """`Weight.absorb`, for one block."""
    now, draw = blocks.widen(written, KIND), blocks.widen(drawn, KIND)
    before = blocks.widen(mean, KIND)
    noise = tl.where(tl.abs(draw - before) < float("inf"), draw - before, 0.0)
    is_mean = tl.sum(((written != mean) & (now != before)).to(tl.int32)) == 0
    untouched = is_mean | (written == drawn) | (now == draw)
    return tl.where(untouched, mean, blocks.narrow(now - noise, KIND))


@triton.jit(do_not_specialize=["seed", "again"])
def restore(
    table,
    owners,
    weights,
    kept,
    records,
    sigmas,
    squared_steps,
    chosen,
    figures,
    keys,
    quantiles,
    seed,
    strength,
    max_ratio,
    again,
    absorbed,
    DRAW: tl.constexpr,
    KIND: tl.constexpr,
):
    """Put μ into `weights`, with whatever was added to the draw; or, if `again`, the draw."""
    record = records + 2 * tl.program_id(0)
    tensor, row, first, left = blocks.own_block(table, owners)
    if tl.load(record + 1) != 0:
        weight, keep = tl.load(weights + tensor), tl.load(kept + tensor)
        written, mean = blocks.load(weight, first, left, KIND), blocks.load(keep, first, left, KIND)
        if (_checksum(written) != tl.load(record)) | (again != 0):
            shared = tl.cast(strength, tl.float32)
            if DRAW == "rms" or DRAW == "own or rms":
                shared = tl.load(tl.load(figures + tensor).to(tl.pointer_type(tl.float32)))
            drawn = _drawn(
                mean, tensor, row, first, left, sigmas, squared_steps, chosen, figures, keys,
                quantiles, seed, shared, max_ratio, DRAW, KIND,
            )  # fmt: skip
            if again != 0:
                mean = drawn
            else:
                mean = _merged(written, drawn, mean, KIND)
                blocks.store(keep, first, left, mean, KIND)
                tl.store(absorbed + tensor, 1)
        tl.debug_barrier()  # Every thread has read the record.
        blocks.store(weight, first, left, mean, KIND)
        tl.store(record + 1, 0, again == 0)


@triton.jit
def find_changes(table, owners, weights, records, changed, KIND: tl.constexpr):
    """Say for each block whether it differs from its latest draw."""
    tensor, _, first, left = blocks.own_block(table, owners)
    checksum = _checksum(blocks.load(tl.load(weights + tensor), first, left, KIND))
    differs = checksum != tl.load(records + 2 * tl.program_id(0))
    tl.store(changed + tl.program_id(0), differs.to(tl.int8))
