"""The report's plots, each as an SVG image."""

import base64
import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from lightning_sdr.experiments.files import Json
from lightning_sdr.experiments.tables import measure_title

Panel = Callable[[Axes], None]
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c6d31", "#7b52ab")
_BASELINE_COLOUR = "#444444"
_STYLE: dict[Any, object] = {
    "font.size": 9,
    "font.family": "sans-serif",
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#ececec",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "lightning-sdr",
}
_PANELS_A_ROW = 3


def _text(name: str) -> str:
    """Keep a user's name from being read as mathematics, or hidden for its underscore."""
    return "\N{ZERO WIDTH SPACE}" * name.startswith("_") + name.replace("$", r"\$")


def colours(names: Sequence[str], baseline: str | None) -> dict[str, str]:
    others = [name for name in names if name != baseline]
    palette = {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(others)}
    return {name: palette.get(name, _BASELINE_COLOUR) for name in names}


def image(panels: Sequence[Panel], height: float = 2.9) -> str | None:
    """Draw the panels in rows, under one legend, and return them as a data URL."""
    if not panels:
        return None
    rows, columns = math.ceil(len(panels) / _PANELS_A_ROW), min(len(panels), _PANELS_A_ROW)
    with mpl.rc_context(_STYLE):
        figure = Figure((max(3.6 * columns, 5), height * rows + 0.3), layout="constrained")
        legend: dict[str, Artist] = {}
        for index, panel in enumerate(panels):
            axes = figure.add_subplot(rows, columns, index + 1)
            panel(axes)
            handles, labels = axes.get_legend_handles_labels()
            legend |= dict(zip(labels, handles, strict=True))
        if legend:
            figure.legend(legend.values(), legend, loc="outside lower left", ncols=2 * columns)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _over_time(axes: Axes, title: str, unit: str) -> None:
    axes.set(title=_text(title), xlabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=2))


def curve(name: str, arms: list[Json], colour: dict[str, str], axes: Axes) -> None:
    bands = {arm["name"]: arm["curves"][name] for arm in arms if name in arm["curves"]}
    for arm, band in bands.items():
        marker = "o" if len(band["mean"]) == 1 else ""
        axes.plot(band["x"], band["mean"], color=colour[arm], marker=marker, label=_text(arm))
        if "low" in band:
            limits = band["x"], band["low"], band["high"]
            axes.fill_between(*limits, color=colour[arm], alpha=0.15, linewidth=0)
    means = [value for band in bands.values() for value in band["mean"]]
    positive = [value for value in means if value > 0]
    if positive and min(means) >= 0 and max(means) > 20 * min(positive):
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    title = name.replace("train/", "Training ").replace("val/", "Validation ")
    title = title.replace("noise_to_weight", "Noise to weight (rms σ / rms μ)")
    _over_time(axes, title, arms[0]["axis"])


def differences(measure: Json, baseline: str, colour: dict[str, str], axes: Axes) -> None:
    arms = {name: scores for name, scores in measure["arms"].items() if name != baseline}
    base = np.array(measure["arms"][baseline]["values"], dtype=float)
    axes.axvline(0, color=_BASELINE_COLOUR, linewidth=1)
    for row, (name, scores) in enumerate(arms.items()):
        seeds = np.array(scores["values"], dtype=float) - base
        axes.plot(seeds, np.full_like(seeds, row + 0.2), ".", color=colour[name], alpha=0.4)
        if "interval" in scores:
            axes.plot(scores["interval"], [row, row], color=colour[name], linewidth=2.5)
        if "difference" in scores:
            axes.plot(scores["difference"], row, "o", color=colour[name])
        else:
            axes.text(0.02, row, scores["verdict"], transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(arms)), map(_text, arms))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    better = "better →" if measure["mode"] == "max" else "← better"
    axes.set(title=_text(measure_title(measure)), xlabel=better, ylim=(len(arms) - 0.4, -0.6))


def _series(axes: Axes, x: Sequence[float], scores: list[Json], name: str, colour: str) -> None:
    values = np.array([point["values"] for point in scores], dtype=float)
    axes.plot(x, values.mean(1), "o-", color=colour, markersize=4, label=_text(name))
    axes.fill_between(x, values.min(1), values.max(1), color=colour, alpha=0.15, linewidth=0)


def robustness(measures: list[Json], colour: dict[str, str], axes: Axes) -> None:
    """Draw the unperturbed measure, then those of one kind of perturbation."""
    places, last = range(len(measures)), measures[-1]
    for name in last["arms"]:
        _series(axes, places, [measure["arms"][name] for measure in measures], name, colour[name])
    axes.set_xticks(places, ["exact", *(f"{measure['level']:g}" for measure in measures[1:])])
    label = "bits" if last["condition"] == "bits" else "noise / rms weight"
    kind = "after rounding" if last["condition"] == "bits" else "under weight noise"
    axes.set(title=_text(f"{measure_title(last | {'condition': 'final'})} {kind}"), xlabel=label)


def titration(results: Json, arms: list[Json], colour: dict[str, str], axes: Axes) -> None:
    for arm in arms:
        points = arm["titration"]["lengths"]
        _series(axes, [p["length"] for p in points], points, arm["name"], colour[arm["name"]])
    if results["target"] is not None:
        axes.axhline(results["target"], color=_BASELINE_COLOUR, linestyle=":", label="target")
    unit = f"length of the run, in {arms[0]['titration']['unit']}"
    _over_time(axes, f"Final validation {results['metric']}", unit)


def sigma(arm: Json, colour: str, axes: Axes) -> None:
    for when, histogram in arm["sigma"].items():
        edges = histogram["start"] + histogram["width"] * np.arange(len(histogram["shares"]) + 1)
        look: Json = {"fill": True, "alpha": 0.6} if when == "end" else {"linewidth": 1.2}
        axes.stairs(histogram["shares"], edges, color=colour, **look)
    title = f"σ in {arm['name']}: start (line), end (filled)"
    axes.set(title=_text(title), xlabel="log₁₀ σ", ylabel="share of weights")


def probabilities(arm: Json, layers: Json, colour: str, axes: Axes) -> None:
    """Draw each layer's middle 90% and median; of several layers, later ones are yellower."""
    shades = mpl.colormaps["viridis"](np.linspace(0, 0.9, len(layers)))
    for points, shade in zip(layers.values(), shades, strict=True):
        epoch, low, median, high = np.array(points, dtype=float).T
        tone = colour if len(layers) == 1 else shade
        axes.plot(epoch, median, color=tone)
        axes.fill_between(epoch, low, high, color=tone, alpha=0.2 / len(layers) ** 0.5, linewidth=0)
    axes.axhline(1, color=_BASELINE_COLOUR, linestyle=":")
    first, *_, last = [*layers] * 2
    span = first if first == last else f"{first} to {last}"
    _over_time(axes, f"{arm['name']}\n{span}", arm["axis"])
    axes.set(ylabel="probability × units", ylim=(0, None))


def probability_panels(arm: Json, colour: str, most: int = 6) -> list[Panel]:
    """Return a panel for each layer, or for each of `most` groups of neighbouring layers."""
    layers = list(arm["probabilities"].items())
    size = max(math.ceil(len(layers) / most), 1)
    groups = [dict(layers[start : start + size]) for start in range(0, len(layers), size)]
    return [partial(probabilities, arm, group, colour) for group in groups]
