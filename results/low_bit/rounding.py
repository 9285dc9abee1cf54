"""Arms that prepare a small model for rounding, scored after torchao's own `quantize_`."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup, quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

from lightning_sdr import RelativeNoise, Rounding
from results.low_bit.ledger import Figures
from results.low_bit.task import PLAIN, Arm, Method, Step, Task, at_rates, ours, plain

NOISE, WIDTHS = "RelativeNoise(0.3)", (4, 3, 2)


def torchao_qat(bits: int, group_size: int) -> Method:
    @contextmanager
    def method(part: nn.Module, *_: object) -> Iterator[Step]:
        grid = IntxFakeQuantizeConfig(getattr(torch, f"int{bits}"), group_size=group_size)
        quantize_(part, QATConfig(weight_config=grid, step="prepare"))
        yield lambda backward: backward()
        quantize_(part, QATConfig(step="convert"))

    return method


def diffq(bits: int) -> Method:
    """Its noise, with the width that it would learn held at `bits`."""

    @contextmanager
    def method(part: nn.Module, optimizer: Optimizer, *_: object) -> Iterator[Step]:
        from diffq import DiffQuantizer

        widths = {"min_bits": bits - 0.01, "init_bits": bits, "max_bits": bits + 0.01}
        quantizer = DiffQuantizer(part, min_size=0.002, group_size=0, **widths)
        quantizer.setup_optimizer(optimizer)
        yield lambda backward: backward()
        quantizer.detach()

    return method


class TorchaoTask(Task):
    rates: tuple[float, ...]
    group_size: int | None = None

    def calibrate(self, model: nn.Module) -> None:
        """Fit whatever depends on the deployed weights, from training data."""

    def arm(self, name: str, method: Method, *widths: int) -> Arm:
        return Arm(name, at_rates(method, self.rates), widths)

    def arms(self, *scale_gradients: bool) -> Iterator[Arm]:
        yield self.arm(PLAIN, plain)
        yield self.arm(NOISE, ours(RelativeNoise(0.3, ramp=0.5)), 2, 3)
        for bits in (2, 3, (2, 3, 4)):
            for through_scale in scale_gradients:
                rule = Rounding(bits, group_size=self.group_size, scale_gradient=through_scale)
                name = f"Rounding({bits}{', scale_gradient' * through_scale})"
                yield self.arm(name, ours(rule), *rule.widths)

    @torch.no_grad()
    def score_at(self, model: nn.Module, split: str, bits: int | None) -> float:
        model = copy.deepcopy(model)
        if bits:
            granularity = PerGroup(self.group_size) if self.group_size else PerAxis(0)
            quantize_(
                model.get_submodule(self.part),
                IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), granularity),
                filter_fn=lambda module, _: isinstance(module, nn.Linear | nn.Conv2d),
            )
        self.calibrate(model)
        return self.score(model, split)

    def validate(self, model: nn.Module, arm: Arm) -> float:
        return np.mean([self.score_at(model, "validation", bits) for bits in arm.widths or [None]])

    def figures(self, model: nn.Module, arm: Arm) -> Figures:
        widths = WIDTHS if arm.name in (PLAIN, NOISE) else arm.widths
        return {str(w or "exact"): self.score_at(model, "test", w) for w in (None, *widths)}

    def compare(self, arms: Iterable[Arm], digits: int) -> None:
        self.test_each(arms, self.figures)
        self.ledger.print_table("exact", *map(str, WIDTHS), digits=digits)
