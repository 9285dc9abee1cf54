"""What a rule is told about one parameter and about the run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.layout import Layout
from lightning_sdr.noise.model.memory import norm


@dataclass(frozen=True)
class Position:
    """Where a trainer is as a batch begins, counted in batches. Infinity stands for unknown.

    Attributes:
        batch: How many of this epoch's `per_epoch` are done.
        done: How many of the run's are, with `left` to go.
        is_last: This batch ends its epoch.
    """

    epoch: float = 0
    batch: int = 0
    per_epoch: float = math.inf
    done: float = 0
    left: float = math.inf
    is_last: bool = False

    @property
    def total(self) -> float:
        return self.done + self.left


@dataclass
class Clock:
    """Where the run is. All of it follows from counters that a checkpoint holds.

    Attributes:
        seed: The same on every process.
        step: Optimiser steps taken so far.
        epochs: Epochs done, with the present one's share where its length is known.
        progress: The share of the run that is done, or None if its end is unknown.
        draw: Names the present draw, with the seed and the rank.
        repeats: How many of the steps were not the first of their batch.
    """

    seed: int
    step: int = 0
    epochs: float = 0
    progress: float | None = None
    draw: str = ""
    repeats: int = 0


@dataclass(eq=False)
class WeightContext:
    """One selected parameter, as a rule sees it.

    Attributes:
        name: Its name in the model, without the parts that compiling and pruning add.
        shape: The shape of the whole parameter.
        clock: The run's `seed`; `step`, the optimiser steps taken; `epochs`, with fractions; and
            `progress`, the share of the run that is done, or None if its end is unknown.
        state: What the rule's `initial_state` returned. It is saved and restored.
        early: Whether it lies in the first half of the selected tensors.
        padding_row: An embedding's padding row within the tensor that the rule gets, if any.
        layout: Where its input and output channels lie.
        shared_by: The processes that hold the other parts of the tensor that the rule gets.
    """

    name: str
    shape: torch.Size
    clock: Clock
    state: dict[str, Tensor] = field(default_factory=dict)
    early: bool = False
    padding_row: int | None = None
    layout: Layout = field(default_factory=Layout)
    shared_by: tuple[ProcessGroup, ...] = ()

    def per_channel(self, weight: Tensor, reduce: Callable[[Tensor, list[int]], Tensor]) -> Tensor:
        """Apply `reduce(values, axes)` to each output channel, in a shape that broadcasts."""
        channels = weight.reshape(self.layout.channels(weight.shape))
        return self.layout.spread(reduce(channels, [1, 3]), weight.shape)

    def rms(self, weight: Tensor) -> Tensor:
        """Return the whole tensor's root mean square in float32, also if `weight` is a shard."""
        size = norm(weight).float()
        if self.shared_by:
            size = shards.sum_over(self.shared_by, size.square()).sqrt()
        return size * (1 / math.sqrt(self.shape.numel()))
