"""Which way of training best survives rounding the weights? Ends on the answer and a picture."""

import textwrap
from contextlib import redirect_stdout
from pathlib import Path

from matplotlib.figure import Figure

from lightning_sdr.experiments import Comparison, compare

BITS = [4, 3, 2]
SMALL_NETWORK = {"model.hidden_sizes": [32, 32], "trainer.max_epochs": 12}
LABELS = {
    "none": "plain training",
    "sdr-sustained": "lasting noise",
    "rounding": "rounding",
}


def errors(done: Comparison, arm: str) -> list[list[float]]:
    """Return each seed's test error in %, with the exact weights and then at each width."""
    by_width = {
        measure["level"]: [100 * (1 - value) for value in measure["arms"][arm]["values"]]
        for measure in done.results["measures"]
        if (measure["split"], measure["metric"]) == ("test", "accuracy")
    }
    return [by_width[width] for width in (None, *BITS)]


def draw(done: Comparison) -> Path:
    figure = Figure(figsize=(6.4, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    widths = ["exact", *(f"{bits} bits" for bits in BITS)]
    for (arm, label), colour in zip(LABELS.items(), ("#59636e", "#e69f00", "#0072b2"), strict=True):
        seeds = errors(done, arm)
        means = [sum(values) / len(values) for values in seeds]
        lows, highs = ([end(values) for values in seeds] for end in (min, max))
        axes.plot(widths, means, "o-", color=colour, label=f"{label}: {means[-1]:.1f}% at 2 bits")
        axes.fill_between(widths, lows, highs, color=colour, alpha=0.15, linewidth=0)
    axes.set(title="A small digit classifier, after rounding its weights", ylim=(0, None))
    axes.set(xlabel="Weights", ylabel="Test error in %: mean and range of the seeds")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(picture := done.directory / "demo.png")
    return picture


def main() -> Comparison:
    with redirect_stdout(None):  # The tables are in the report.
        config = ["quickstart", SMALL_NETWORK]
        done = compare(config, arms=list(LABELS), bits=BITS, seeds=10, name="demo")
    print(f"\n{'Test error':<16}{'exact':>8}", *(f"{bits:>2} bits" for bits in BITS))
    for arm, label in LABELS.items():
        print(f"{label:<16} ", *(f"{sum(e) / len(e):6.1f}%" for e in errors(done, arm)))
    print(f"\n{textwrap.fill(done.results['advice'][0]['text'], 88)}\n")
    print(f"Report:  {done.directory / 'report.html'}\nPicture: {draw(done)}")
    return done


if __name__ == "__main__":
    main()
