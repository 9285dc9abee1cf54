"""The grids of `Rounding`. A group of weights lies along axis 1.

A value on a grid is an integer from −2^(bits−1) to 2^(bits−1) − 1, times its group's scale.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

_HALF_MAX = torch.finfo(torch.float16).max
_GROUPS_TRIED_FIRST = 16
_MERGING_ERROR = 2e-6


class Levels(NamedTuple):
    """Whole numbers, still as floats, and one scale for each group."""

    integers: Tensor
    scales: Tensor

    def values(self) -> Tensor:
        """Multiply in place. Stored integers have no −0, hence the + 0."""
        return self.integers.mul_(self.scales).add_(0.0)


class Grid(ABC):
    @abstractmethod
    def span(self, bits: int) -> float:
        """A group's largest magnitude, in units of its scale."""

    @abstractmethod
    def dtype(self, weights: torch.dtype) -> torch.dtype:
        """The dtype in which weights of that dtype are rounded."""

    @abstractmethod
    def largest(self, groups: Tensor) -> Tensor:
        """Return the value from which each group's scale follows."""

    @abstractmethod
    def scales(self, largest: Tensor, bits: int) -> tuple[Tensor, Tensor]:
        """Return the scales, and the factors that put weights into their units."""

    @abstractmethod
    def nearest_(self, scaled: Tensor, bits: int) -> Tensor:
        """Round scaled weights in place."""

    def levels(self, groups: Tensor, bits: int, *, overwrite: bool = False) -> Levels:
        groups = groups.to(self.dtype(groups.dtype), copy=not overwrite)
        scales, inverse = self.scales(self.largest(groups), bits)
        return Levels(self.nearest_(groups.mul_(inverse), bits), scales)

    def recognise(self, groups: Tensor, bits: int) -> Levels | None:
        """Return the levels of weights that are rounded already, if rounding would move them."""
        return None


class TorchaoGrid(Grid):
    """The operations of torchao's `IntxWeightOnlyConfig` on a CPU, in its order and dtype."""

    @override
    def span(self, bits: int) -> float:
        return float(2 ** (bits - 1) - 0.5)

    @override
    def dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    @override
    def largest(self, groups: Tensor) -> Tensor:
        return torch.maximum(groups.amax(1, keepdim=True), -groups.amin(1, keepdim=True))

    @override
    def scales(self, largest: Tensor, bits: int) -> tuple[Tensor, Tensor]:
        # By a tensor: CUDA divides by a number through its reciprocal, and the last bit decides
        # the largest weight's level.
        scales = largest / largest.new_full((), self.span(bits))
        return scales.clamp_(min=torch.finfo(scales.dtype).tiny), scales.reciprocal()

    @override
    def nearest_(self, scaled: Tensor, bits: int) -> Tensor:
        return scaled.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    @override
    def recognise(self, groups: Tensor, bits: int) -> Levels | None:
        # They may have been rounded in a narrower dtype, and widened since.
        for dtype in dict.fromkeys((groups.dtype, torch.float32, torch.bfloat16, torch.float16)):
            if self._fit(groups[:_GROUPS_TRIED_FIRST], dtype, bits) and (
                levels := self._fit(groups, dtype, bits)
            ):
                return levels
        return None

    def _fit(self, groups: Tensor, dtype: torch.dtype, bits: int) -> Levels | None:
        """Find each group's scale, given that its largest weight lies on an outermost level."""
        narrow, top = groups.to(dtype), 2 ** (bits - 1)
        if not torch.equal(narrow.to(groups.dtype), groups):
            return None
        largest = narrow.abs().amax(1, keepdim=True)
        scales, found = torch.ones_like(largest), largest == 0
        # bfloat16 is too coarse for 8 bits, and can miss one more level.
        for level in (top, top - 1, top - 2) if bits == 8 else (top, top - 1):
            guess = largest / level
            for scale in (guess, guess.nextafter(2 * guess), guess.nextafter(0 * guess)):
                fits = (self._over(narrow, scale, bits).values() == narrow).all(1, keepdim=True)
                scales, found = torch.where(fits & ~found, scale, scales), found | fits
        # A LoRA layer's base is rounded less ΔW, and merging gives that back but for a last bit.
        for level in (top, top - 1) if dtype == torch.float32 and not found.all() else ():
            misses = self._over(narrow, largest / level, bits).values().sub_(narrow).abs_()
            fits = (misses <= _MERGING_ERROR * largest).all(1, keepdim=True)
            scales, found = torch.where(fits & ~found, largest / level, scales), found | fits
        return self._over(narrow, scales, bits) if found.all() else None

    def _over(self, groups: Tensor, scales: Tensor, bits: int) -> Levels:
        wide = torch.promote_types(groups.dtype, torch.float32)
        return Levels(self.nearest_(groups.to(wide) / scales, bits).to(groups.dtype), scales)


class SignedGrid(Grid):
    """The weight of largest magnitude lies on the lowest level, as in llama.cpp's Q4_0."""

    @override
    def span(self, bits: int) -> float:
        return float(2 ** (bits - 1))

    @override
    def dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    @override
    def largest(self, groups: Tensor) -> Tensor:
        """Of two with opposite signs it is the first. `argmax` is slow, so it only breaks ties."""
        high, low = groups.amax(1), groups.amin(1)
        largest = torch.where(high > -low, high, low)
        if (ties := high == -low).any():
            tied = groups.movedim(1, -1)[ties]
            largest[ties] = tied.gather(1, tied.abs().argmax(1, keepdim=True))[:, 0]
        return largest.unsqueeze(1)

    @override
    def scales(self, largest: Tensor, bits: int) -> tuple[Tensor, Tensor]:
        exact = (largest * (-1 / self.span(bits))).clamp_(-_HALF_MAX, _HALF_MAX)
        scales = exact.half().float()
        # The integers come from the scale before it is cut to float16, as llama.cpp's do.
        return scales, exact.reciprocal_().masked_fill_(scales == 0, 0)

    @override
    def nearest_(self, scaled: Tensor, bits: int) -> Tensor:
        top = 2 ** (bits - 1)
        return scaled.add_(top + 0.5).floor_().clamp_(0, 2 * top - 1).sub_(top)


GRIDS: dict[str, Grid] = {"torchao": TorchaoGrid(), "signed": SignedGrid()}
