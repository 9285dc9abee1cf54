"""The tables through which one launch reaches all of a bank's tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

from lightning_sdr._seeding import derive_seed
from lightning_sdr.noise.context import WeightContext
from lightning_sdr.noise.kernels import blocks
from lightning_sdr.noise.kernels.geometry import Geometry, geometry_of
from lightning_sdr.noise.kernels.variants import Variant
from lightning_sdr.noise.weight import Weight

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
    """The device's description of some weights, which stays the same for as long as they live.

    Attributes:
        rows: Each tensor's row, with the columns that `blocks` names.
        blocks: The tensor of each program that works on a block; `tiles` and `parts` likewise.
        blocks_with_sigma: How many blocks have their own σ. They come first, as do their parts.
        records: Each block's two words, which `draws` describes.
        figures: Where each tensor's figures lie, one for each of its groups or one in all.
        sums: Each part's sum, and that of its squares.
        step_shares: A row for each tensor, whose sum is its entry in `squared_steps`.
    """

    def __init__(self, variant: Variant, weights: Sequence[Weight]) -> None:
        kept, contexts = [w.mean for w in weights], [w.context for w in weights]
        geometries = [geometry_of(weight.mean, weight, variant) or Geometry() for weight in weights]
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
        tile_counts = -(-groups // (BLOCK // variant.span)) * variant.by_group

        self.blocks_with_sigma = int(block_counts[has_sigma].sum())
        self.parts_with_sigma = int(part_counts[has_sigma].sum())
        self.blocks, first_blocks = self._programs(block_counts)
        self.tiles, first_tiles = self._programs(tile_counts)
        self.parts, first_parts = self._programs(part_counts)
        self.owner_of_block = self._order.repeat(block_counts[self._order])
        early = [context.early for context in contexts]
        padding = list(map(_padding, kept, contexts))
        columns: list[Any] = [geometries, counts, early, padding, first_blocks, first_tiles]
        columns += [first_parts, part_counts, a_part * BLOCK]
        self.rows = upload(np.column_stack(columns), device, np.int32)
        self.keys = upload([derive_seed(context.name) for context in contexts], device)
        self.kept = upload(addresses_of(kept), device)
        self.sigmas = upload(addresses_of([c.state.get("sigma") for c in contexts]), device)
        self.whole_counts = upload([c.shape.numel() for c in contexts], device, np.float32)

        zeros = partial(torch.zeros, device=device)
        self.records = zeros(len(self.blocks), 2, dtype=torch.int64)
        self.changed = zeros(len(self.blocks), dtype=torch.int8)
        self.absorbed = zeros(len(weights), dtype=torch.int32)
        self.sums = zeros(len(self.parts), 2, dtype=torch.float32)
        self.chosen = _moved_into_one(contexts, "chosen_sigma", device)
        self.squared_steps = _moved_into_one(contexts, "squared_step", device)
        width = int(part_counts[has_sigma].max(initial=1))
        self.step_shares = (
            zeros(len(weights), width, dtype=torch.float32)
            if width > 1
            else self.squared_steps[:, None]
        )

        # A group's largest weight fits the weights' own dtype.
        self.figure_dtype = variant.dtype if variant.rounds else torch.float32
        lengths = groups if variant.by_group else np.ones_like(groups)
        self._figures = zeros(int(lengths.sum()), dtype=self.figure_dtype)
        self.figures = upload(addresses_of(self._figures.split(lengths.tolist())), device)

    def _programs(self, counts: _Counts) -> tuple[Tensor, _Counts]:
        """Return each program's tensor, and each tensor's first program."""
        ordered, firsts = counts[self._order], np.empty_like(counts)
        firsts[self._order] = ordered.cumsum() - ordered
        return upload(self._order.repeat(ordered), self._device, np.int32), firsts


def _moved_into_one(contexts: list[WeightContext], key: str, device: torch.device) -> Tensor:
    """Return a vector, of which each context's scalar of that name is an element from now on."""
    vector = torch.zeros(len(contexts), dtype=torch.float32, device=device)
    for context, element in zip(contexts, vector.unbind(), strict=True):
        if key in context.state:
            context.state[key] = element.copy_(context.state[key])
    return vector


def _padding(tensor: Tensor, context: WeightContext) -> tuple[int, int]:
    if context.padding_row is None or not tensor.numel():
        return 0, 0
    row, length = context.padding_row % len(tensor), tensor.numel() // len(tensor)
    return row * length, (row + 1) * length
