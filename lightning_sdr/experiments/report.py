"""One self-contained HTML page, for a comparison or for a single fit."""

from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files

import jinja2
import yaml

from lightning_sdr.experiments import plots
from lightning_sdr.experiments.curves import digest_histories
from lightning_sdr.experiments.files import Json
from lightning_sdr.experiments.tables import (
    Table,
    cost_table,
    measure_table,
    method_note,
    robustness_note,
    settings_text,
)

_FIT_CURVE_POINTS = 500


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    image: str | None = None
    tables: list[Table] = field(default_factory=list)
    folded: bool = False


def _page(title: str, subtitle: str, sections: list[Section], config: str) -> str:
    source = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    shown = [section for section in sections if section.image or section.tables]
    return template.render(title=title, subtitle=subtitle, sections=shown, config=config)


def _history_sections(arms: list[Json], colour: dict[str, str], band: str) -> list[Section]:
    names = list(dict.fromkeys(name for arm in arms for name in arm["curves"]))
    curves = {name: partial(plots.curve, name, arms, colour) for name in names}
    noise: list[plots.Panel] = [curves.pop(n) for n in names if n.startswith("noise_to_weight")]
    noise += [partial(plots.sigma, arm, colour[arm["name"]]) for arm in arms if arm["sigma"]]
    layers = [panel for arm in arms for panel in plots.probability_panels(arm, colour[arm["name"]])]
    return [
        Section(
            "Learning curves",
            f"{band}The training loss is measured with the noise on.",
            plots.image(list(curves.values())),
        ),
        Section(
            "Weight noise",
            "The histograms' lowest bin, at −12, also holds every smaller σ.",
            plots.image(noise),
        ),
        Section(
            "Dropout probabilities",
            "The median and the middle 90% of each layer's units, in one run. Uniform "
            "probabilities would lie on the dotted line.",
            plots.image(layers),
        ),
    ]


def _verdict_sections(results: Json, colour: dict[str, str]) -> list[Section]:
    main, *others = results["measures"]
    reported = [m for m in others if m["split"] in (main["split"], "training")]
    plain = [m for m in reported if m["condition"] in ("final", "early_stopping")]
    robust = [m for m in reported if m not in plain]
    table = partial(measure_table, results)
    rows = len(main["arms"]) - 1
    differences: list[plots.Panel] = [
        partial(plots.differences, m, results["baseline"], colour) for m in [main, *plain] if rows
    ]
    perturbed: list[plots.Panel] = [
        partial(plots.robustness, [robust[0], *kind], colour)
        for condition in ("bits", "weight_noise")
        if (kind := [m for m in robust if m["condition"] == condition])
    ]
    return [
        Section("Verdict", method_note(results), None, [table(main)]),
        Section(
            f"Differences from {results['baseline']}",
            "Bars are the intervals and faint dots the seeds. A bar that crosses zero means no "
            "difference was detected, not that there is none.",
            plots.image(differences, height=0.9 + 0.4 * rows),
            [table(measure) for measure in plain],
        ),
        Section(
            "Robustness", robustness_note(results), plots.image(perturbed), [*map(table, robust)]
        ),
        Section(
            "On validation data",
            tables=[table(m) for m in others if m not in reported],
            folded=True,
        ),
    ]


def _arm_tables(results: Json, arms: list[Json]) -> list[Table]:
    changes = [
        [
            arm["name"],
            settings_text(arm["changes"] | ({"dropout": "off"} if arm["dropout_off"] else {})),
        ]
        for arm in arms
    ]
    tables = [Table("Changes to the shared config", ["Arm", "Changes"], changes)]
    trials = [
        [
            arm["name"],
            settings_text(trial["settings"]),
            "diverged" if trial["score"] is None else f"{trial['score']:.4g}",
            "chosen" if trial["settings"] == arm["chosen"] else "",
        ]
        for arm in arms
        for trial in arm.get("tuning", [])
    ]
    if trials:
        title = f"Tuning, on {results['tuning_seeds']} of the seeds"
        tables.append(
            Table(title, ["Arm", "Setting", f"Validation {results['metric']}", ""], trials)
        )
    return tables


def comparison_report(results: Json) -> str:
    arms = [arm for arm in results["arms"] if "identical_to" not in arm]
    colour = plots.colours([arm["name"] for arm in arms], results["baseline"])
    *verdicts, validation = _verdict_sections(results, colour)
    titrated = [partial(plots.titration, results, arms, colour)] * ("titration" in arms[0])
    band = "Lines are means over the seeds, and bands their range. "
    sections = [
        *verdicts,
        *_history_sections(arms, colour, band),
        Section("Speed", "", plots.image(titrated), [cost_table(results)]),
        validation,
        Section("Arms", tables=_arm_tables(results, arms)),
    ]
    versions = ", ".join(f"{name} {number}" for name, number in results["versions"].items())
    config = yaml.safe_dump(results["config"], sort_keys=False, allow_unicode=True)
    return _page(results["name"], f"On {arms[0]['device']}, with {versions}.", sections, config)


def fit_report(name: str, history: Json, config: str) -> str:
    arm = {"name": name} | digest_histories([history], list(history["curves"]), _FIT_CURVE_POINTS)
    scores = {f"Test {metric}": value for metric, value in history["test"].items()}
    for curve, points in history["curves"].items():
        if curve.startswith("val/"):
            scores[f"Validation {curve.removeprefix('val/')}"] = points[-1][2]
    rows = [[key, "not finite" if v is None else f"{v:.4g}"] for key, v in scores.items()]
    note = "One run cannot tell whether noise helps; lightning-sdr compare can."
    sections = [
        Section("Scores", note, None, [Table("", ["Metric", "Latest"], rows)] if rows else []),
        *_history_sections([arm], plots.colours([name], None), ""),
    ]
    subtitle = f"{history['epochs']:g} epochs, {history['steps']:,} steps."
    return _page(name, subtitle, sections, config)
