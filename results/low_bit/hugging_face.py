"""What the studies of Hugging Face models share: one rule, one schedule and one way to save."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

import lightning_sdr
from lightning_sdr import Rounding, round_weights
from results.low_bit.task import PLAIN, Arm, Method, Task, at_rates, ours, plain

# In bfloat16 on a CPU, the fused attention is the slower one.
EAGER = {"attn_implementation": "eager"}
# None stands for plain training.
Bits = int | None


class HuggingFaceTask(Task):
    """A task whose models are scored after they are saved and loaded again.

    Attributes:
        rates: The learning rates that the arm of each width tries.
    """

    rates: ClassVar[dict[Bits, tuple[float, ...]]]
    group_size: int | None = 32
    bfloat16 = True

    def rule(self, bits: int) -> Rounding:
        return Rounding(bits, group_size=self.group_size, grid="signed", scale_gradient=True)

    def method(self, bits: int) -> Method:
        return ours(self.rule(bits))

    def arm(self, bits: Bits) -> Arm:
        if not bits:
            return Arm(PLAIN, at_rates(plain, self.rates[bits]))
        settings = at_rates(self.method(bits), self.rates[bits])
        return Arm(f"Rounding, {bits} bits", settings, (bits,))

    def schedule(self, optimizer: Optimizer, steps: int) -> LRScheduler:
        def share(step: int) -> float:
            return min(1, 10 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2

        return LambdaLR(optimizer, share)

    def validate(self, model: nn.Module, arm: Arm) -> float:
        if arm.widths:
            round_weights(model.get_submodule(self.part), self.rule(*arm.widths))
        with torch.autocast("cpu"):
            return self.score(model, "validation")

    @contextmanager
    def saved(self, model: nn.Module, rule: Rounding | None, packed: bool = True) -> Iterator[Path]:
        with TemporaryDirectory() as name:
            folder = Path(name, "model")
            if rule:
                include = f"{self.part}.*"
                lightning_sdr.save_pretrained(model, rule, folder, packed=packed, include=include)
            else:
                model.save_pretrained(folder)
            yield folder
