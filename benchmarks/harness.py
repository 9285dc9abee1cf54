"""Interleaved timing. Every benchmark module has `run(device)`, which yields `Row`s."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

_SHORTEST_SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Row:
    what: str
    figure: str
    target: str = ""


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def _seconds(work: Callable[[], object], calls: int, device: torch.device) -> float:
    # On one CPU thread, process time leaves out the waits that other programs cause.
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    _wait_for(device)
    start = clock()
    for _ in range(calls):
        work()
    _wait_for(device)
    return (clock() - start) / calls


def interleave(
    works: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 15
) -> dict[str, list[float]]:
    """Return each work's seconds a call in each round. Rounds alternate the order."""
    calls = {}
    for name, work in works.items():
        work()
        once = max(_seconds(work, 1, device), 1e-6)
        calls[name] = max(1, round(_SHORTEST_SAMPLE_SECONDS / once))
    times: dict[str, list[float]] = {name: [] for name in works}
    for index in range(rounds):
        for name in reversed(list(works)) if index % 2 else works:
            times[name].append(_seconds(works[name], calls[name], device))
    return times


def ratio(times: Sequence[float], baseline: Sequence[float], digits: int = 2) -> str:
    """Format the median of the rounds' ratios, with its quartiles."""
    ratios = [ours / theirs for ours, theirs in zip(times, baseline, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{middle:.{digits}f}× ({low:.{digits}f}–{high:.{digits}f})"
