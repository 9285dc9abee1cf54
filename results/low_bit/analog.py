"""The convnet under aihwkit's model of phase-change memory: python -m results.low_bit.analog"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from lightning_sdr import AnalogNoise
from results.low_bit.convnet import EPOCH, Cifar
from results.low_bit.ledger import Figures
from results.low_bit.task import PLAIN, Arm, Method, Step, ours, plain

RATIOS, RATE, DRAWS = (0.03, 0.06, 0.12), 0.01, 5
PCM, A_YEAR = "PCM", 365 * 24 * 3600
OURS, PEER = "AnalogNoise", "aihwkit-lightning"


def peer(ratio: float) -> Method:
    @contextmanager
    def method(part: nn.Module, optimizer: Optimizer, *_: object) -> Iterator[Step]:
        from benchmarks.analog_peer import make_analog

        digital = dict(part.named_children())
        make_analog(part, optimizer, ratio)
        yield lambda backward: backward()
        for name, layer in digital.items():
            setattr(part, name, layer)

    return method


def on_chip(model: nn.Module, seed: int) -> nn.Module:
    """Give each output channel the whole conductance range, and undo each layer's mean drift."""
    from aihwkit.inference import PCMLikeNoiseModel

    torch.manual_seed(seed)
    model = copy.deepcopy(model)
    for weight in (weight for weight in model.parameters() if weight.dim() > 1):
        largest = weight.flatten(1).abs().amax(1, keepdim=True)
        written = weight.flatten(1) / largest
        read = PCMLikeNoiseModel().apply_noise(written, A_YEAR)
        weight.copy_((read * written.abs().mean() / read.abs().mean() * largest).view_as(weight))
    return model


class Chip(Cifar):
    name, further_steps = "analog", EPOCH

    def start(self) -> nn.Module:
        return Cifar().start()

    def score_on_chip(self, model: nn.Module, split: str) -> float:
        self.calibrate(model)
        return np.mean([self.score(on_chip(model, seed), split) for seed in range(DRAWS)])

    def validate(self, model: nn.Module, arm: Arm) -> float:
        return self.score_on_chip(model, "validation")

    @torch.no_grad()
    def figures(self, model: nn.Module, arm: Arm) -> Figures:
        return {"exact": self.score_at(model, "test", None), PCM: self.score_on_chip(model, "test")}


if __name__ == "__main__":
    task = Chip()
    arms = [
        task.arm(PLAIN, plain),
        Arm(PEER, {f"ratio {r}": (peer(r), RATE) for r in RATIOS}),
        Arm(OURS, {f"ratio {r}": (ours(AnalogNoise(r, clip=2.5)), RATE) for r in RATIOS}),
    ]
    task.test_each(arms, task.figures)
    task.ledger.print_table("exact", PCM, digits=1)
    for other in PLAIN, PEER:
        print(f"{OURS} minus {other}: {task.ledger.difference(PCM, OURS, other)}")
