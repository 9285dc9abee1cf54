"""What a draw costs: beside bare random numbers, at ten times the size, and in memory."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.harness import Row, interleave, ratio
from lightning_sdr import (
    AbsoluteNoise,
    AnalogNoise,
    NoiseRule,
    RelativeNoise,
    Rounding,
    WeightNoise,
)
from lightning_sdr.models import LitDenseNet

RULES = [RelativeNoise(0.1), AbsoluteNoise(0.01), AnalogNoise(0.03), Rounding(4)]


def stack(layers: int, width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def sample_and_restore(
    model: nn.Module, device: torch.device, rule: NoiseRule | None = None
) -> Callable[[], None]:
    noise = WeightNoise(model.to(device), rule=rule)

    def work() -> None:
        with noise.sampled():
            pass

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


def memory(device: torch.device, **options: Any) -> str:
    model = stack(4, 5000).to(device)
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
    models = {
        "DenseNet-40": partial(LitDenseNet, 40),
        "DenseNet-BC 250": partial(LitDenseNet, 250, bottleneck=True, num_classes=100),
        "a 16M-weight MLP": partial(stack, 4, 2000),
    }
    for name, make in models.items():
        model = make()
        numbers = torch.empty(sum(p.numel() for p in model.parameters()), device=device)
        works = {"ours": sample_and_restore(model, device), "bare": numbers.normal_}
        times = interleave(works, device, rounds=25)
        figure = ratio(times["ours"], times["bare"])
        yield Row(
            f"SDR sample and restore, {name}, over `normal_`",
            figure,
            f"≤ {1.0 if name == 'DenseNet-40' else 0.8}× on CPU",
        )
    for rule in RULES:
        works["ours"] = sample_and_restore(model, device, rule)
        times = interleave(works, device, rounds=9)
        yield Row(f"The last with `{type(rule).__name__}`", ratio(times["ours"], times["bare"]))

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

    what = "SDR's peak extra memory over 100M float32 weights"
    yield Row(what, memory(device), "≤ 2.1×")
    yield Row(f"{what}, with `noise_ratio`", memory(device, noise_ratio=0.2), "≤ 1.1×")
    for rule in RULES:
        yield Row(f"{what}, with `{type(rule).__name__}`", memory(device, rule=rule), "≤ 1.1×")
