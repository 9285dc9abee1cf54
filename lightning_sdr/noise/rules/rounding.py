"""Training at rounded weights."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Literal

from torch import Tensor
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_integer
from lightning_sdr._errors import RefusalError
from lightning_sdr._names import some_names
from lightning_sdr.noise.context import Clock, WeightContext
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.grids import GRIDS, Levels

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
    _fixed = (
        "bits",
        "group_size",
        "grid",
        "deploy_bits",
        "scale_gradient",
        "quantizer",
        "min_dims",
    )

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

    def levels(self, weight: Tensor, context: WeightContext, *, rounded: bool) -> Levels:
        """Return the integers and scales that will ship, of a weight that is `rounded` or exact."""
        grid, groups, bits = GRIDS[self.grid], self.grouped(weight, context), self.deploy_bits or 0
        return (rounded and grid.recognise(groups, bits)) or grid.levels(groups, bits)

    @override
    def already_deployed(self, weights: Iterable[tuple[Tensor, WeightContext]]) -> set[str]:
        if self.deploy_bits is None:
            return set()
        in_groups: set[str] = set()
        alone: set[str] = set()
        evidence = []
        for weight, context in weights:
            groups = self.grouped(weight, context)
            fits = GRIDS[self.grid].recognise(groups, self.deploy_bits) is not None
            if fits:
                (in_groups if groups.shape[1] > 1 else alone).add(context.name)
            if groups.shape[1] > 1 and groups.any():
                evidence.append(fits)
        # A group of one weight always looks rounded, so such a tensor follows the others.
        return in_groups | alone if evidence and all(evidence) else in_groups

    def _round(self, weight: Tensor, context: WeightContext, bits: int) -> None:
        levels = GRIDS[self.grid].levels(self.grouped(weight, context), bits, overwrite=True)
        rounded = levels.values()
        if rounded.data_ptr() != weight.data_ptr():  # Grouping or widening has made a copy.
            weight.copy_(rounded.reshape(weight.shape))

    @override
    def perturb(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        if self.quantizer is not None:
            return self.quantizer(weight)
        self._round(weight, context, self.bits_at(context.clock))
        return None

    @override
    def deploy(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        if self.deploy_bits is None:
            return self.perturb(weight, context)
        self._round(weight, context, self.deploy_bits)
        return None

    @override
    def correct_gradient(self, weight: Tensor, gradient: Tensor, context: WeightContext) -> None:
        """The rounded weight is s·q. With q passed straight through, ∂/∂s is q − w/s.

        That goes to the weights of largest magnitude, from which s follows, in equal shares.
        """
        grid, bits = GRIDS[self.grid], self.bits_at(context.clock)
        groups = self.grouped(weight, context).to(grid.dtype(weight.dtype))
        largest = grid.largest(groups)
        scaled = groups * grid.scales(largest, bits)[1]
        error = grid.nearest_(scaled.clone(), bits).sub_(scaled)
        by_scale = error.mul_(self.grouped(gradient, context)).sum(1, keepdim=True)
        # As floats, since a comparison that returns booleans is not vectorised on a CPU.
        is_largest = groups.abs().sub_(largest.abs()).eq_(0)
        shares = by_scale / is_largest.sum(1, keepdim=True).clamp_(min=1)
        correction = is_largest.copysign_(scaled).mul_(shares).reshape(gradient.shape)
        gradient.add_(correction, alpha=1 / grid.span(bits))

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
