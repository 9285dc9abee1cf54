"""Masks for dense tensors: small whole numbers for each row, times one scale for each unit."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sdr.dropout.alias import alias_table, look_up, random_words
from lightning_sdr.dropout.inputs import is_plain
from lightning_sdr.dropout.intervals import RANDOM_RANGE, interval_ends, random_integers
from lightning_sdr.dropout.probabilities import keep_probabilities
from lightning_sdr.dropout.units import Axes, row_blocks

LARGEST_INT16 = 2**15 - 1
# Up to this k, a count leaves int16's range around its mean with probability below 1e-55.
_MOST_DRAWS_FOR_INT16 = 2**24


class Mask(NamedTuple):
    """`counts · scale`. If `centred`, the counts are stored less their rounded means."""

    counts: Tensor
    scale: Tensor
    centred: bool = False


def _rounded_means(scale: Tensor) -> Tensor:
    return scale.reciprocal().round_()


def _storage(dead: Tensor, scale: Tensor, k: int) -> tuple[Tensor, torch.dtype, bool]:
    """Return what each unit's count starts from, the counts' dtype, and if they are centred."""
    start = dead.int()
    centred = LARGEST_INT16 < k <= _MOST_DRAWS_FOR_INT16
    if centred:
        start -= _rounded_means(scale).int()
    return start, torch.int16 if k <= _MOST_DRAWS_FOR_INT16 else torch.int32, centred


def multinomial_mask(probabilities: Tensor, k: int, n_rows: int) -> Mask:
    """Draw mᵢ/(k·pᵢ) for each row, with m ~ Multinomial(k; p); 1 where pᵢ is 0."""
    draw = _multinomial_by_alias if probabilities.is_cpu else _multinomial_by_search
    return draw(probabilities, k, n_rows)


def _multinomial_by_alias(probabilities: Tensor, k: int, n_rows: int) -> Mask:
    dead = probabilities.logical_not()
    # With no live unit, the draws fall anywhere and count for nothing.
    all_dead = dead.all()
    table = alias_table(probabilities, dead == all_dead)
    scale = (2**table.bits / k / table.numerators.to(probabilities.dtype)).masked_fill_(dead, 1)
    start, dtype, centred = _storage(dead, scale, k)
    step = (~all_dead).int()
    counts = start.new_empty((n_rows, len(start)), dtype=dtype)
    for block in row_blocks(counts):
        words = random_words(len(block) * k, table.entries.dtype, block.device)
        drawn = look_up(table, words).view(-1, k).long()
        block.copy_(start.expand_as(block).scatter_add(1, drawn, step.expand_as(drawn)))
    return Mask(counts, scale, centred)


def _multinomial_by_search(probabilities: Tensor, k: int, n_rows: int) -> Mask:
    ends = interval_ends(probabilities)
    # With no live unit, the draws fall on one more unit at the end, which is cut off.
    widths = ends.diff(prepend=ends.new_zeros(1), append=ends[-1:])
    dead = widths.logical_not()
    scale = (RANDOM_RANGE / k / widths.to(probabilities.dtype)).masked_fill_(dead, 1)
    start, dtype, centred = _storage(dead, scale, k)
    drawn = torch.searchsorted(ends, random_integers((n_rows, k), ends.device), right=True)
    counts = start.repeat(n_rows, 1).scatter_add_(1, drawn, start.new_ones(()).expand_as(drawn))
    return Mask(counts[:, :-1].to(dtype).contiguous(), scale[:-1], centred)


def bernoulli_mask(probabilities: Tensor, k: int, floor: float, n_rows: int) -> Mask:
    """Keep each unit independently, with its `keep_probabilities`, and divide by that chance."""
    n_units = len(probabilities)
    keep = keep_probabilities(probabilities, k, floor)
    if not keep.is_cpu:
        thresholds = (keep * RANDOM_RANGE).ceil_()
        kept = random_integers((n_rows, n_units), keep.device) < thresholds.long()
        return Mask(kept, RANDOM_RANGE / thresholds)
    dtype = torch.int16 if 16 * k >= n_units else torch.int32
    levels = 2 ** (8 * dtype.itemsize)
    thresholds = (keep * levels).round_().clamp_(min=1)
    highest_kept = (thresholds.long() - (levels // 2 + 1)).to(dtype)
    kept = thresholds.new_empty((n_rows, n_units), dtype=torch.uint8)
    for block in row_blocks(kept):
        # The comparison is made in place, because one that returns booleans is not vectorised.
        words = random_words(block.numel(), dtype, block.device).view_as(block)
        block.copy_(words.le_(highest_kept))
    return Mask(kept, levels / thresholds)


def times_mask(x: Tensor, counts: Tensor, scale: Tensor, centred: bool) -> Tensor:
    if x.is_cpu:  # On a CPU, arithmetic on two dtypes would make a second temporary.
        mask = counts.to(scale.dtype)
        (mask.add_(_rounded_means(scale)) if centred else mask).mul_(scale)
    else:
        mask = (counts + _rounded_means(scale) if centred else counts) * scale
    # The product takes the mask's memory, unless that would lose a layout such as channels-last.
    in_place = is_plain(x) and mask.shape == x.shape and x.is_contiguous()
    return (mask.mul_(x) if in_place else x * mask).to(x.dtype)


class _ApplyMask(torch.autograd.Function):
    """Keeps the counts for backward, which take half the bytes of the mask or less."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: Tensor, scale: Tensor, centred: bool) -> Tensor:
        ctx.save_for_backward(counts, scale)
        ctx.centred = centred
        return times_mask(x, counts, scale, centred)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        counts, scale = ctx.saved_tensors
        return times_mask(gradient, counts, scale, ctx.centred), None, None, None


def apply_mask(x: Tensor, mask: Mask, axes: Axes) -> Tensor:
    counts = mask.counts.view(axes.row_shape + axes.unit_shape)
    scale = mask.scale.view(axes.unit_shape)
    if not is_plain(x):
        return times_mask(x, counts, scale, mask.centred)
    masked: Tensor = _ApplyMask.apply(x, counts, scale, mask.centred)
    return masked
