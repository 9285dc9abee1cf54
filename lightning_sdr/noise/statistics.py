"""Which batches count towards BatchNorm's running statistics. None is ever run again."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from lightning_sdr._checks import check_integer
from lightning_sdr.noise import shards
from lightning_sdr.noise.batch_norm import running_norms
from lightning_sdr.noise.context import Clock, Position
from lightning_sdr.noise.rules.base import NoiseRule

_MOST_SETTLE_BATCHES = 1_000_000
_LARGEST_SHARE = 1 / 4


class Statistics:
    """Noise widens the running statistics, so a run ends with some batches that have none.

    Those are averaged from scratch, which leaves nothing of the noisy ones whatever the momentum.
    The momentum itself stays as it is, since a compiled model would be compiled again for each.

    Attributes:
        lingers: Noise that should have drained is still large, as under a loss of a large scale.
    """

    def __init__(self, settle_batches: int) -> None:
        self._settle_batches = check_integer(
            "settle_batches", settle_batches, 0, _MOST_SETTLE_BATCHES
        )
        self._layers: list[_NormBase] = []
        self._before: list[tuple[_NormBase, list[Tensor]]] = []
        self._share = 0.0
        self._first: int | None = None  # Of the noise-free batches.
        # A finished run may be lengthened: where its present stretch began, and where one ends.
        self._begun = self._end = 0
        self._momenta: dict[_NormBase, float | None] = {}
        self._counters: list[int] = []
        self._distorted = self._ran = self.lingers = False

    def state_dict(self) -> dict[str, Any]:
        settled = {"settled": [self._begun, self._end], "settling_since": self._first}
        return settled | {"lingers": self.lingers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._begun, self._end = state.get("settled", (0, 0))
        self._first, self.lingers = state.get("settling_since"), state.get("lingers", False)

    def could_settle(self, position: Position) -> bool:
        """Whether there are statistics, and their last batches have not begun."""
        return bool(self._layers and self._settle_batches) and position.total != self._end

    def begin_run(self, model: nn.Module, position: Position) -> None:
        self._layers, self._before, self._distorted = running_norms(model), [], False
        self._momenta = {layer: layer.momentum for layer in self._layers}
        self._counters, self._ran = self._versions(), False
        if not position.done:
            self._begun = self._end = 0

    def _versions(self) -> list[int]:
        counters = (layer.num_batches_tracked for layer in self._layers)
        return [counter._version for counter in counters if counter is not None]

    def _training(self) -> bool:
        # A step may leave the model in evaluation mode, and switch back when it next begins.
        return self._ran or any(layer.training for layer in self._layers)

    def begin_batch(self, rule: NoiseRule, clock: Clock, position: Position, started: bool) -> bool:
        """Decide this batch's share of the statistics, and return whether it gets a draw."""
        noisy = started
        if started and (rule.distorts_statistics or self.lingers):
            noisy = not self._settles(position)
        elif started and not rule.draws_as_deployed(clock):
            self._weigh(share=0)
        self._distorted = noisy
        return noisy

    def _settles(self, position: Position) -> bool:
        """Return whether this batch is among the last, noise-free ones, and weigh it if so."""
        if not self._settle_batches:
            return False
        before, self._counters = self._counters, self._versions()
        self._ran = before != self._counters
        if position.done >= self._end:
            self._begun = self._end
        count = min(self._settle_batches, (position.total - self._begun) * _LARGEST_SHARE)
        if position.left > math.ceil(count) or not self._training():
            return False
        if self._distorted or self._end != position.total:
            self._first = int(position.done)
        elif self._first is None:  # Version 1 of the state did not record it.
            self._first = int(position.total) - math.ceil(count)
        self._end = int(position.total)
        self._weigh(share=1 / max(1, position.done - self._first + 1))
        return True

    def _weigh(self, share: float) -> None:
        """Give this batch at least that share of the statistics; at 0, none at all."""
        self._share = share
        self._before = [
            (layer, [buffer.clone() for buffer in _statistics(layer)])
            for layer in self._layers
            if not any(map(nn.parameter.is_lazy, _statistics(layer)))
        ]

    @torch.no_grad()
    def end_batch(self) -> None:
        for layer, old in self._before:
            if self._share:
                _raise_share(layer, old, self._share, self._momenta[layer])
            else:
                torch._foreach_copy_(_statistics(layer)[:2], old[:2])
        self._before = []

    def warn_if_distorted(self, replaced: str | None) -> None:
        unsettled = "the run ended before the noise-free batches that were planned for its end"
        cause = unsettled if self._distorted else replaced
        if cause and self._settle_batches and self._training():
            shards.warn_once(
                f"BatchNorm's statistics still include the weight noise, as {cause}; call "
                "lightning_sdr.refresh_batch_norm(model, train_loader), or torch's update_bn."
            )


def _statistics(layer: _NormBase) -> list[Tensor]:
    buffers = (layer.running_mean, layer.running_var, layer.num_batches_tracked)
    return [buffer for buffer in buffers if buffer is not None]


def _raise_share(layer: _NormBase, old: list[Tensor], share: float, usual: float | None) -> None:
    mean, variance, count = _statistics(layer)
    passes = (count - old[2]).clamp(min=1)  # InstanceNorm does not count.
    if layer.momentum is None:
        taken = passes / count.clamp(min=1)
    elif layer.momentum:
        taken = 1 - (1 - layer.momentum) ** passes
    elif usual:  # SAM sets the momentum to 0 for its second pass.
        taken = torch.full_like(passes, usual, dtype=mean.dtype)
    else:
        return
    gain = (share / taken).clamp(min=1)
    for now, before in ((mean, old[0]), (variance, old[1])):
        now.copy_(before + (now - before) * gain)
    variance.clamp_(min=0)
