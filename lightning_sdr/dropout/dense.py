"""Masks for dense tensors: small whole numbers for each row, times one scale for each unit."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sdr.dropout.alias import alias_table, look_up, random_words
from lightning_sdr.dropout.probabilities import keep_probabilities
from lightning_sdr.dropout.units import Axes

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
    table = alias_table(probabilities)
    live = probabilities > 0
    scale = torch.where(live, (2**table.bits / k) / table.tickets.to(probabilities.dtype), 1)
    start = (~live).int()
    centred = _LARGEST_INT16 < k <= _MOST_DRAWS_FOR_INT16
    if centred:
        start -= _rounded_means(scale).int()
    words = random_words(n_rows * k, table.entries.dtype, probabilities.device)
    drawn = look_up(table, words).view(n_rows, k).long()
    counts = start.repeat(n_rows, 1).scatter_add_(1, drawn, live.any().int().expand(n_rows, k))
    return Mask(counts.short() if k <= _MOST_DRAWS_FOR_INT16 else counts, scale, centred)


def bernoulli_mask(probabilities: Tensor, k: int, n_rows: int) -> Mask:
    """Keep each unit independently, k of them on average, and divide by its chance."""
    n_units = len(probabilities)
    dtype = torch.int16 if 16 * k >= n_units else torch.int32
    levels = 2 ** (8 * dtype.itemsize)
    tickets = (keep_probabilities(probabilities, k) * levels).round_().clamp_(min=1)
    highest_kept = (tickets.long() - (levels // 2 + 1)).to(dtype)
    words = random_words(n_rows * n_units, dtype, probabilities.device).view(n_rows, n_units)
    return Mask((words <= highest_kept).view(torch.uint8), levels / tickets)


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
    counts = mask.counts.view(axes.rows + axes.unit_shape)
    scale = mask.scale.view(axes.unit_shape)
    if torch.compiler.is_compiling():  # The compiler chooses what to keep.
        return _times_mask(x, counts, scale, mask.centred)
    masked: Tensor = _ApplyMask.apply(x, counts, scale, mask.centred)
    return masked
