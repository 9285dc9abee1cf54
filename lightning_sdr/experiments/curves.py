"""Several seeds' histories, thinned to what a plot needs."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_sdr.experiments.files import Json, plain
from lightning_sdr.experiments.recording import LOG_SIGMA_HIGH, LOG_SIGMA_LOW, SIGMA_BINS
from lightning_sdr.experiments.verdicts import reaches

_PROBABILITY_POINTS = 8


def _thinned(points: Sequence[Any], most: int) -> list[Any]:
    """Keep evenly spaced points, the first and the last among them."""
    kept = np.unique(np.linspace(0, len(points) - 1, most).round().astype(int))
    return [points[index] for index in kept]


def _band(curves: list[list[list[Any]]], most: int, by_epoch: bool) -> Json:
    """Return the mean and the range, at each step, of the seeds that have a number there."""
    values: dict[int, list[float]] = {}
    places = {}
    for curve in curves:
        for step, epoch, value in curve:
            if value is not None:
                values.setdefault(step, []).append(value)
                places[step] = epoch if by_epoch else step
    steps = _thinned(sorted(values), most) if values else []
    band = {
        "x": [places[step] for step in steps],
        "mean": [statistics.fmean(values[step]) for step in steps],
    }
    if len(curves) > 1:
        band["low"] = [min(values[step]) for step in steps]
        band["high"] = [max(values[step]) for step in steps]
    return band


def _histogram(histograms: list[list[float]]) -> Json:
    """Return the mean shares, without the empty bins at either end."""
    shares = np.mean(histograms, axis=0).round(3)
    first, *_, last = np.flatnonzero(shares).repeat(2)
    width = (LOG_SIGMA_HIGH - LOG_SIGMA_LOW) / SIGMA_BINS
    start = LOG_SIGMA_LOW + int(first) * width
    return {"start": start, "width": width, "shares": shares[first : last + 1].tolist()}


def digest_histories(histories: list[Json], names: Sequence[str], most: int) -> Json:
    """Return the curves `names`, σ's histograms, and the first seed's dropout probabilities."""
    # Within a stream of unknown length the epoch count stands still.
    by_epoch = all(
        len({point[1] for point in curve}) == len(curve)
        for curve in histories[0]["curves"].values()
    )
    curves = {}
    for name in names:
        if found := [h["curves"][name] for h in histories if name in h["curves"]]:
            curves[name] = _band(found, most, by_epoch)
    sigma = {}
    for when in ("start", "end"):
        if found := [h["sigma"][when] for h in histories if when in h["sigma"]]:
            sigma[when] = _histogram(found)
    probabilities = {
        layer: [[point[by_epoch], *point[2:]] for point in _thinned(points, _PROBABILITY_POINTS)]
        for layer, points in histories[0]["probabilities"].items()
    }
    return {
        "axis": "epoch" if by_epoch else "step",
        "curves": plain(curves, 4),
        "sigma": plain(sigma, 4),
        "probabilities": plain(probabilities, 3),
    }


def steps_to_reach(histories: list[Json], metric: str, target: float, mode: str) -> Json:
    """Return the first validated step at which each seed has `target`, and their median."""
    firsts = []
    for history in histories:
        curve = history["curves"].get(f"val/{metric}", [])
        firsts.append(next((step for step, _, v in curve if reaches(v, target, mode)), None))
    median = statistics.median_low(math.inf if first is None else first for first in firsts)
    return {"values": firsts, "median": None if median == math.inf else median}
