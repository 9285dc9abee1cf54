"""How a contiguous tensor of lines × units × inner elements is shared among programs."""

from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl  # noqa: F401 (The interpreter looks for it.)

# With eight warps, a thread has 16 elements: two vector loads in half precision.
_ELEMENTS = 4096
WARPS = 8
# A tile takes at least this many adjacent elements, so that it reads whole cache lines.
_SHORTEST_RUN = 128
# One call of the random generator gives four words, which serve four units.
_FEWEST_UNITS = 4


class Tiling(NamedTuple):
    """For each axis: the tensor's `sizes`, a tile's `block` sizes, and the `counts` of tiles."""

    sizes: tuple[int, ...]
    block: tuple[int, ...]
    counts: tuple[int, ...]


@lru_cache(maxsize=1024)
def tile(n_lines: int, n_units: int, n_inner: int) -> Tiling:
    inner = min(triton.next_power_of_2(n_inner), _ELEMENTS // _FEWEST_UNITS)
    room = _ELEMENTS // inner
    widest = max(_SHORTEST_RUN // inner, room // triton.next_power_of_2(n_lines))
    units = max(_FEWEST_UNITS, min(triton.next_power_of_2(n_units), widest))
    sizes, block = (n_lines, n_units, n_inner), (room // units, units, inner)
    return Tiling(sizes, block, tuple(map(triton.cdiv, sizes, block)))


@triton.jit
def elements(line, unit, inner, n_lines, n_units, n_inner):
    """Return a tile's offsets, and which of them lie inside the tensor."""
    line, unit, inner = line[:, None, None], unit[None, :, None], inner[None, None, :]
    inside = (line < n_lines) & (unit < n_units) & (inner < n_inner)
    return (line * n_units + unit) * n_inner + inner, inside
