"""Training at rounded weights, on the grid of torchao's `IntxWeightOnlyConfig`."""

from collections.abc import Callable, Iterator, Sequence
from numbers import Integral

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_integer
from lightning_sdr._names import some_names
from lightning_sdr.sdr.chunks import pieces, scratch_limit
from lightning_sdr.sdr.context import Clock, WeightContext
from lightning_sdr.sdr.rules.base import NoiseRule, write
from lightning_sdr.sdr.weights import Weights

_MOST_TURNS = 64
_LARGEST_GROUP = 2**20
_GROUP_AXIS = 3


def _scale(largest: Tensor, bits: int) -> Tensor:
    return largest.div(2 ** (bits - 1) - 0.5).clamp_(min=torch.finfo(largest.dtype).tiny)


def _to_integers(scaled: Tensor, bits: int) -> Tensor:
    return scaled.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


class Rounding(NoiseRule):
    """Forward and backward run at the rounded weights, and the optimiser moves the exact ones.

    Args:
        bits: A width from 2 to 8, or several that take turns, one an optimiser step.
        group_size: How many weights along the input channels share a scale; None is all of them.
        deploy_bits: The width that is evaluated and shipped; by default the lowest.
        scale_gradient: Also follow the gradient through each group's scale, to its largest weight.
        quantizer: In place of `bits`, any function from a weight to its rounded value.
        min_dims: Tensors of fewer dimensions stay exact.
    """

    distorts_statistics = False
    spares_padding = False

    def __init__(
        self,
        bits: int | Sequence[int] | None = None,
        *,
        group_size: int | None = None,
        deploy_bits: int | None = None,
        scale_gradient: bool = False,
        quantizer: Callable[[Tensor], Tensor] | None = None,
        min_dims: int = 2,
    ) -> None:
        if quantizer is None and bits is None:
            raise ValueError("bits is needed, from 2 to 8, unless a quantizer is given.")
        if quantizer is not None:
            if not callable(quantizer):
                raise ValueError(f"quantizer must be a function of a weight, got {quantizer!r}.")
            if (bits, group_size, deploy_bits) != (None, None, None) or scale_gradient:
                raise ValueError(
                    "quantizer defines the whole grid, so leave out bits, group_size, deploy_bits "
                    "and scale_gradient."
                )
        several = isinstance(bits, Sequence) and not isinstance(bits, str | Integral)
        widths = bits if isinstance(bits, Sequence) and several else [] if bits is None else [bits]
        if several:
            check_integer("bits' number of widths", len(widths), 1, _MOST_TURNS)
        self.widths = tuple(check_integer("bits", width, 2, 8) for width in widths)
        self.bits = self.widths if several else min(self.widths, default=None)
        if group_size is not None:
            group_size = check_integer("group_size", group_size, 1, _LARGEST_GROUP)
        self.group_size = group_size
        if deploy_bits is not None:
            check_choice("deploy_bits", deploy_bits, sorted(set(self.widths)))
        self.deploy_bits = (
            min(self.widths, default=None) if deploy_bits is None else int(deploy_bits)
        )
        self.scale_gradient = bool(scale_gradient)
        self.quantizer = quantizer
        self.min_dims = check_integer("min_dims", min_dims, 1, 8)
        self.reach = "channel" if quantizer is None else "tensor"

    def bits_at(self, clock: Clock) -> int:
        return self.widths[(clock.step - clock.repeats) % len(self.widths)]

    @override
    def check(self, contexts: list[WeightContext]) -> None:
        inputs = {
            context.name: context.by_channel(torch.empty(context.shape, device="meta")).shape[2]
            for context in contexts
        }
        if uneven := [f"{n!r} ({i})" for n, i in inputs.items() if i % (self.group_size or 1)]:
            raise ValueError(
                f"group_size={self.group_size} does not divide the input channels of "
                f"{some_names(uneven)}; name those in exclude, choose a group_size that divides "
                "them, or use group_size=None."
            )

    def _groups(self, weight: Tensor, context: WeightContext) -> Iterator[Tensor]:
        """Yield views that fit the cache, in which each scale's weights lie along one axis."""
        channels = context.by_channel(weight)
        groups = channels.unflatten(2, (-1, self.group_size or channels.shape[2]))
        # Memory holds a transposed weight's input channels outermost.
        if context.transposed_groups:
            groups = groups.transpose(1, 2)
        for index in pieces(groups.shape, scratch_limit(weight.device), _GROUP_AXIS):
            yield groups[index]

    def _round(self, weight: Tensor, context: WeightContext, bits: int) -> None:
        for group in self._groups(weight, context):
            scale = _scale(group.abs().amax(_GROUP_AXIS, keepdim=True), bits)
            # torchao's operations in torchao's order. Its integers have no −0, hence the + 0.
            _to_integers(group.mul_(1.0 / scale), bits).add_(0.0).mul_(scale)

    @override
    def perturb(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        if self.quantizer is not None:
            return self.quantizer(weight)
        self._round(weight, context, self.bits_at(context.clock))
        return None

    @override
    def perturb_all(self, weights: Weights) -> None:
        if self.quantizer is not None or type(self).perturb is not Rounding.perturb:
            super().perturb_all(weights)  # Seeded, for stochastic rounding.
            return
        for weight, context in weights:
            write(weight, self.perturb(weight, context), context)

    @override
    def deploy(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        if self.deploy_bits is None:
            return self.perturb(weight, context)
        self._round(weight, context, self.deploy_bits)
        return None

    @override
    def correct_gradient(self, weight: Tensor, gradient: Tensor, context: WeightContext) -> None:
        bits = self.bits_at(context.clock)
        pairs = zip(self._groups(weight, context), self._groups(gradient, context), strict=True)
        for group, slope in pairs:
            magnitude = group.abs()
            largest = magnitude.amax(_GROUP_AXIS, keepdim=True)
            scaled = group * (1.0 / _scale(largest, bits))
            # The rounded weight is s·q, and with q passed straight through, ∂/∂s is q − w/s.
            error = _to_integers(scaled.clone(), bits).sub_(scaled)
            through_scale = error.mul_(slope).sum(_GROUP_AXIS, keepdim=True)
            is_largest = magnitude.eq_(largest)
            ties = is_largest.sum(_GROUP_AXIS, keepdim=True).mul_(2 ** (bits - 1) - 0.5)
            slope.addcmul_(is_largest.mul_(scaled.sign_()), through_scale.div_(ties))

    @override
    def uses(self, hook: str) -> bool:
        return self.scale_gradient if hook == "correct_gradient" else super().uses(hook)

    @override
    def draws_as_deployed(self, clock: Clock) -> bool:
        return not self.widths or self.bits_at(clock) == self.deploy_bits

    @override
    def describe(self) -> dict[str, object]:
        grid = {"bits": self.deploy_bits, "group_size": self.group_size, "min_dims": self.min_dims}
        return super().describe() | {"grid": grid}
