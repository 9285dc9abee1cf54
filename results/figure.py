"""Draw a result's test error against steps, and say when each arm reaches another's final error.

python results/figure.py convnet-mnist --target dropout
"""

import argparse
import json
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

RESULTS = Path(__file__).parent


def error_curve(arm: dict) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the epochs, the steps, and the seeds' mean, lowest and highest error in %."""
    band = arm["curves"]["test/error"]
    epochs = np.array(band["x"])
    errors = 100 * np.array([band.get(line, band["mean"]) for line in ("mean", "low", "high")])
    return epochs, epochs / epochs[-1] * arm["steps"], errors


def first_at_or_below(errors: np.ndarray, target: float) -> int | None:
    return next((at for at, error in enumerate(errors) if error <= target), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a folder of results/")
    parser.add_argument("--target", required=True, help="the arm whose final error is to be met")
    options = parser.parse_args()
    results = json.loads((RESULTS / options.name / "results.json").read_bytes())
    curves = {arm["name"]: error_curve(arm) for arm in results["arms"]}
    if options.target not in curves:
        parser.error(f"--target must be one of {', '.join(curves)}, got {options.target!r}.")
    target = curves[options.target][2][0, -1]

    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="steps", ylabel="test error, %")
    for name, (epochs, steps, (mean, low, high)) in curves.items():
        axes.plot(steps, mean, label=name)
        axes.fill_between(steps, low, high, alpha=0.15, linewidth=0)
        at = first_at_or_below(mean, target)
        when = "never" if at is None else f"after {epochs[at]:.1f} epochs, {steps[at]:,.0f} steps"
        print(f"{name} reaches {target:.2f}% {when}")
    axes.axhline(target, color="#444444", linestyle=":", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": options.name}):
        path = RESULTS.parent / "docs" / "figures" / f"{options.name}.svg"
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
