"""Dense dropout on CUDA in a handful of launches. `dense.py` is its oracle and its fallback."""

import math
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sdr._triton import Kernels
from lightning_sdr.dropout import dense
from lightning_sdr.dropout.inputs import is_plain
from lightning_sdr.dropout.probabilities import (
    keep_probabilities,
    optimal_probabilities,
    unit_norms,
)
from lightning_sdr.dropout.units import Axes, split_axes

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A single program builds the table. Beyond this many units, plain PyTorch would be done sooner.
_MOST_UNITS = 2**21
# Offsets are 32-bit, and a tile may reach past the end.
_MOST_ELEMENTS = 2**31 - 2**16


class _Plan(NamedTuple):
    """A contiguous tensor as lines × units × inner elements, and the mask's shapes beside it."""

    sizes: tuple[int, int, int]
    n_rows: int
    counts_shape: tuple[int, ...]
    scale_shape: tuple[int, ...]
    n_channels: int = 1


class _Drawn(NamedTuple):
    """`counts`, `scales` and `centred` are those of a `dense.Mask`."""

    output: Tensor
    probabilities: Tensor
    counts: Tensor
    scales: Tensor
    centred: bool


@lru_cache(maxsize=1024)
def _plan(shape: torch.Size, axes: Axes, channels_last: bool) -> _Plan:
    """`shape` is the user's. With `channels_last`, the plan is for axis 1 moved to the end."""
    shared = math.prod(shape) // (axes.n_rows * axes.n_units)
    if not channels_last:
        sizes = (axes.n_rows, axes.n_units, shared)
        return _Plan(sizes, axes.n_rows, axes.row_shape + axes.unit_shape, axes.unit_shape)
    own = (*axes.unit_shape[1:], shape[1])
    n_channels = shape[1] if shared == 1 else 1
    sizes = (axes.n_rows * shared, axes.n_units, 1)
    return _Plan(sizes, axes.n_rows, (shape[0], *own), own, n_channels)


def _draw(x: Tensor, plan: _Plan, fixed: Tensor | None, k: int, floor: float | None) -> _Drawn:
    from lightning_sdr.dropout import kernels

    tiling = kernels.tile(*plan.sizes)
    centred = floor is None and k > dense.LARGEST_INT16
    counts = x.new_empty(plan.counts_shape, dtype=torch.int16 if floor is None else torch.bool)
    source = kernels.partial_squares(x, tiling) if fixed is None else fixed.float().contiguous()
    table = kernels.make_table(source, k, floor, plan.n_rows, plan.n_channels)
    output = kernels.draw_and_apply(x, counts, table, k, tiling, centred)
    return _Drawn(output, table.probabilities, counts, table.scales, centred)


def _times_mask(x: Tensor, counts: Tensor, scales: Tensor, centred: bool, plan: _Plan) -> Tensor:
    from lightning_sdr.dropout import kernels

    x, counts, scales = x.contiguous(), counts.contiguous(), scales.contiguous()
    return kernels.apply_stored(x, counts, scales, kernels.tile(*plan.sizes), centred)


def _check(bernoulli: bool, device: torch.device) -> None:
    """Compare all but the draws with the torch form, and the draws with their law."""
    n_rows, n_units, k, floor = 256, 32, 16, 1 / 3
    x = torch.randn(n_rows, n_units, device=device) * torch.arange(n_units, device=device) ** 2
    plan = _plan(x.shape, split_axes(x.shape, None), channels_last=False)
    drawn = _draw(x, plan, None, k, floor if bernoulli else None)
    mask = dense.Mask(drawn.counts, drawn.scales, drawn.centred)

    expected = optimal_probabilities(unit_norms(x, None))
    means = (k * expected).where(expected > 0, 1)
    if bernoulli:
        means = keep_probabilities(expected, k, floor)
    agree = partial(torch.testing.assert_close, atol=0, rtol=1e-3)
    agree(drawn.probabilities, expected)
    agree(mask.scale, 1 / means)
    agree(drawn.output, dense.times_mask(x, *mask))
    agree(_times_mask(x, *mask, plan), drawn.output)
    totals_fit = (mask.counts.sum(0) - n_rows * means).abs() < 6 * (n_rows * means).sqrt() + 2
    if not totals_fit.all() or not (bernoulli or mask.counts[:, 1:].sum(1).eq(k).all()):
        raise AssertionError("the counts do not follow their probabilities")


# Each sampler has its own check, so that a run compiles only the kernels that it uses.
_KERNELS = {
    bernoulli: Kernels("evolutional dropout", partial(_check, bernoulli))
    for bernoulli in (False, True)
}


class _Masked(torch.autograd.Function):
    """Attaches a gradient to the output that the kernels have already computed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, drawn: _Drawn, plan: _Plan, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(drawn.counts, drawn.scales)
        ctx.settings = drawn.centred, plan, kernels
        return drawn.output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (counts, scales), (centred, plan, kernels) = ctx.saved_tensors, ctx.settings
        # Gradients are enabled here only for a second derivative, which the kernels cannot give.
        if is_plain(gradient) and not torch.is_grad_enabled():
            with kernels.launching(gradient.device):
                return _times_mask(gradient, counts, scales, centred, plan), None, None, None
        scales = scales.view(plan.scale_shape)
        return dense.times_mask(gradient, counts, scales, centred), None, None, None


def try_dropout(
    x: Tensor, axes: Axes, fixed: Tensor | None, k: int, floor: float | None
) -> tuple[Tensor, Tensor] | None:
    """Return the output and the probabilities, or `None` if the torch form must do the work.

    `floor` is the Bernoulli sampler's lowest chance, or `None` for the multinomial sampler.
    """
    if not is_plain(x):
        return None
    kernels, device = _KERNELS[floor is not None], x.device
    if not (
        x.dtype in _DTYPES
        and max(axes.n_units, k) <= _MOST_UNITS
        and max(x.numel(), axes.n_rows * k) <= _MOST_ELEMENTS
        and (fixed is None or (fixed.device == device and is_plain(fixed)))
        and kernels.usable(device)
    ):
        return None
    channels_last = (
        not x.is_contiguous() and len(axes.row_shape) == 1 and x.movedim(1, -1).is_contiguous()
    )
    plan = _plan(x.shape, axes, channels_last)
    ordered = x.movedim(1, -1) if channels_last else x.contiguous()
    drawn = None
    with kernels.launching(device):
        drawn = _draw(ordered, plan, fixed, k, floor)
    if drawn is None:
        return None
    # Activation checkpointing ends its second run by raising in here. Inside `launching`, that
    # would count as a failure of the kernels.
    output: Tensor = _Masked.apply(ordered, drawn, plan, kernels)
    return output.movedim(-1, 1) if channels_last else output, drawn.probabilities
