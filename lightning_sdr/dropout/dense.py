"""Masks for dense tensors: small whole numbers for each row, times one scale for each unit."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sdr.dropout.alias import alias_table, look_up, random_words
from lightning_sdr.dropout.probabilities import keep_probabilities
from lightning_sdr.dropout.units import Axes, row_blocks

_LARGEST_INT16 = 2**15 - 1
# Up to this k, a count leaves int16's range around its mean with probability below 1e-55.
_MOST_DRAWS_FOR_INT16 = 2**24


class Mask(NamedTuple):
    """`counts · scale`. If `centred`, the counts are stored less their rounded means."""

    counts: Tensor
    scale: Tensor
    centred: bool = False


def _rounded_means(scale: Tensor) -> Tensor:
    return scale.reciprocal().round_()


def multinomial_mask(probabilities: Tensor, k: int, n_rows: int) -> Mask:
    """Draw mᵢ/(k·pᵢ) for each row, with m ~ Multinomial(k; p); 1 where pᵢ is 0."""
    dead = probabilities.logical_not()
    # With no live unit, the draws fall anywhere and count for nothing.
    all_dead = dead.all()
    table = alias_table(probabilities, dead == all_dead)
    scale = (2**table.bits / k / table.tickets.to(probabilities.dtype)).masked_fill_(dead, 1)
    start, step = dead.int(), (~all_dead).int()
    centred = _LARGEST_INT16 < k <= _MOST_DRAWS_FOR_INT16
    if centred:
        start -= _rounded_means(scale).int()
    dtype = torch.int16 if k <= _MOST_DRAWS_FOR_INT16 else torch.int32
    counts = start.new_empty((n_rows, len(start)), dtype=dtype)
    for block in row_blocks(counts):
        words = random_words(len(block) * k, table.entries.dtype, block.device)
        drawn = look_up(table, words).view(-1, k).long()
        block.copy_(start.expand_as(block).scatter_add(1, drawn, step.expand_as(drawn)))
    return Mask(counts, scale, centred)


def bernoulli_mask(probabilities: Tensor, k: int, n_rows: int) -> Mask:
    """Keep each unit independently, k of them on average, and divide by its chance."""
    n_units = len(probabilities)
    dtype = torch.int16 if 16 * k >= n_units else torch.int32
    levels = 2 ** (8 * dtype.itemsize)
    tickets = (keep_probabilities(probabilities, k) * levels).round_().clamp_(min=1)
    highest_kept = (tickets.long() - (levels // 2 + 1)).to(dtype)
    kept = tickets.new_empty((n_rows, n_units), dtype=torch.uint8)
    for block in row_blocks(kept):
        # In place, as a comparison that returns booleans is not vectorised.
        words = random_words(block.numel(), dtype, block.device).view_as(block)
        block.copy_(words.le_(highest_kept))
    return Mask(kept, levels / tickets)


def _times_mask(x: Tensor, counts: Tensor, scale: Tensor, centred: bool) -> Tensor:
    mask = counts.to(scale.dtype)
    if centred:
        mask += _rounded_means(scale)
    mask *= scale
    # Reusing the mask's memory would lose a layout such as channels-last.
    product = mask.mul_(x) if mask.shape == x.shape and x.is_contiguous() else x * mask
    return product.to(x.dtype)


class _ApplyMask(torch.autograd.Function):
    """Keeps the counts for backward, which take half the bytes of the mask or less."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: Tensor, scale: Tensor, centred: bool) -> Tensor:
        ctx.save_for_backward(counts, scale)
        ctx.centred = centred
        return _times_mask(x, counts, scale, centred)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        counts, scale = ctx.saved_tensors
        return _times_mask(gradient, counts, scale, ctx.centred), None, None, None


def apply_mask(x: Tensor, mask: Mask, axes: Axes) -> Tensor:
    counts = mask.counts.view(axes.row_shape + axes.unit_shape)
    scale = mask.scale.view(axes.unit_shape)
    # The compiler chooses what to keep, and the kind of Function that `torch.func` takes is slow.
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return _times_mask(x, counts, scale, mask.centred)
    masked: Tensor = _ApplyMask.apply(x, counts, scale, mask.centred)
    return masked
