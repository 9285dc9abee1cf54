"""One self-contained HTML page, for a comparison or for a single fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2
import yaml

from lightning_sdr.experiments.judge.advice import advise
from lightning_sdr.experiments.judge.curves import with_histories
from lightning_sdr.experiments.records import ArmResult, History, Results
from lightning_sdr.experiments.report import plots
from lightning_sdr.experiments.report.plots import Colours, Panel
from lightning_sdr.experiments.report.tables import (
    Table,
    applicable,
    arm_tables,
    cost_table,
    measure_table,
    method_note,
    robustness_note,
)

_FIT_CURVE_POINTS = 500
_MOST_CURVES = 48  # A module may log a metric for each of a thousand classes.


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    panels: Sequence[Panel] = ()
    tables: Sequence[Table] = ()
    legend: Colours | None = None
    height: float = 2.8
    folded: bool = False

    @property
    def images(self) -> list[tuple[str, str]]:
        return [plots.image(panel, self.height) for panel in self.panels]


def _render(sections: list[Section], **texts: Any) -> str:
    source = files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(sections=[one for one in sections if one.panels or one.tables], **texts)


def _history_sections(
    arms: list[ArmResult], colour: Colours, metric: str, band: str
) -> list[Section]:
    names = list(dict.fromkeys(name for arm in arms for name in arm.curves))
    ratios = [name for name in names if name.startswith("noise_to_weight")]
    first = ("train/loss", "val/loss", f"val/{metric}")
    logged = sorted((name for name in names if name not in ratios), key=lambda n: n not in first)
    curves: list[Panel] = [partial(plots.curve, n, arms, colour) for n in logged[:_MOST_CURVES]]
    noise: list[Panel] = [partial(plots.curve, name, arms, colour) for name in ratios]
    noise += [partial(plots.sigma, arm, colour[arm.name]) for arm in arms if arm.sigma]
    noisy = {arm.name: colour[arm.name] for arm in arms if set(ratios) & set(arm.curves)}
    layers = [panel for arm in arms for panel in plots.probability_panels(arm, colour[arm.name])]
    note = f"{band}The training loss is measured with the noise on."
    if len(logged) > _MOST_CURVES:
        note += f" These are the first {_MOST_CURVES} of {len(logged)} curves."
    return [
        Section("Learning curves", note, curves, legend=colour),
        Section("Weight noise", "σ is the size of each weight's noise.", noise, legend=noisy),
        Section(
            "Dropout probabilities",
            "The median and the middle 90% of each layer's units, in one run. Uniform "
            "probabilities would lie on the dotted line.",
            layers,
        ),
    ]


def _verdict_sections(results: Results, colour: Colours) -> list[Section]:
    main = results.measures[0]
    others = [measure for measure in applicable(results) if measure is not main]
    reported = [m for m in others if m.split in (main.split, "training")]
    plain = [m for m in reported if m.condition in ("final", "early_stopping")]
    robust = [m for m in reported if m not in plain]
    exact = next((m for m in robust if (m.condition, m.metric) == ("refreshed", main.metric)), main)
    table, rows = partial(measure_table, results), len(main.arms) - 1
    differences: list[Panel] = [
        partial(plots.differences, m, results.baseline, colour) for m in [main, *plain] if rows
    ]
    perturbed: list[Panel] = [
        partial(plots.robustness, [exact, *kind], colour)
        for condition in ("bits", "weight_noise")
        if (kind := [m for m in robust if m.condition == condition])
    ]
    return [
        Section("Verdict", method_note(results), tables=[table(main)]),
        Section("Robustness", robustness_note(results), perturbed, [*map(table, robust)], colour),
        Section(
            f"Differences from {results.baseline}" if rows else "Other scores",
            "Bars are the intervals and faint dots the seeds. A bar that crosses zero means no "
            "difference was detected, not that there is none." * bool(rows),
            differences,
            [table(measure) for measure in plain],
            height=1.1 + 0.35 * rows,
        ),
        Section(
            "On validation data",
            tables=[table(m) for m in others if m not in reported],
            folded=True,
        ),
    ]


def comparison_page(results: Results) -> str:
    arms = results.distinct_arms
    colour = plots.colours([arm.name for arm in arms], results.baseline)
    *verdicts, validation = _verdict_sections(results, colour)
    tried = {arm.name: arm.titration for arm in arms if arm.titration}
    titrated = [partial(plots.titration, results, tried, colour)] if tried else []
    band = "Lines are means over the seeds, and bands their range. " * (len(results.seeds) > 1)
    sections = [
        *verdicts,
        *_history_sections(arms, colour, results.metric, band),
        Section("Speed", "", titrated, [cost_table(results)], colour),
        validation,
        Section("Arms", tables=arm_tables(results)),
    ]
    versions = ", ".join(f"{name} {number}" for name, number in results.versions.items())
    return _render(
        sections,
        title=results.name,
        advice=results.advice or advise(results),
        notes=results.notes,
        footer=f"On {arms[0].device}, with {versions}.",
        config=yaml.safe_dump(results.config, sort_keys=False, allow_unicode=True),
    )


def fit_page(name: str, history: History, config: str) -> str:
    arm = with_histories(ArmResult(name), [history], _FIT_CURVE_POINTS)
    scores = {f"Test {metric}": value for metric, value in history.test.items()}
    for curve, points in history.curves.items():
        if curve.startswith("val/"):
            scores[f"Validation {curve.removeprefix('val/')}"] = points[-1][2]
    rows = [[key, "not finite" if v is None else f"{v:.4g}"] for key, v in scores.items()]
    note = "One run cannot tell whether noise helps; lightning-sdr compare can."
    sections = [
        Section("Scores", note, tables=[Table("", ["Metric", "Latest"], rows)] if rows else []),
        *_history_sections([arm], plots.colours([name], None), "accuracy", ""),
    ]
    length = f"{history.epochs:g} epochs, {history.steps:,} steps."
    return _render(sections, title=name, notes=[length], config=config)
