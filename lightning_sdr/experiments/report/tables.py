"""A comparison's results as tables and notes of text, for the terminal and the page."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from lightning_sdr.experiments.records import ArmResult, Measure, Results
from lightning_sdr.experiments.stored import Json

_CONDITIONS = {
    "final": "",
    "early_stopping": ", early stopping",
    "refreshed": ", BatchNorm refreshed",
    "bits": ", {}-bit weights",
    "weight_noise": ", weight noise {}",
}
_GRIDS = {
    "signed": "the signed grid",
    "torchao": "torchao's grid (IntxWeightOnlyConfig)",
    "symmetric": "a symmetric grid of 2^bits - 1 levels, which is not torchao's",
}


@dataclass(frozen=True)
class Table:
    """A column with nothing in it is left out."""

    title: str
    columns: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, title: str, columns: list[str], rows: list[list[str]]) -> "Table":
        used = [index for index in range(len(columns)) if any(row[index] for row in rows)]
        return cls(title, [columns[i] for i in used], [[row[i] for i in used] for row in rows])


def plain_title(measure: Measure) -> str:
    split = "Final training" if measure.split == "training" else measure.split.capitalize()
    return f"{split} {measure.metric}"


def measure_title(measure: Measure) -> str:
    return plain_title(measure) + _CONDITIONS[measure.condition].format(measure.level)


def settings_text(settings: Json) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def applicable(results: Results) -> list[Measure]:
    """Leave out BatchNorm's tables for a model that has none, which the first format kept."""
    final = {(m.split, m.metric): m.arms for m in results.measures if m.condition == "final"}
    return [
        measure
        for measure in results.measures
        if measure.condition != "refreshed"
        or measure.arms != final.get((measure.split, measure.metric))
    ]


def _number_format(measure: Measure) -> str:
    """Choose one format that shows four digits of the measure's typical score."""
    means = sorted(abs(arm.mean) for arm in measure.arms.values() if arm.mean)
    power = math.floor(math.log10(means[(len(means) - 1) // 2])) if means else 0
    return f".{max(3 - power, 0)}f" if -4 <= power <= 5 else ".2e"


def _number(value: float | None, style: str, sign: str = "") -> str:
    return "" if value is None else format(value, sign + (style if abs(value) < 1e6 else ".2e"))


def measure_table(results: Results, measure: Measure) -> Table:
    style, rows = _number_format(measure), []
    for arm in results.arms:
        if arm.identical_to is not None:
            if measure is results.measures[0]:
                rows.append([arm.name, "", "", f"identical to {arm.identical_to}: not run"])
            continue
        scores = measure.arms[arm.name]
        score = " ± ".join(filter(None, [_number(scores.mean, style), _number(scores.sd, style)]))
        difference = _number(scores.difference, style, "+")
        if scores.interval:
            difference += f" [{', '.join(_number(end, style, '+') for end in scores.interval)}]"
        verdict = scores.verdict or "baseline"
        if arm.name == results.baseline and (diverged := scores.values.count(None)):
            verdict += f", diverged in {diverged} of {len(scores.values)} seeds"
        rows.append([arm.name, score, difference, verdict])
    hint = f"{'higher' if measure.mode == 'max' else 'lower'} is better"
    if measure.split == "training":
        hint = "with the noise on; a lower one may be overfitting"
    title = f"{measure_title(measure)} ({hint})"
    figures = ["Mean ± sd", "Difference [95%]"] if results.seeds[1:] else ["Score", "Difference"]
    return Table.of(title, ["Arm", *figures, "Verdict"], rows)


def _steps_to_target(arm: ArmResult) -> str:
    if (reached := arm.steps_to_target) is None:
        return ""
    seeds = len(reached.values)
    share = f"reached by {seeds - reached.values.count(None)} of {seeds} seeds"
    return share if reached.median is None else f"{reached.median:,} ({share})"


def _shortest_run(arm: ArmResult) -> str:
    if arm.titration is None:
        return ""
    return (
        f"{arm.titration.fewest:,} {arm.titration.unit}" if arm.titration.fewest else "not reached"
    )


def cost_table(results: Results) -> Table:
    columns: dict[str, Callable[[ArmResult], str]] = {
        "Arm": lambda arm: arm.name,
        "s/epoch": lambda arm: f"{arm.seconds_per_epoch:g}" if arm.seconds_per_epoch else "",
        "Steps": lambda arm: f"{arm.steps:,}",
        "Steps to target": _steps_to_target,
        "Shortest run to target": _shortest_run,
        "Tuned to": lambda arm: settings_text(arm.chosen or {}),
    }
    title = "Cost"
    if results.target is not None:
        target = f"{results.baseline}'s final validation {results.metric}, {results.target:.4g}"
        title += f" (target: {target})"
    rows = [[text(arm) for text in columns.values()] for arm in results.distinct_arms]
    return Table.of(title, list(columns), rows)


def arm_tables(results: Results) -> list[Table]:
    changes = [
        [arm.name, settings_text(arm.changes | ({"dropout": "off"} if arm.dropout_off else {}))]
        for arm in results.distinct_arms
    ]
    trials = [
        [
            arm.name,
            settings_text(trial.settings),
            "diverged" if trial.score is None else f"{trial.score:.4g}",
            "yes" if trial.settings == arm.chosen else "",
        ]
        for arm in results.distinct_arms
        for trial in arm.tuning
    ]
    tuning = f"Tuning, on {results.tuning_seeds} of the seeds"
    tables = [
        Table.of("Changes to the shared config", ["Arm", "Changes"], changes),
        Table.of(tuning, ["Arm", "Setting", f"Validation {results.metric}", "Chosen"], trials),
    ]
    return [table for table in tables if len(table.columns) > 1]


def method_note(results: Results) -> str:
    seeds, others = len(results.seeds), len(results.measures[0].arms) - 1
    if seeds == 1 or not others:
        return "One seed shows no spread, so there are no verdicts." * bool(others)
    note = f"Differences are from {results.baseline}, paired over {seeds} seeds. "
    if others > 1:
        return note + f"In each table the {others} intervals hold together with 95% confidence."
    return note + "Intervals hold with 95% confidence."


def robustness_note(results: Results) -> str:
    measures, sentences = applicable(results), []
    widths: dict[tuple[str, int | None], dict[str, None]] = {}
    for measure in measures:
        if measure.grid:
            widths.setdefault((measure.grid, measure.group_size), {})[f"{measure.level}"] = None
    for (grid, group_size), bits in widths.items():
        group = f"{group_size} weights" if group_size else "output channel"
        sentences.append(
            f"At {', '.join(bits)} bits, weights were rounded to {_GRIDS[grid]}, with a scale for "
            f"each {group}."
        )
    if any(measure.condition == "refreshed" for measure in measures):
        when = (
            "after any rounding and before"
            if results.norms_follow_rounding
            else "before any rounding or"
        )
        sentences.append(
            "For the refreshed scores, and those under rounding or noise, every arm's BatchNorm "
            f"statistics were measured again, {when} noise."
        )
    return " ".join(sentences)
