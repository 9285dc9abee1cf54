"""Several seeds' histories, thinned to what a plot needs."""

import math
import statistics
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from msgspec import structs

from lightning_sdr.experiments.judge.verdicts import reaches
from lightning_sdr.experiments.metrics import Mode
from lightning_sdr.experiments.records import (
    LOG_SIGMA_HIGH,
    LOG_SIGMA_LOW,
    SIGMA_BINS,
    ArmResult,
    Band,
    Histogram,
    History,
    Point,
    StepsToTarget,
)
from lightning_sdr.experiments.stored import rounded

_PROBABILITY_POINTS = 8
_T = TypeVar("_T")


def _thinned(points: Sequence[_T], most: int) -> list[_T]:
    """Keep evenly spaced points, the first and the last among them."""
    kept = np.unique(np.linspace(0, len(points) - 1, most).round().astype(int))
    return [points[index] for index in kept] if points else []


def _band(curves: list[list[Point]], most: int, by_epoch: bool) -> Band:
    """Return the mean and the range, at each step, of the seeds that have a number there."""
    values: dict[int, list[float]] = {}
    places = {}
    for curve in curves:
        for step, epoch, value in curve:
            if value is not None:
                values.setdefault(step, []).append(value)
                places[step] = epoch if by_epoch else step
    steps = _thinned(sorted(values), most)
    summaries = [statistics.fmean, *([min, max] if len(curves) > 1 else [])]
    lines = [[summary(values[step]) for step in steps] for summary in summaries]  # type: ignore[operator]
    return Band(rounded([places[step] for step in steps], 6), *rounded(lines, 4))


def _histogram(histograms: list[list[float]]) -> Histogram:
    """Return the mean shares, without the empty bins at either end."""
    shares = np.mean(histograms, axis=0).round(3)
    first, *_, last = [*np.flatnonzero(shares).repeat(2)] or [0, 0]
    width = (LOG_SIGMA_HIGH - LOG_SIGMA_LOW) / SIGMA_BINS
    start = rounded(LOG_SIGMA_LOW + int(first) * width, 4)
    return Histogram(start, width, shares[first : last + 1].tolist())


def with_histories(arm: ArmResult, histories: list[History], most: int) -> ArmResult:
    """Add every curve, σ's histograms, and the first seed's dropout probabilities to `arm`."""
    # Within a stream of unknown length the epoch count stands still.
    by_epoch = all(
        len({point[1] for point in curve}) == len(curve) for curve in histories[0].curves.values()
    )
    logged = dict.fromkeys(name for history in histories for name in history.curves)
    curves = {
        name: _band([h.curves[name] for h in histories if name in h.curves], most, by_epoch)
        for name in sorted(logged, key=lambda name: (name != "train/loss", name != "val/loss"))
    }
    sigma = {
        when: _histogram(found)
        for when in ("start", "end")
        if (found := [history.sigma[when] for history in histories if when in history.sigma])
    }
    probabilities = {
        layer: [
            tuple(rounded([float(point[1] if by_epoch else point[0]), *point[2:]], 3))
            for point in _thinned(points, _PROBABILITY_POINTS)
        ]
        for layer, points in histories[0].probabilities.items()
    }
    axis = "epoch" if by_epoch else "step"
    return structs.replace(arm, axis=axis, curves=curves, sigma=sigma, probabilities=probabilities)


def steps_to_reach(
    histories: list[History], metric: str, target: float, mode: Mode
) -> StepsToTarget:
    """Return the first validated step at which each seed has `target`, and their median."""
    curves = [history.validation_curve(metric) for history in histories]
    firsts = [next((step for step, _, v in c if reaches(v, target, mode)), None) for c in curves]
    median = statistics.median_low(math.inf if first is None else first for first in firsts)
    return StepsToTarget(firsts, None if median == math.inf else int(median))
