"""Each unit's sum of squares, in parts that the table's kernel adds up in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_sdr.dropout.kernels.tiles import WARPS, Tiling, elements

# About four for each multiprocessor of an H100. More would lengthen the table's serial sum.
_PROGRAMS = 512


@triton.jit(do_not_specialize=["n_lines", "n_tiles"])
def sum_squares(
    x,
    parts,
    n_tiles,
    n_lines,
    n_units,
    n_inner,
    LINES: tl.constexpr,
    UNITS: tl.constexpr,
    INNER: tl.constexpr,
):
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)
    inner_tiles = (n_inner + INNER - 1) // INNER
    sums = tl.zeros((LINES, UNITS, INNER), tl.float32)
    index = tl.program_id(1)
    while index < n_tiles:
        line = index // inner_tiles * LINES + tl.arange(0, LINES)
        inner = index % inner_tiles * INNER + tl.arange(0, INNER)
        at, inside = elements(line, unit, inner, n_lines, n_units, n_inner)
        values = tl.load(x + at, inside, 0.0).to(tl.float32)
        sums += values * values
        index += tl.num_programs(1)
    total = tl.sum(tl.sum(sums, 2), 0)
    tl.store(parts + tl.program_id(1) * n_units + unit, total, unit < n_units)


def partial_squares(x: Tensor, tiling: Tiling) -> Tensor:
    """Return a matrix whose columns sum to the units' sums of squares."""
    line_tiles, unit_tiles, inner_tiles = tiling.counts
    n_tiles = line_tiles * inner_tiles
    n_parts = max(1, min(n_tiles, _PROGRAMS // unit_tiles))
    parts = x.new_empty(n_parts, tiling.sizes[1], dtype=torch.float32)
    sum_squares[unit_tiles, n_parts](
        x, parts, n_tiles, *tiling.sizes, *tiling.block, num_warps=WARPS
    )
    return parts
