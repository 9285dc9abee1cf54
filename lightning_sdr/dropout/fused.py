"""Dense dropout on CUDA in a handful of launches. `dense.py` is its oracle and its fallback."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sdr._triton import Kernels
from lightning_sdr.dropout import dense
from lightning_sdr.dropout.probabilities import (
    keep_probabilities,
    optimal_probabilities,
    unit_norms,
)
from lightning_sdr.dropout.units import Axes, split_axes

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# One program builds the table, and would hold up the device for longer than the torch form does.
_MOST_UNITS = 2**21
# Offsets are 32-bit, and a tile may reach past the end.
_MOST_ELEMENTS = 2**31 - 2**16


class _Plan(NamedTuple):
    """A contiguous tensor as lines × units × inner elements, and the mask's shapes beside it."""

    sizes: tuple[int, int, int]
    counts_shape: tuple[int, ...]
    scale_shape: tuple[int, ...]
    n_channels: int = 1


class _Drawn(NamedTuple):
    output: Tensor
    mask: dense.Mask
    probabilities: Tensor


def _plan(shape: torch.Size, axes: Axes, channels_last: bool) -> _Plan:
    """`shape` is the user's. With `channels_last`, the plan is for axis 1 moved to the end."""
    shared = math.prod(shape) // (axes.n_rows * axes.n_units)
    if not channels_last:
        sizes = (axes.n_rows, axes.n_units, shared)
        return _Plan(sizes, axes.row_shape + axes.unit_shape, axes.unit_shape)
    own = (*axes.unit_shape[1:], shape[1])
    n_channels = shape[1] if shared == 1 else 1
    return _Plan((axes.n_rows * shared, axes.n_units, 1), (shape[0], *own), own, n_channels)


def _draw(x: Tensor, plan: _Plan, fixed: Tensor | None, k: int, bernoulli: bool) -> _Drawn:
    from lightning_sdr.dropout import kernels

    tiling = kernels.tile(*plan.sizes)
    centred = not bernoulli and k > dense.LARGEST_INT16
    counts = x.new_empty(plan.counts_shape, dtype=torch.bool if bernoulli else torch.int16)
    source = kernels.partial_squares(x, tiling) if fixed is None else fixed.float().contiguous()
    n_tallies = 0 if bernoulli else counts.numel()
    table = kernels.make_table(source, k, n_tallies, n_channels=plan.n_channels, centred=centred)
    output = kernels.draw_and_apply(x, counts, table, k, tiling, centred)
    mask = dense.Mask(counts, table.scales.view(plan.scale_shape), centred)
    return _Drawn(output, mask, table.probabilities)


def _times_mask(x: Tensor, mask: dense.Mask, plan: _Plan) -> Tensor:
    from lightning_sdr.dropout import kernels

    x, counts, scale = (tensor.contiguous() for tensor in (x, mask.counts, mask.scale))
    return kernels.apply_stored(x, counts, scale, kernels.tile(*plan.sizes), mask.centred)


def _check(bernoulli: bool, device: torch.device) -> None:
    """Compare all but the draws with the torch form, and the draws with their law."""
    n_rows, n_units, k = 256, 32, 16
    x = torch.randn(n_rows, n_units, device=device) * torch.arange(n_units, device=device) ** 2
    plan = _plan(x.shape, split_axes(x.shape, None), channels_last=False)
    output, mask, probabilities = _draw(x, plan, None, k, bernoulli)

    expected = optimal_probabilities(unit_norms(x, None))
    means = keep_probabilities(expected, k) if bernoulli else (k * expected).where(expected > 0, 1)
    agree = partial(torch.testing.assert_close, atol=0, rtol=1e-3)
    agree(probabilities, expected)
    agree(mask.scale, 1 / means)
    agree(output, dense.times_mask(x, *mask))
    agree(_times_mask(x, mask, plan), output)
    totals_fit = (mask.counts.sum(0) - n_rows * means).abs() < 6 * (n_rows * means).sqrt() + 2
    if not totals_fit.all() or not (bernoulli or mask.counts[:, 1:].sum(1).eq(k).all()):
        raise AssertionError("the counts do not follow their probabilities")


# Apart, so that a run compiles only the sampler that it uses.
_KERNELS = {
    bernoulli: Kernels("evolutional dropout", partial(_check, bernoulli))
    for bernoulli in (False, True)
}


def _is_plain(x: Tensor) -> bool:
    """Say whether memory holds the values of `x`, and nothing is tracing what is done with it."""
    return (
        type(x) in (Tensor, nn.Parameter)
        and not (x._is_zerotensor() or x.is_neg())
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._get_tracing_state()
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is None
    )


class _Masked(torch.autograd.Function):
    """Gives an output that the kernels have already made its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, drawn: _Drawn, plan: _Plan, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(drawn.mask.counts, drawn.mask.scale)
        ctx.centred, ctx.plan, ctx.kernels = drawn.mask.centred, plan, kernels
        return drawn.output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        counts, scale = ctx.saved_tensors
        mask, device = dense.Mask(counts, scale, ctx.centred), gradient.device
        # With gradients enabled, a second derivative is to come.
        if ctx.kernels.usable(device) and _is_plain(gradient) and not torch.is_grad_enabled():
            with ctx.kernels.launching(device):
                return _times_mask(gradient, mask, ctx.plan), None, None, None
        return dense.times_mask(gradient, *mask), None, None, None


def try_dropout(
    x: Tensor, axes: Axes, fixed: Tensor | None, k: int, bernoulli: bool
) -> tuple[Tensor, Tensor] | None:
    """Return the output and the probabilities, or `None` if the torch form must do the work."""
    if torch.compiler.is_compiling():
        return None
    kernels = _KERNELS[bernoulli]
    if not (
        x.dtype in _DTYPES
        and max(axes.n_units, k) <= _MOST_UNITS
        and max(x.numel(), axes.n_rows * k) <= _MOST_ELEMENTS
        and _is_plain(x)
        and (fixed is None or (fixed.device == x.device and _is_plain(fixed)))
        and kernels.usable(x.device)
    ):
        return None
    channels_last = (
        not x.is_contiguous() and len(axes.row_shape) == 1 and x.movedim(1, -1).is_contiguous()
    )
    plan = _plan(x.shape, axes, channels_last)
    ordered = x.movedim(1, -1) if channels_last else x.contiguous()
    drawn = None
    with kernels.launching(x.device):
        drawn = _draw(ordered.detach(), plan, fixed, k, bernoulli)
    if drawn is None:
        return None
    # Outside `launching`, as activation checkpointing ends its second run with an exception.
    output: Tensor = _Masked.apply(ordered, drawn, plan, kernels)
    return output.movedim(-1, 1) if channels_last else output, drawn.probabilities
