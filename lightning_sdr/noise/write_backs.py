"""Writes that are made after μ is back, by code that last saw the weights at the draw.

Such code means μ where it has the draw. It may copy the draw back, in whole or in part, move some
way towards it, or take back a change of its own that restoring μ has already erased.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_sdr.noise.tripwire import sample_of

_SAMPLE = 256
_FEWEST_TO_FIT = 4
# What may be left unexplained, as a share of the noise or of the erased change.
_NOISE_MISFIT, _ERASED_MISFIT = 0.1, 0.5


def _sample(tensor: Tensor) -> Tensor:
    return sample_of(tensor, _SAMPLE).to(
        torch.promote_types(tensor.dtype, torch.float32), copy=True
    )


@dataclass(eq=False)
class Trail:
    """One parameter in one step. Call its methods under `no_grad`.

    Attributes:
        erased: A change that was made to the draw, and went with it.
        marked: The sample and the count of weights on their draw, as an optimiser left them.
            None while the parameter should still equal `mean`.
    """

    name: str
    weight: Tensor
    mean: Tensor
    draw: Tensor
    erased: Tensor | None = None
    marked: tuple[Tensor, Tensor] | None = None
    _whole: Tensor | None = None

    def _figures(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return _sample(values), torch.count_nonzero(values == self.draw)

    def mark(self) -> None:
        self.marked = self._figures(self.weight)
        self._whole = None if self.erased is None else self.weight.clone()

    def is_suspect(self) -> Tensor:
        if self.marked is None:
            return (self.weight != self.mean).any()
        (sample, count), (sample_then, count_then) = self._figures(self.weight), self.marked
        return (sample != sample_then).any() | (count > count_then) | (self.erased is not None)

    def _before(self) -> tuple[Tensor, Tensor]:
        return self.marked or self._figures(self.mean)

    def mend_undoing(self) -> bool:
        if self.erased is None:
            return False
        before = self.mean if self._whole is None else self._whole
        misfit = (self.weight + self.erased - before).nan_to_num_(0, 0, 0).norm()
        if not misfit < _ERASED_MISFIT * self.erased.norm():
            return False
        self.weight.add_(self.erased)
        self.erased = None
        return True

    def mend_copy(self) -> bool:
        on_draw, (sample, count) = self.weight == self.draw, self._before()
        now = _sample(self.weight)
        if on_draw.sum() <= count or ((now != sample) & (now != _sample(self.draw))).any():
            return False
        if not on_draw.all():
            # Pruning and clipping also land on a grid's points, but only on 0 and ± one value.
            on_draw &= self.draw != self.mean
            sizes = self.draw[on_draw].abs()
            if len(sizes[sizes > 0].unique()) < 2:
                return False
        self.weight.copy_(torch.where(on_draw, self.mean, self.weight))
        return True

    def _moved_and_way(self) -> tuple[Tensor, Tensor]:
        before = self._before()[0]
        return _sample(self.weight) - before, _sample(self.draw) - before

    def share_of_way(self) -> float:
        """How far the weights went towards the draw, by least squares."""
        moved, way = self._moved_and_way()
        return float(moved.dot(way) / way.dot(way))

    def mend_approach(self, share: float) -> None:
        moved, way = self._moved_and_way()
        noise = _sample(self.draw) - _sample(self.mean)
        if (moved - share * way).norm() < _NOISE_MISFIT * abs(share) * noise.norm():
            self.weight.sub_((self.draw - self.mean).nan_to_num_(0, 0, 0), alpha=share)


def mend(trails: Sequence[Trail]) -> None:
    """Put μ in the draw's place in whatever was written since each trail's mark."""
    if not trails:
        return
    flags = [trail.is_suspect() for trail in trails]
    found = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()
    suspects = [trail for trail, suspect in zip(trails, found, strict=True) if suspect]
    if rest := [trail for trail in suspects if not (trail.mend_undoing() or trail.mend_copy())]:
        # Any move of a single weight is some share of the way, so the largest tensor decides.
        largest = max(rest, key=lambda trail: trail.weight.numel())
        if largest.weight.numel() >= _FEWEST_TO_FIT:
            share = largest.share_of_way()
            for trail in rest:
                trail.mend_approach(share)
    for trail in suspects:
        trail.mark()
