"""What a draw costs at ten times the size, and in memory."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import nn

from benchmarks.bench_calls import launches_stubbed_out
from benchmarks.harness import Row, interleave, ratio
from lightning_sdr import (
    AbsoluteNoise,
    AnalogNoise,
    RelativeNoise,
    Rounding,
    WeightNoise,
)

RULES = [RelativeNoise(0.1), AbsoluteNoise(0.01), AnalogNoise(0.03), Rounding(4)]


def stack(layers: int, width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def sample_and_restore(model: nn.Module, device: torch.device) -> Callable[[], None]:
    noise = WeightNoise(model.to(device))

    def work() -> None:
        with noise.sampled():
            pass
        noise.after_step()

    return work


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Return the most that `work` has allocated at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def memory(device: torch.device, layers: int, **options: Any) -> str:
    model = stack(layers, round(math.sqrt(1e8 / layers))).to(device)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)

    def first_two_steps() -> None:
        noise = WeightNoise(model, **options)
        for _ in range(2):
            with noise.sampled():
                pass
            noise.update()
            noise.after_step()

    weights = 4 * sum(parameter.numel() for parameter in model.parameters())
    return f"{peak_bytes(first_two_steps, device) / weights:.2f}×"


def run(device: torch.device) -> Iterator[Row]:
    tenfold = {
        "weights": (stack(4, 500), stack(4, 1581)),
        "tensors": (stack(100, 32), stack(1000, 32)),
    }
    for name, (small, large) in tenfold.items():
        works = {
            "small": sample_and_restore(small, device),
            "large": sample_and_restore(large, device),
        }
        times = interleave(works, device)
        figure = ratio(times["large"], times["small"], 1)
        yield Row(f"SDR sample and restore, ten times the {name}", figure, "about 10×")

    # On a CPU, the fused form's buffers are made although its kernels do not run.
    fused = nullcontext if device.type == "cuda" else launches_stubbed_out
    forms = {"plain": partial(mock.patch.dict, os.environ, LIGHTNING_SDR_KERNELS="0")}
    for form, context in (forms | ({"fused": fused} if find_spec("triton") else {})).items():
        with context():
            what = f"Peak extra memory over 100M float32 weights, {form}"
            for layers in (4, 100):
                target = "3× and a few tensors" if form == "plain" else "2×"
                yield Row(f"{what}, SDR, {layers} layers", memory(device, layers), target)
            for rule in RULES:
                yield Row(f"{what}, `{type(rule).__name__}`", memory(device, 100, rule=rule))
