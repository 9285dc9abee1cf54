"""Draw the counts and multiply by them. A random word depends only on the seed and its place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_sdr.dropout.kernels.tables import RANDOM_RANGE, Table
from lightning_sdr.dropout.kernels.tiles import WARPS, Tiling, elements

_PAIRS = 512


@triton.jit
def _integer_below(limit, high, low):
    """Scale 64 random bits to an integer below `limit`. The chances differ by less than 2⁻³³."""
    limit = limit.to(tl.uint64)
    scaled = high.to(tl.uint64) * limit + ((low.to(tl.uint64) * limit) >> 32)
    return (scaled >> 32).to(tl.int32)


@triton.jit(do_not_specialize=["n_draws", "n_units", "k"])
def tally_draws(seed, ends, tallies, n_draws, n_units, k, PAIRS: tl.constexpr):
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    a, b, c, d = tl.randint4x(tl.load(seed), pair)
    total_width = tl.load(ends + n_units - 1)
    point = _integer_below(total_width, tl.join(a, b), tl.join(c, d))
    # Bisect for the first interval that ends above the point. It lies in [unit, unit + width).
    unit = tl.zeros((PAIRS, 2), tl.int32)
    width = n_units
    while width > 1:
        half = width // 2
        unit += tl.where(tl.load(ends + (unit + half - 1)) <= point, half, 0)
        width -= half
    draw = 2 * pair[:, None] + tl.arange(0, 2)[None, :]
    counted = (draw < n_draws) & (total_width > 0)
    tl.atomic_add(tallies + (draw // k * n_units + unit), 1, counted, sem="relaxed")


@triton.jit
def _random_integers(seed, row, first_unit, UNITS: tl.constexpr):
    """Return an integer below 2³⁰ for each row and unit."""
    row, four = tl.broadcast(row[:, None], (first_unit // 4 + tl.arange(0, UNITS // 4))[None, :])
    zero = tl.zeros_like(row)
    a, b, c, d = tl.philox(seed, four, row, zero, zero)
    return (tl.interleave(tl.interleave(a, c), tl.interleave(b, d)) >> 2).to(tl.int32)


@triton.jit
def _rounded_means(scale):
    # Adding 1.5·2²³ rounds half to even, as torch does. The interpreter has no `rint`.
    return (tl.math.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale) + 12582912.0) - 12582912.0


@triton.jit(do_not_specialize=["n_lines"])
def apply_counts(
    x,
    output,
    counts,
    scales,
    seed,
    ends,
    tallies,
    lines_a_row,
    n_lines,
    n_units,
    n_inner,
    LINES: tl.constexpr,
    UNITS: tl.constexpr,
    INNER: tl.constexpr,
    CENTRED: tl.constexpr,
):
    """With a `seed`, make the counts and store them. Without one, load them."""
    inner_tiles, unit_tiles = (n_inner + INNER - 1) // INNER, (n_units + UNITS - 1) // UNITS
    first_inner = tl.program_id(0) % inner_tiles * INNER
    first_unit = tl.program_id(0) // inner_tiles % unit_tiles * UNITS
    line = tl.program_id(0) // inner_tiles // unit_tiles * LINES + tl.arange(0, LINES)
    unit, inner = first_unit + tl.arange(0, UNITS), first_inner + tl.arange(0, INNER)
    at, inside = elements(line, unit, inner, n_lines, n_units, n_inner)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)

    row = line // lines_a_row
    cell = row[:, None] * n_units + unit[None, :]
    is_cell = (line < n_lines)[:, None] & (unit < n_units)[None, :]
    scale = tl.load(scales + unit, unit < n_units, 1.0)
    if seed is None:
        count = tl.load(counts + cell, is_cell, 0)
    else:
        if tallies is None:
            threshold = (tl.full((UNITS,), RANDOM_RANGE, tl.float32) / scale + 0.5).to(tl.int32)
            count = _random_integers(tl.load(seed), row, first_unit, UNITS) < threshold[None, :]
        else:
            # A unit with an empty interval is never drawn, and passes with a count of 1.
            begin = tl.load(ends + unit - 1, (unit > 0) & (unit < n_units), 0)
            start = (tl.load(ends + unit, unit < n_units, 0) == begin).to(tl.int32)
            if CENTRED:
                start -= _rounded_means(scale).to(tl.int32)
            count = tl.load(tallies + cell, is_cell, 0) + start[None, :]
        is_first = (line % lines_a_row == 0)[:, None] & (first_inner == 0)
        tl.store(counts + cell, count.to(counts.dtype.element_ty), is_cell & is_first)

    mask = count.to(tl.float32)
    if CENTRED:
        mask += _rounded_means(scale)[None, :]
    mask *= scale[None, :]
    tl.store(output + at, (values * mask[:, :, None]).to(output.dtype.element_ty), inside)


def _apply(
    x: Tensor, counts: Tensor, scales: Tensor, tiling: Tiling, centred: bool, *draw: Tensor | None
) -> Tensor:
    output = torch.empty_like(x)
    sizes, block, (line_tiles, unit_tiles, inner_tiles) = tiling
    lines_a_row = sizes[0] * sizes[1] // counts.numel()
    apply_counts[(line_tiles * unit_tiles * inner_tiles,)](
        x, output, counts, scales, *draw, lines_a_row, *sizes, *block, centred, num_warps=WARPS
    )
    return output


def draw_and_apply(
    x: Tensor, counts: Tensor, table: Table, k: int, tiling: Tiling, centred: bool
) -> Tensor:
    """Fill `counts`, which has an element for each row and unit, and return `x` times the mask."""
    # The seed stays on the device, so each replay of a CUDA graph draws a new one.
    seed = torch.randint(2**62, (1,), device=x.device)
    if table.tallies is not None:
        n_units = tiling.sizes[1]
        n_draws = counts.numel() // n_units * k
        tally_draws[(-(-n_draws // (2 * _PAIRS)),)](
            seed, table.ends, table.tallies, n_draws, n_units, k, _PAIRS
        )
    return _apply(x, counts, table.scales, tiling, centred, seed, table.ends, table.tallies)


def apply_stored(
    x: Tensor, counts: Tensor, scales: Tensor, tiling: Tiling, centred: bool
) -> Tensor:
    return _apply(x, counts, scales, tiling, centred, None, None, None)
