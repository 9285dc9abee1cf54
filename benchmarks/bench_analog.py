"""A step of hardware-aware training, beside aihwkit-lightning's."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from benchmarks.analog_peer import make_analog
from benchmarks.harness import Row, interleave, ratio
from benchmarks.minilm import MiniLm, tokens
from lightning_sdr import AnalogNoise, WeightNoise
from lightning_sdr.models import LitSmallConvNet

OURS, PEER = "`AnalogNoise`", "`aihwkit-lightning`"


def make_step(way: str, model: nn.Module, part: str, inputs: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.to(inputs.device).parameters(), 1e-4, momentum=0.9)
    noise = (
        WeightNoise(model.get_submodule(part), rule=AnalogNoise(0.03, clip=2.5))
        if way == OURS
        else None
    )
    if way == PEER:
        make_analog(model.get_submodule(part), optimizer, 0.03)
    labels = torch.randint(2, (len(inputs),), device=inputs.device)

    def step() -> None:
        optimizer.zero_grad()
        with noise.sampled() if noise else nullcontext():
            nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    for _ in range(6):  # The first steps look for a draw that was written back.
        step()
    return step


def run(device: torch.device) -> Iterator[Row]:
    tasks = {
        "A small convnet's step": (LitSmallConvNet, "", torch.randn(100, 3, 32, 32)),
        "MiniLM's step at batch 16": (MiniLm, "bert.bert.encoder", tokens(16, 24)),
    }
    for task, (make, part, inputs) in tasks.items():
        ways = ("plain", OURS, PEER)
        steps = {way: make_step(way, make(), part, inputs.to(device)) for way in ways}
        times = interleave(steps, device, rounds=9)
        for way in (OURS, PEER):
            yield Row(f"{task}, with {way}", ratio(times[way], times["plain"]))
