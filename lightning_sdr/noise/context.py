"""What a rule is told about one parameter and about the run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_sdr.noise.layout import Layout


@dataclass
class Clock:
    """Where the run is. All of it follows from counters that a checkpoint holds.

    Attributes:
        seed: The same on every process.
        step: Optimiser steps taken so far.
        repeats: How many of those were not the first of their batch.
        epochs: Epochs done, with the present one's share where its length is known.
        progress: The share of the run that is done, or None if its end is unknown.
        draw: Names the present draw, with the seed and the rank.
    """

    seed: int
    step: int = 0
    epochs: float = 0
    progress: float | None = None
    draw: str = ""
    repeats: int = 0


@dataclass(frozen=True)
class RunLength:
    """How long a run will be; None stands for unknown."""

    batches: int | None = None
    epochs: float | None = None
    batches_per_epoch: int | None = None


@dataclass(eq=False)
class WeightContext:
    """One selected parameter, as a rule sees it.

    Attributes:
        name: Its name in the model, without the parts that compiling and pruning add.
        shape: The shape of the whole parameter.
        clock: The run's `seed`, `step`, `epochs` and `progress`.
        state: What the rule's `initial_state` returned. It is saved and restored.
        early: Whether it lies in the first half of the selected tensors.
        padding_row: An embedding's padding row within the tensor that the rule gets, if any.
        layout: Where its input and output channels lie.
    """

    name: str
    shape: torch.Size
    clock: Clock
    state: dict[str, Tensor] = field(default_factory=dict)
    early: bool = False
    padding_row: int | None = None
    layout: Layout = field(default_factory=Layout)

    def per_channel(self, weight: Tensor, reduce: Callable[[Tensor, list[int]], Tensor]) -> Tensor:
        """Apply `reduce(values, axes)` to each output channel, in a shape that broadcasts."""
        channels = weight.reshape(self.layout.channels(weight.shape))
        return self.layout.spread(reduce(channels, [1, 3]), weight.shape)

    def channel_size(self, weight: Tensor) -> int:
        return math.prod(self.layout.channels(weight.shape)[1::2])
