"""What the studies of Hugging Face models share: one rule, one schedule and one way to tune."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

import lightning_sdr
from lightning_sdr import Rounding, round_weights
from results.low_bit import study
from results.low_bit.ledger import Ledger
from results.low_bit.study import SEEDS, Task

GROUP = 32
# In bfloat16 on a CPU, the fused attention is the slower one.
EAGER = {"attn_implementation": "eager"}
# None stands for plain training.
Bits = int | None


def signed(bits: int) -> Rounding:
    return Rounding(bits, group_size=GROUP, grid="signed", scale_gradient=True)


def arm(bits: Bits) -> str:
    return f"Rounding, {bits} bits" if bits else "Plain training"


class ShippedTask(Task):
    """A task whose models are scored after they are saved and loaded again.

    Attributes:
        arm_rates: The learning rates that each arm tries, on the first seed.
    """

    arm_rates: ClassVar[dict[Bits, tuple[float, ...]]]
    bfloat16 = True

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.name)

    def starting_model(self) -> nn.Module:
        return self.new_model()

    def schedule(self, optimizer: Optimizer, steps: int) -> LRScheduler:
        def share(step: int) -> float:
            return min(1, 10 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2

        return LambdaLR(optimizer, share)

    def trained(self, bits: Bits, rate: float, seed: int) -> nn.Module:
        """Return the model with its exact weights, from runs/ if it has been trained before."""
        model, path = self.starting_model(), self.ledger.place(arm(bits), rate, f"{seed}.pt")
        if not path.exists():
            method = study.ours(signed(bits)) if bits else study.plain
            self.train(model, method, self.further_steps, rate, seed)
            torch.save(model.state_dict(), path)
        model.load_state_dict(torch.load(path, weights_only=True, mmap=True))
        return model.eval()

    def rate(self, bits: Bits) -> float:
        rates = {f"rate {rate:g}": rate for rate in self.arm_rates[bits]}

        def validate(name: str) -> float:
            model = self.trained(bits, rates[name], SEEDS[0])
            if bits:
                round_weights(model.get_submodule(self.part), signed(bits))
            with torch.no_grad(), torch.autocast("cpu"):
                return self.score(model, "validation")

        return rates[self.ledger.best(arm(bits), rates, validate)]

    def tuned(self, bits: Bits, seed: int) -> nn.Module:
        return self.trained(bits, self.rate(bits), seed)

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
