"""Which axes of a tensor hold the units that compete to be kept."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

UNITS = (None, "element", "channel", "last")
_BLOCK_ELEMENTS = 2**18


class Axes(NamedTuple):
    """A shape cut in three: a mask is drawn for each row, over the units, and shared inside."""

    n_rows: int
    n_units: int
    row_shape: tuple[int, ...]
    # The shape in which one number a unit broadcasts against the tensor.
    unit_shape: tuple[int, ...]
    other_axes: tuple[int, ...]


def split_axes(shape: Sequence[int], units: str | None) -> Axes:
    shape, dims = tuple(shape), len(shape)  # Slicing a `torch.Size` is several times slower.
    # 3-D input defaults to "last", as under "element" a sequence's padding would change its noise.
    if dims < 2 or units == "last" or (units is None and dims == 3):
        first, end = dims - 1, dims
    else:
        first, end = 1, 2 if units == "channel" else dims
    rows, own = shape[:first], shape[first:end]
    others = (*range(first), *range(end, dims))
    return Axes(math.prod(rows), math.prod(own), rows, own + (1,) * (dims - end), others)


def row_blocks(x: Tensor) -> Sequence[Tensor]:
    """Split the first axis so that temporaries stay in the CPU's cache.

    Faulting in the pages of one large temporary takes longer than the arithmetic on it.
    """
    if torch.compiler.is_compiling() or not x.is_cpu or x.numel() <= _BLOCK_ELEMENTS:
        return [x]
    return torch.split(x, max(1, _BLOCK_ELEMENTS * len(x) // x.numel()))
