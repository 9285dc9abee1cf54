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

    rows: tuple[int, ...]
    units: tuple[int, ...]
    inside: tuple[int, ...]

    @property
    def n_rows(self) -> int:
        return math.prod(self.rows)

    @property
    def n_units(self) -> int:
        return math.prod(self.units)

    @property
    def unit_shape(self) -> tuple[int, ...]:
        """The shape in which one number a unit broadcasts against the tensor."""
        return self.units + (1,) * len(self.inside)


def split_axes(shape: Sequence[int], units: str | None) -> Axes:
    shape = tuple(shape)
    if len(shape) < 2:
        return Axes((), shape, ())
    # Under "element", the noise of a sequence would depend on how far it is padded.
    if units == "last" or (units is None and len(shape) == 3):
        return Axes(shape[:-1], shape[-1:], ())
    if units == "channel":
        return Axes(shape[:1], shape[1:2], shape[2:])
    return Axes(shape[:1], shape[1:], ())


def row_blocks(x: Tensor) -> Sequence[Tensor]:
    """Split the first axis so that temporaries stay in the CPU's cache.

    Faulting in the pages of one large temporary takes longer than the arithmetic on it.
    """
    if torch.compiler.is_compiling() or not x.is_cpu or x.numel() <= _BLOCK_ELEMENTS:
        return [x]
    return x.split(max(1, _BLOCK_ELEMENTS * len(x) // x.numel()))
