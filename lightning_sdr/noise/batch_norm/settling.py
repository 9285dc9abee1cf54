"""A run's last batches have no lasting noise, for the norm layers that no repeat can reach."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from lightning_sdr._checks import check_integer
from lightning_sdr.noise.batch_norm.calls import Measured, buffers_of
from lightning_sdr.noise.context import Position

_MOST_BATCHES = 1_000_000
_LARGEST_SHARE = 1 / 4


class Settling:
    """Decides which batches are noise-free, and knows what they alone made of the statistics.

    Attributes:
        done: How many of the latest batches were noise-free.
    """

    def __init__(self, batches: int) -> None:
        self.batches = check_integer("settle_batches", batches, 0, _MOST_BATCHES)
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        before = [[tensor.cpu() for tensor in own] for own in self._before]
        return {"settled": [self._begun, self._end], "noise_free": self.done, "unsettled": before}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # A finished run may be lengthened: where its present stretch began, and where one ends.
        self._begun, self._end = state.get("settled", (0, 0))
        self.done: int = state.get("noise_free", 0)
        self._before: list[list[Tensor]] = state.get("unsettled", [])

    def is_due(self, position: Position) -> bool:
        if not position.done:
            self._end = 0
        if position.done >= self._end:
            self._begun = self._end
        count = min(self.batches, (position.total - self._begun) * _LARGEST_SHARE)
        return position.left <= math.ceil(count)

    def count(self, position: Position, layers: list[_NormBase]) -> None:
        """Begin a noise-free batch."""
        if not self.done:
            # A lazy layer has no statistics yet, so none that are noisy.
            own = ([*layer.buffers(False)] for layer in layers)
            self._before = [[] if is_lazy(some[0]) else [b.clone() for b in some] for some in own]
        self.done, self._end = self.done + 1, int(position.total)

    def interrupt(self) -> None:
        self.done, self._before = 0, []

    def statistics(self, momenta: Mapping[_NormBase, float | None]) -> Measured:
        """Take the noisy batches out of each running average, as Adam does its initial zeros."""
        found = {}
        for (layer, momentum), before in zip(momenta.items(), self._before, strict=False):
            if not before:
                continue
            tracked = int(layer.num_batches_tracked or 0)
            # InstanceNorm does not count its passes, and SAM's second has a momentum of 0.
            passes = (layer.momentum != 0 and tracked - int(before[2])) or self.done
            share = passes / max(1, tracked) if momentum is None else 1 - (1 - momentum) ** passes
            if share:
                pairs = zip(before, buffers_of(layer), strict=False)
                mean, variance = (then.to(now).lerp(now, 1 / share) for then, now in pairs)
                found[layer] = [mean, variance.clamp_(min=0)]
        return found
