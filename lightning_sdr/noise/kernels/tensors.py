"""Sums over whole tensors, and what follows from them between draws: the σ update and clipping."""

import triton
import triton.language as tl

from lightning_sdr.noise.kernels import blocks, groups
from lightning_sdr.noise.kernels.blocks import (
    BLOCK,
    COUNT,
    EARLY,
    FIRST_PART,
    MOST_PARTS,
    PART_LENGTH,
    PARTS,
    SLOW,
    WIDTH,
)


@triton.jit
def _sum_part(address, row, MASKS: tl.constexpr, KIND: tl.constexpr):
    """Return the sum of this program's part of a tensor, and that of its squares."""
    length = tl.load(row + PART_LENGTH)
    start = (tl.program_id(0) - tl.load(row + FIRST_PART)) * length
    left = tl.minimum(tl.load(row + COUNT) - start, length)
    total, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    block = start // BLOCK
    while left > 0:
        bits = blocks.load(address, block * BLOCK, left, KIND)
        values = blocks.weights_of(bits, KIND) if MASKS else blocks.widen(bits, KIND)
        total += values
        squares += values * values
        block += 1
        left -= BLOCK
    return tl.sum(total), tl.sum(squares)


@triton.jit
def _store_part(address, row, parts, KIND: tl.constexpr):
    total, squares = _sum_part(address, row, True, KIND)
    tl.store(parts + 2 * tl.program_id(0), total)
    tl.store(parts + 2 * tl.program_id(0) + 1, squares)


@triton.jit
def _whole_sum(parts, row):
    at = tl.arange(0, MOST_PARTS)
    own = parts + 2 * (tl.load(row + FIRST_PART) + at)
    return tl.sum(tl.load(own, at < tl.load(row + PARTS), 0.0))


@triton.jit
def rms_of(parts, row):
    return tl.sqrt_rn(_whole_sum(parts + 1, row) / tl.load(row + COUNT))


@triton.jit
def sum_parts(table, owners, weights, parts, KIND: tl.constexpr):
    tensor = tl.load(owners + tl.program_id(0))
    _store_part(tl.load(weights + tensor), table + tensor * WIDTH, parts, KIND)


@triton.jit
def inspect_gradients(
    table, owners, means, sigmas, gradients, parts, overflow, max_ratio, KIND: tl.constexpr
):
    """Set `overflow` if a gradient is not finite, and sum the parts that a ceiling needs."""
    tensor = tl.load(owners + tl.program_id(0))
    row, gradient = table + tensor * WIDTH, tl.load(gradients + tensor)
    if gradient != 0:
        squares = _sum_part(gradient, row, False, KIND)[1]
        if (squares < float("inf")) == 0:
            tl.store(overflow, float("inf"))  # Programs that race here store the same.
    if (tl.load(sigmas + tensor) != 0) & (max_ratio > 0):
        _store_part(tl.load(means + tensor), row, parts, KIND)


@triton.jit(do_not_specialize_on_alignment=["overflow", "scale"])
def update_sigmas(
    table,
    owners,
    sigmas,
    gradients,
    parts,
    overflow,
    scale,
    beta,
    late_zeta,
    early_zeta,
    max_ratio,
    KIND: tl.constexpr,
):
    """σ becomes ζ·(σ + β·|g| / scale). A `max_ratio` of 0 is no ceiling."""
    if tl.load(overflow) < float("inf"):
        tensor, row, first, left = blocks.own_block(table, owners)
        address, gradient = tl.load(sigmas + tensor), tl.load(gradients + tensor)
        places = blocks.logical_places(row, first)
        sigma = blocks.load_sigma(address, row, first, left, places)
        slope = blocks.load(gradient, first, tl.where(gradient != 0, left, 0), KIND)
        gain = tl.div_rn(tl.cast(beta, tl.float32), tl.load(scale))
        zeta = tl.where(tl.load(row + EARLY) != 0, early_zeta, late_zeta).to(tl.float32)
        grown = (sigma + tl.abs(blocks.widen(slope, KIND)) * gain) * zeta
        if max_ratio > 0:
            grown = tl.minimum(grown, tl.maximum(sigma * zeta, rms_of(parts, row) * max_ratio))
        bits = tl.where(blocks.is_padding(row, places), 0, grown.to(tl.int32, bitcast=True))
        if tl.load(row + SLOW) == 1:
            blocks.store(address, first, left, bits, tl.float32)
        else:
            tl.store(blocks.pointer(address, tl.float32) + places, bits, tl.arange(0, BLOCK) < left)


@triton.jit
def clip_weights(
    table, owners, weights, figures, parts, clip, PER: tl.constexpr, KIND: tl.constexpr
):
    tensor, row, first, left = blocks.own_block(table, owners)
    address = tl.load(weights + tensor)
    bits = blocks.load(address, first, left, KIND)
    if PER == "channel":
        bound = groups.figure_for_each(tl.load(figures + tensor), row, first, left)
    else:
        total, squares = _whole_sum(parts, row), _whole_sum(parts + 1, row)
        bound = groups.bound_of(total, squares, tl.load(row + COUNT), clip)
    values = blocks.weights_of(bits, KIND)
    clipped = blocks.narrow(tl.where(values < 0, -bound, bound), KIND)
    blocks.store(address, first, left, tl.where(tl.abs(values) > bound, clipped, bits), KIND)
