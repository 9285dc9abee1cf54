"""The page's plots. Each is an SVG image of its own, so that a narrow screen can stack them."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from lightning_sdr.experiments.records import (
    LOG_SIGMA_LOW,
    ArmResult,
    Measure,
    Results,
    Spread,
    Titration,
)
from lightning_sdr.experiments.report.tables import measure_title, plain_title

Panel = Callable[[Axes], None]
Colours = dict[str, str]
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c6d31", "#7b52ab")
_BASELINE_COLOUR = "#444444"
_STYLE: dict[Any, object] = {
    "font.size": 9,
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#ececec",
    "axes.axisbelow": True,
    "svg.fonttype": "none",
    "svg.hashsalt": "lightning-sdr",
    "text.parse_math": False,
    "text.usetex": False,
}
_WIDTH, _TITLE_CHARACTERS, _LABEL_CHARACTERS = 3.6, 40, 30
_MOST_LAYER_PANELS = 6


def colours(names: Sequence[str], baseline: str | None) -> Colours:
    others = [name for name in names if name != baseline]
    palette = {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(others)}
    return {name: palette.get(name, _BASELINE_COLOUR) for name in names}


def image(panel: Panel, height: float = 2.8) -> tuple[str, str]:
    """Return the drawn panel as a data URL, and its title."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure = Figure((_WIDTH, height), layout="constrained")
        axes = figure.add_subplot()
        panel(axes)
        title = axes.get_label()
        lines = [textwrap.fill(line, _TITLE_CHARACTERS) for line in str(title).splitlines()]
        figure.suptitle("\n".join(lines), x=0.02, horizontalalignment="left", fontsize=10)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode(), str(title)


def _over_time(axes: Axes, title: str, unit: str) -> None:
    axes.set(label=title, xlabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=2))


def _curve_title(name: str) -> str:
    split, _, metric = name.partition("/")
    if split == "noise_to_weight":
        return f"Noise to weight (rms σ / rms μ) {metric}".rstrip()
    words = {"train": "Training", "val": "Validation", "test": "Test"}
    return f"{words[split]} {metric}" if split in words else name


def curve(name: str, arms: list[ArmResult], colour: Colours, axes: Axes) -> None:
    bands = {arm.name: arm.curves[name] for arm in arms if name in arm.curves}
    for arm, band in bands.items():
        axes.plot(band.x, band.mean, color=colour[arm], marker="o" if len(band.x) == 1 else "")
        if band.low and band.high:
            axes.fill_between(band.x, band.low, band.high, color=colour[arm], alpha=0.15, lw=0)
    means = [value for band in bands.values() for value in band.mean]
    positive = [value for value in means if value > 0]
    if positive and min(means) >= 0 and 20 * min(positive) < max(means) < 1e100:
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    _over_time(axes, _curve_title(name), arms[0].axis)


def differences(measure: Measure, baseline: str, colour: Colours, axes: Axes) -> None:
    arms = {name: scores for name, scores in measure.arms.items() if name != baseline}
    base = np.array(measure.arms[baseline].values, dtype=float)
    axes.axvline(0, color=_BASELINE_COLOUR, linewidth=1)
    for row, (name, scores) in enumerate(arms.items()):
        seeds = np.array(scores.values, dtype=float) - base
        axes.plot(seeds, np.full_like(seeds, row + 0.2), ".", color=colour[name], alpha=0.4)
        if scores.interval:
            axes.plot(scores.interval, [row, row], color=colour[name], linewidth=2.5)
        if scores.difference is not None:
            axes.plot(scores.difference, row, "o", color=colour[name])
        else:
            place = axes.get_yaxis_transform()
            axes.text(0.02, row, scores.verdict or "", transform=place, clip_on=True)
    cut = [name if len(name) <= _LABEL_CHARACTERS else f"{name[:20]}…" for name in arms]
    axes.set_yticks(range(len(arms)), cut)
    axes.xaxis.set_major_locator(MaxNLocator(3))
    better = "better →" if measure.mode == "max" else "← better"
    label = "difference" if measure.split == "training" else better
    axes.set(label=measure_title(measure), xlabel=label, ylim=(len(arms) - 0.4, -0.6))


