"""Sums over whole tensors, and the work between draws: σ's update, the step's size and clipping."""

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
def _own_part(table, owners):
    """Return this program's tensor and row, its first block, and how many elements it has."""
    tensor = tl.load(owners + tl.program_id(0))
    row = table + tensor * WIDTH
    length = tl.load(row + PART_LENGTH)
    start = (tl.program_id(0) - tl.load(row + FIRST_PART)) * length
    return tensor, row, start // BLOCK, tl.minimum(tl.load(row + COUNT) - start, length)


@triton.jit
def _sum_part(address, block, left, MASKS: tl.constexpr, KIND: tl.constexpr):
    """Return the sum of a part of a tensor, and that of its squares."""
    total, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    while left > 0:
        bits = blocks.load(address, block * BLOCK, left, KIND)
        values = blocks.weights_of(bits, KIND) if MASKS else blocks.widen(bits, KIND)
        total += values
        squares += values * values
        block += 1
        left -= BLOCK
    return tl.sum(total), tl.sum(squares)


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
    tensor, _, block, left = _own_part(table, owners)
    total, squares = _sum_part(tl.load(weights + tensor), block, left, True, KIND)
    tl.store(parts + 2 * tl.program_id(0), total)
    tl.store(parts + 2 * tl.program_id(0) + 1, squares)


@triton.jit(do_not_specialize=["width"])
def measure_steps(table, owners, weights, kept, whole_counts, shares, width, KIND: tl.constexpr):
    """`Weight.measure_step`, for one part. Each tensor has a row of `width` in `shares`.

    With a width of 1, that row is the result, and `sum_steps` is not needed.
    """
    tensor, row, block, left = _own_part(table, owners)
    weight, keep = tl.load(weights + tensor), tl.load(kept + tensor)
    squares = tl.zeros((BLOCK,), tl.float32)
    while left > 0:
        step = blocks.widen(blocks.load(weight, block * BLOCK, left, KIND), KIND)
        step -= blocks.widen(blocks.load(keep, block * BLOCK, left, KIND), KIND)
        squares += tl.where(tl.abs(step) < float("inf"), step * step, 0.0)
        block += 1
        left -= BLOCK
    place = tensor * width + tl.program_id(0) - tl.load(row + FIRST_PART)
    share = tl.div_rn(tl.sum(squares), tl.load(whole_counts + tensor))
    tl.store(shares + place, share, (width > 1) | (share > 0))


@triton.jit(do_not_specialize=["width"])
def sum_steps(table, owners, shares, squared_steps, width, KIND: tl.constexpr):
    """Add up each tensor's shares. One that has not moved keeps its last step."""
    tensor, at = tl.program_id(0), tl.arange(0, MOST_PARTS)
    total = tl.sum(tl.load(shares + tensor * width + at, at < width, 0.0))
    tl.store(squared_steps + tensor, total, total > 0)


@triton.jit
def inspect_gradients(table, owners, gradients, overflow, KIND: tl.constexpr):
    """Set `overflow` if a gradient is not finite."""
    tensor, _, block, left = _own_part(table, owners)
    gradient = tl.load(gradients + tensor)
    if gradient != 0:
        squares = _sum_part(gradient, block, left, False, KIND)[1]
        if (squares < float("inf")) == 0:
            tl.store(overflow, float("inf"))  # Programs that race here store the same.


@triton.jit(do_not_specialize_on_alignment=["overflow", "scale"])
def update_sigmas(
    table,
    owners,
    sigmas,
    chosen,
    gradients,
    overflow,
    scale,
    beta,
    late_zeta,
    early_zeta,
    KIND: tl.constexpr,
):
    """`DeltaRule.update`: σ becomes ζ·(σ + β·|g| / scale)."""
    if tl.load(overflow) < float("inf"):
        tensor, row, first, left = blocks.own_block(table, owners)
        address, gradient = tl.load(sigmas + tensor), tl.load(gradients + tensor)
        places = blocks.logical_places(row, first)
        sigma = blocks.load_sigma(address, row, first, left, places)
        slope = blocks.load(gradient, first, tl.where(gradient != 0, left, 0), KIND)
        gain = tl.div_rn(tl.cast(beta, tl.float32), tl.load(scale))
        zeta = tl.where(tl.load(row + EARLY) != 0, early_zeta, late_zeta).to(tl.float32)
        grown = (sigma + tl.abs(blocks.widen(slope, KIND)) * gain) * zeta
        bits = tl.where(blocks.is_padding(row, places), 0, grown.to(tl.int32, bitcast=True))
        if tl.load(row + SLOW) == 1:
            blocks.store(address, first, left, bits, tl.float32)
        else:
            tl.store(blocks.pointer(address, tl.float32) + places, bits, tl.arange(0, BLOCK) < left)
        if first == 0:
            drained = tl.load(chosen + tensor) * zeta
            tl.debug_barrier()  # Every thread has read the old value.
            tl.store(chosen + tensor, drained)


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
