"""The convnet under aihwkit's model of phase-change memory: python -m results.low_bit.analog"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from aihwkit.inference import PCMLikeNoiseModel
from torch import nn
from torch.optim import Optimizer

from benchmarks.analog_peer import make_analog
from lightning_sdr import AnalogNoise
from results.low_bit import study
from results.low_bit.convnet import EPOCH, Cifar
from results.low_bit.study import EXACT, PLAIN, Method, Step, Way

RATIOS, RATE, DRAWS = (0.03, 0.06, 0.12), 0.01, 5
PCM, A_YEAR = "PCM", 365 * 24 * 3600
PEER = "aihwkit-lightning"


def peer(ratio: float) -> Method:
    @contextmanager
    def method(part: nn.Module, optimizer: Optimizer, *_: object) -> Iterator[Step]:
        digital = dict(part.named_children())
        make_analog(part, optimizer, ratio)
        yield lambda backward: backward()
        for name, layer in digital.items():
            setattr(part, name, layer)

    return method


def on_chip(model: nn.Module, seed: int) -> nn.Module:
    """Give each output channel the whole conductance range, and undo each layer's mean drift."""
    torch.manual_seed(seed)
    model = copy.deepcopy(model)
    for weight in (weight for weight in model.parameters() if weight.dim() > 1):
        largest = weight.flatten(1).abs().amax(1, keepdim=True)
        written = weight.flatten(1) / largest
        read = PCMLikeNoiseModel().apply_noise(written, A_YEAR)
        weight.copy_((read * written.abs().mean() / read.abs().mean() * largest).view_as(weight))
    return model


def main() -> None:
    task = Cifar()
    task.further_steps = EPOCH

    @torch.no_grad()
    def score(model: nn.Module, split: str, condition: str) -> float:
        task.calibrate(model)
        if condition == EXACT:
            return task.score(model, split)
        return float(np.mean([task.score(on_chip(model, seed), split) for seed in range(DRAWS)]))

    settings = {
        PLAIN: study.at_each_rate(task, study.plain),
        PEER: {f"ratio {ratio}": (peer(ratio), RATE) for ratio in RATIOS},
        "AnalogNoise": {f"ratio {r}": (study.ours(AnalogNoise(r, clip=2.5)), RATE) for r in RATIOS},
    }
    ways = {name: Way(own, [PCM], [EXACT, PCM]) for name, own in settings.items()}
    scores = study.test_scores("analog", task, ways, score)
    study.print_row(["Way", "Exact", "After a year", "AnalogNoise minus this"])
    for name, own in scores.items():
        gap = np.subtract(scores["AnalogNoise"][PCM], own[PCM])
        cells = [study.spread(own[EXACT]), study.spread(own[PCM])]
        study.print_row([name, *cells, study.interval(gap, "+.2f") if gap.any() else ""])


if __name__ == "__main__":
    main()
