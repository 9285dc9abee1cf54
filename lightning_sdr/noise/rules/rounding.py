"""Training at rounded weights."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Literal

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_integer
from lightning_sdr._errors import RefusalError
from lightning_sdr._names import some_names
from lightning_sdr.noise.chunks import GroupShape
from lightning_sdr.noise.context import Clock, WeightContext
from lightning_sdr.noise.grids import GRIDS, Levels
from lightning_sdr.noise.memory import is_real
from lightning_sdr.noise.rules.base import Gradients, NoiseRule
from lightning_sdr.noise.weights import Weights

_MOST_TURNS = 64
_LARGEST_GROUP = 2**20


class Rounding(NoiseRule):
    """Forward and backward run at the rounded weights, and the optimiser moves the exact ones.

    Args:
        bits: A width from 2 to 8, or several that take turns, one an optimiser step.
        group_size: How many weights along the input channels share a scale; None is all of them.
        grid: "signed" leaves less damage, and is llama.cpp's; "torchao" is that library's.
        deploy_bits: The width that is evaluated and shipped; by default the lowest.
        scale_gradient: Also follow the gradient through each group's scale, to its largest weight.
        quantizer: In place of `bits`, any function from a weight to its rounded value.
        min_dims: Tensors of fewer dimensions stay exact.
    """

    distorts_statistics = False
    spares_padding = False
    batched = True

    def __init__(
        self,
        bits: int | Sequence[int] | None = None,
        *,
        group_size: int | None = None,
        grid: Literal["torchao", "signed"] = "torchao",
        deploy_bits: int | None = None,
        scale_gradient: bool = False,
        quantizer: Callable[[Tensor], Tensor] | None = None,
        min_dims: int = 2,
    ) -> None:
        if quantizer is None and bits is None:
            raise RefusalError("bits is needed, from 2 to 8, unless a quantizer is given.")
        if quantizer is not None:
            if not callable(quantizer):
                raise RefusalError(f"quantizer must be a function of a weight, got {quantizer!r}.")
            if (bits, group_size, deploy_bits, grid) != (
                None,
                None,
                None,
                "torchao",
            ) or scale_gradient:
                raise RefusalError(
                    "quantizer defines the whole grid, so leave out bits, group_size, grid, "
                    "deploy_bits and scale_gradient."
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
        check_choice("grid", grid, GRIDS)
        self.grid = grid
        if deploy_bits is not None:
            check_choice("deploy_bits", deploy_bits, sorted(set(self.widths)))
        self.deploy_bits = (
            min(self.widths, default=None) if deploy_bits is None else int(deploy_bits)
        )
        self.scale_gradient = bool(scale_gradient)
        self.quantizer = quantizer
        self.min_dims = check_integer("min_dims", min_dims, 1, 8)
        self.reach = "channel" if quantizer is None else "tensor"
        self.batched &= quantizer is None

    def bits_at(self, clock: Clock) -> int:
        return self.widths[(clock.step - clock.repeats) % len(self.widths)]

    @override
    def check(self, contexts: list[WeightContext]) -> None:
        inputs = {context.name: context.layout.inputs(context.shape) for context in contexts}
        if uneven := [f"{n!r} ({i})" for n, i in inputs.items() if i % (self.group_size or 1)]:
            raise RefusalError(
                f"group_size={self.group_size} does not divide the input channels of "
                f"{some_names(uneven)}; name those in exclude, choose a group_size that divides "
                "them, or use group_size=None."
            )

    def grouped(self, weight: Tensor, context: WeightContext) -> Tensor:
        return weight.reshape(context.layout.groups(weight.shape, self.group_size))

    def recognise(self, pairs: Sequence[tuple[Tensor, WeightContext]]) -> list[Levels | None]:
        """Return the levels of each weight that is rounded already, and must not be again."""
        if self.deploy_bits is None or not all(is_real(weight) for weight, _ in pairs):
            return [None] * len(pairs)
        groups = [self.grouped(*pair) for pair in pairs]
        found = [GRIDS[self.grid].recognise(group, self.deploy_bits) for group in groups]
        # A group of one weight always looks rounded, so such a tensor follows the others.
        telling = [f for f, g in zip(found, groups, strict=True) if g.shape[1] > 1 and g.any()]
        trusted = bool(telling) and all(telling)
        return [
            f if trusted or g.shape[1] > 1 else None for f, g in zip(found, groups, strict=True)
        ]

    def _group_shape(self, weight: Tensor, context: WeightContext) -> GroupShape:
        return (*context.layout.groups(weight.shape, self.group_size), 1)

    def _rounded(self, weight: Tensor, context: WeightContext, bits: int) -> Tensor:
        levels = GRIDS[self.grid].levels(self.grouped(weight, context), bits)
        return levels.values().view(weight.shape).to(weight.dtype)

    def _round_all(self, weights: Weights, bits: int) -> None:
        grid = GRIDS[self.grid]
        for chunk in weights.grouped(self._group_shape):
            with chunk.editing(weights.tensors, grid.dtype(weights.dtype)) as flat:
                scales, inverse = grid.scales(largest := grid.largest(chunk.groups, flat), bits)
                chunk.memo = (largest, inverse) if self.scale_gradient else ()
                grid.nearest_(chunk.groups.apply_(torch._foreach_mul_, flat, inverse), bits)
                # Stored integers have no −0.
                chunk.groups.apply_(torch._foreach_mul_, flat, scales).add_(0.0)

    @override
    def perturb(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        if self.quantizer is not None:
            return self.quantizer(weight)
        weight.copy_(self._rounded(weight, context, self.bits_at(context.clock)))
        return None

    @override
    def perturb_all(self, weights: Weights) -> None:
        if self.quantizer is not None:
            super().perturb_all(weights)  # Seeded, for stochastic rounding.
        else:
            self._round_all(weights, self.bits_at(weights.clock))

    @override
    def deploy(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        if self.deploy_bits is None:
            return self.perturb(weight, context)
        Rounding.deploy_all(self, Weights([weight], [context]))
        return None

    @override
    def deploy_all(self, weights: Weights) -> None:
        if self.deploy_bits is None:
            super().deploy_all(weights)
            return
        pairs = [(weight, context) for weight, context in weights if weight.numel()]
        exact = [pair for pair, done in zip(pairs, self.recognise(pairs), strict=True) if not done]
        if exact:
            self._round_all(Weights([w for w, _ in exact], [c for _, c in exact]), self.deploy_bits)

    @override
    def correct_gradient(self, weight: Tensor, gradient: Tensor, context: WeightContext) -> None:
        Rounding.correct_gradient_all(self, Weights([weight], [context]), [gradient])

    @override
    def correct_gradient_all(self, weights: Weights, gradients: Gradients) -> None:
        """The rounded weight is s·q. With q passed straight through, ∂/∂s is q − w/s.

        That goes to the weights of largest magnitude, from which s follows, in equal shares.
        """
        grid, bits = GRIDS[self.grid], self.bits_at(weights.clock)
        pairs = zip(gradients, weights.tensors, strict=True)
        slopes = [torch.zeros_like(weight) if given is None else given for given, weight in pairs]
        for chunk in weights.grouped(self._group_shape):
            flat, groups = chunk.gather(weights.tensors, grid.dtype(weights.dtype)), chunk.groups
            if not chunk.memo:
                chunk.memo = (it := grid.largest(groups, flat)), grid.scales(it, bits)[1]
            (largest, inverse), chunk.memo = chunk.memo, ()
            is_largest = groups.apply_(torch._foreach_sub_, flat.abs(), largest.abs()).eq_(0)
            ties = groups.sums(is_largest).clamp_(min=1)
            scaled = groups.apply_(torch._foreach_mul_, flat, inverse)
            error = grid.nearest_(scaled.clone(), bits).sub_(scaled)
            signs = is_largest.copysign_(scaled)
            with chunk.editing(slopes, flat.dtype) as slope:
                shares = groups.sums(error.mul_(slope)).div_(ties)
                groups.apply_(torch._foreach_mul_, signs, shares)
                slope.add_(signs, alpha=1 / grid.span(bits))

    @override
    def uses(self, hook: str) -> bool:
        return self.scale_gradient if hook == "correct_gradient" else super().uses(hook)

    @override
    def draws_as_deployed(self, clock: Clock) -> bool:
        return not self.widths or self.bits_at(clock) == self.deploy_bits

    @override
    def describe(self) -> dict[str, object]:
        grid = {"bits": self.deploy_bits, "group_size": self.group_size, "min_dims": self.min_dims}
        return super().describe() | {"grid": grid | {"grid": self.grid}}