def _series(axes: Axes, x: Sequence[float], seeds: list[list[float | None]], colour: str) -> None:
    values = np.array(seeds, dtype=float)
    axes.plot(x, values.mean(1), "o-", color=colour, markersize=4)
    axes.fill_between(x, values.min(1), values.max(1), color=colour, alpha=0.15, linewidth=0)


def robustness(measures: list[Measure], colour: Colours, axes: Axes) -> None:
    """Draw the unperturbed measure, then those of one kind of perturbation."""
    places, last = range(len(measures)), measures[-1]
    for name in last.arms:
        _series(axes, places, [measure.arms[name].values for measure in measures], colour[name])
    axes.set_xticks(places, ["exact", *(f"{measure.level:g}" for measure in measures[1:])])
    label = "bits" if last.condition == "bits" else "noise / rms weight"
    kind = "after rounding" if last.condition == "bits" else "under weight noise"
    axes.set(label=f"{plain_title(last)} {kind}", xlabel=label)


def titration(results: Results, tried: dict[str, Titration], colour: Colours, axes: Axes) -> None:
    for name, runs in tried.items():
        lengths, values = zip(*((one.length, one.values) for one in runs.lengths), strict=True)
        _series(axes, lengths, list(values), colour[name])
    if results.target is not None:
        axes.axhline(results.target, color=_BASELINE_COLOUR, linestyle=":")
    unit = f"length of the run, in {next(iter(tried.values())).unit}"
    _over_time(axes, f"Final validation {results.metric}", unit)


def sigma(arm: ArmResult, colour: str, axes: Axes) -> None:
    """Weights with no noise, such as a large embedding's unused rows, would flatten the rest."""
    silent = []
    for when, histogram in arm.sigma.items():
        shares = np.array(histogram.shares)
        edges = histogram.start + histogram.width * np.arange(len(shares) + 1)
        if len(shares) and histogram.start <= LOG_SIGMA_LOW:
            if round(shares[0], 2):
                silent.append(f"{shares[0]:.0%} at the {when}")
            shares[0] = 0
        if len(filled := np.flatnonzero(shares)):
            first, last = filled[0], filled[-1] + 1
            look: Any = {"fill": True, "alpha": 0.6} if when == "end" else {"linewidth": 1.2}
            axes.stairs(shares[first:last], edges[first : last + 1], color=colour, **look)
    label = "log₁₀ σ" + (f"\nσ is about 0 for {', '.join(silent)}" if silent else "")
    axes.set(label=f"σ in {arm.name}: start (line), end (filled)", xlabel=label)
    axes.set_ylabel("share of weights")


def _layer_span(names: list[str]) -> str:
    first, last = (n if len(n) <= 32 else f"…{n[-31:]}" for n in (names[0], names[-1]))
    return names[0] if len(names) == 1 else f"from {first}\nto {last}"


def probabilities(arm: ArmResult, layers: dict[str, list[Spread]], colour: str, axes: Axes) -> None:
    """Draw each layer's middle 90% and median; of several layers, later ones are yellower."""
    shades = mpl.colormaps["viridis"](np.linspace(0, 0.9, len(layers)))
    for points, shade in zip(layers.values(), shades, strict=True):
        epoch, low, median, high = np.array(points, dtype=float).T
        tone = colour if len(layers) == 1 else shade
        axes.plot(epoch, median, color=tone)
        axes.fill_between(epoch, low, high, color=tone, alpha=0.2 / len(layers) ** 0.5, linewidth=0)
    axes.axhline(1, color=_BASELINE_COLOUR, linestyle=":")
    _over_time(axes, f"{arm.name}\n{_layer_span(list(layers))}", arm.axis)
    axes.set(ylabel="probability × units", ylim=(0, None))


def probability_panels(arm: ArmResult, colour: str) -> list[Panel]:
    """Return a panel for each layer, or for each of a few groups of neighbouring layers."""
    layers = list(arm.probabilities.items())
    size = max(math.ceil(len(layers) / _MOST_LAYER_PANELS), 1)
    groups = [dict(layers[start : start + size]) for start in range(0, len(layers), size)]
    return [partial(probabilities, arm, group, colour) for group in groups]
