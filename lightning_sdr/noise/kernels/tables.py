"""The tables through which one launch reaches all of a bank's tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

from lightning_sdr._seeding import derive_seed
from lightning_sdr.noise.context import WeightContext
from lightning_sdr.noise.kernels import blocks
from lightning_sdr.noise.kernels.geometry import Geometry
from lightning_sdr.noise.kernels.recipes import Recipe

BLOCK: int = blocks.BLOCK.value
_FEWEST_BLOCKS_A_PART = 4

_Counts = NDArray[np.int64]


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """A copy from pinned memory needs no wait. Torch keeps that memory until it is done."""
    table = torch.from_numpy(np.array(values, dtype))
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table


def addresses_of(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


class Tables:
    """What stays the same for as long as a bank lives.

    Attributes:
        rows: Each tensor's row, with the columns that `blocks` names.
        blocks: The tensor of each program that works on a block; `tiles` and `parts` likewise.
        blocks_with_sigma: How many blocks have their own σ. They come first.
        figures: Where each tensor's figures lie, one for each of its groups or one in all.
    """

    def __init__(
        self,
        recipe: Recipe,
        kept: list[Tensor],
        contexts: list[WeightContext],
        geometries: list[Geometry],
    ) -> None:
        self._device = device = kept[0].device
        has_sigma = np.array(["sigma" in context.state for context in contexts])
        self._order = np.argsort(~has_sigma, kind="stable")
        counts = np.array([tensor.numel() for tensor in kept], np.int64)
        groups = counts // np.array([geometry.size for geometry in geometries], np.int64)
        block_counts = -(-counts // BLOCK)
        a_part: _Counts = np.maximum(
            -(-block_counts // blocks.MOST_PARTS.value), _FEWEST_BLOCKS_A_PART
        )
        part_counts = -(-block_counts // a_part)
        tile_counts = -(-groups // (BLOCK // recipe.span)) * recipe.by_group

        self.blocks_with_sigma = int(block_counts[has_sigma].sum())
        self.blocks, self.first_blocks = self._programs(block_counts)
        self.tiles, first_tiles = self._programs(tile_counts)
        self.parts, first_parts = self._programs(part_counts)
        early = [context.early for context in contexts]
        padding = list(map(_padding, kept, contexts))
        columns: list[Any] = [
            geometries,
            counts,
            early,
            padding,
            self.first_blocks,
            first_tiles,
            first_parts,
        ]
        self.rows = upload(
            np.column_stack([*columns, part_counts, a_part * BLOCK]), device, np.int32
        )
        self.keys = upload([derive_seed(context.name) for context in contexts], device)
        self.kept = upload(addresses_of(kept), device)

        # A group's largest weight fits the weights' own dtype.
        self.figure_dtype = recipe.dtype if recipe.rounds else torch.float32
        lengths = groups if recipe.by_group else np.ones_like(groups)
        self._figures = torch.empty(int(lengths.sum()), dtype=self.figure_dtype, device=device)
        self.figures = upload(addresses_of(self._figures.split(lengths.tolist())), device)

    def _programs(self, counts: _Counts) -> tuple[Tensor, _Counts]:
        """Return each program's tensor, and each tensor's first program."""
        ordered, firsts = counts[self._order], np.empty_like(counts)
        firsts[self._order] = ordered.cumsum() - ordered
        return upload(self._order.repeat(ordered), self._device, np.int32), firsts


def _padding(tensor: Tensor, context: WeightContext) -> tuple[int, int]:
    if context.padding_row is None or not tensor.numel():
        return 0, 0
    row, length = context.padding_row % len(tensor), tensor.numel() // len(tensor)
    return row * length, (row + 1) * length
