"""DenseNet-100 with `memory_efficient=True`, against the same network without it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import Row, interleave, ratio
from lightning_sdr.models import LitDenseNet


def _step(model: nn.Module, images: Tensor) -> None:
    # Gradients stay allocated, so that only activations count towards the peak.
    model.zero_grad(set_to_none=False)
    model(images).square().mean().backward()


def _peak_bytes(work: Callable[[], None], device: torch.device) -> int:
    """Return the most that `work` holds at once, backward's recomputation included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def run(device: torch.device, depth: int = 100, rounds: int = 11) -> Iterator[Row]:
    images = torch.randn(64 if device.type == "cuda" else 4, 3, 32, 32, device=device)
    works = {
        name: partial(_step, LitDenseNet(depth, memory_efficient=efficient).to(device), images)
        for name, efficient in (("efficient", True), ("plain", False))
    }
    times = interleave(works, device, rounds)
    efficient, plain = (_peak_bytes(work, device) for work in works.values())
    what = f"DenseNet-{depth}, batch {len(images)}, `memory_efficient=True` against without"
    yield Row(
        f"{what}: peak activation memory",
        f"{efficient / plain:.2f}× ({efficient / 2**20:.0f} of {plain / 2**20:.0f} MiB)",
        "at most 0.4×",
    )
    yield Row(f"{what}: time", ratio(times["efficient"], times["plain"]), "at most 1.3×")
