"""A comparison's results as tables of text, for the terminal, the report and the CSV."""

import csv
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from lightning_sdr.experiments.files import Json

_CONDITIONS = {
    "final": "",
    "early_stopping": ", early stopping",
    "refreshed": ", BatchNorm refreshed",
    "bits": ", {}-bit weights",
    "weight_noise": ", weight noise {}",
}
_WRAPPED = ("Verdict", "Steps to target", "Shortest run to target", "Tuned to")
_STYLES = {"better": "bold green", "worse": "bold red"}


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]


def measure_title(measure: Json) -> str:
    condition = _CONDITIONS[measure["condition"]].format(measure["level"])
    split = "Final training" if measure["split"] == "training" else measure["split"].capitalize()
    return f"{split} {measure['metric']}{condition}"


def settings_text(settings: Json) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def _number_format(measure: Json) -> str:
    """Choose one format that shows four digits of the measure's typical score."""
    means = sorted(abs(arm["mean"]) for arm in measure["arms"].values() if arm["mean"])
    power = math.floor(math.log10(means[(len(means) - 1) // 2])) if means else 0
    return f".{max(3 - power, 0)}f" if -4 <= power <= 5 else ".2e"


def _number(value: float, style: str, sign: str = "") -> str:
    return format(value, sign + (style if abs(value) < 1e6 else ".2e"))


def measure_table(results: Json, measure: Json) -> Table:
    style, rows = _number_format(measure), []
    for arm in results["arms"]:
        name = arm["name"]
        if "identical_to" in arm:
            if measure is results["measures"][0]:
                rows.append([name, "", "", f"identical to {arm['identical_to']}: not run"])
            continue
        scores = measure["arms"][name]
        score = difference = ""
        if scores["mean"] is not None:
            score = _number(scores["mean"], style)
        if scores["sd"] is not None:
            score += f" ± {_number(scores['sd'], style)}"
        if "difference" in scores:
            difference = _number(scores["difference"], style, "+")
        if "interval" in scores:
            difference += f" [{', '.join(_number(x, style, '+') for x in scores['interval'])}]"
        verdict = scores.get("verdict", "baseline")
        if name == results["baseline"] and (diverged := scores["values"].count(None)):
            verdict += f", diverged in {diverged} of {len(scores['values'])} seeds"
        rows.append([name, score, difference, verdict])
    direction = "higher" if measure["mode"] == "max" else "lower"
    title = f"{measure_title(measure)} ({direction} is better)"
    return Table(title, ["Arm", "Mean ± sd", "Difference [95%]", "Verdict"], rows)


def _steps_text(reached: Json) -> str:
    seeds = len(reached["values"])
    median = "not reached" if reached["median"] is None else f"{reached['median']:,}"
    return f"{median} ({seeds - reached['values'].count(None)} of {seeds} seeds)"


def _titration_text(titration: Json) -> str:
    return f"{titration['fewest']:,} {titration['unit']}" if titration["fewest"] else "not reached"


def cost_table(results: Json) -> Table:
    arms = [arm for arm in results["arms"] if "identical_to" not in arm]
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        "name": ("Arm", str),
        "seconds_per_epoch": ("s/epoch", lambda seconds: f"{seconds:g}" if seconds else ""),
        "steps": ("Steps", "{:,}".format),
        "steps_to_target": ("Steps to target", _steps_text),
        "titration": ("Shortest run to target", _titration_text),
        "chosen": ("Tuned to", settings_text),
    }
    shown = {key: column for key, column in columns.items() if key in arms[0]}
    rows = [[text(arm[key]) for key, (_, text) in shown.items()] for arm in arms]
    title = "Cost"
    if results["target"] is not None:
        title += (
            f" (target: {results['baseline']}'s final validation {results['metric']}, "
            f"{results['target']:.4g})"
        )
    return Table(title, [header for header, _ in shown.values()], rows)


def method_note(results: Json) -> str:
    seeds, others = len(results["seeds"]), len(results["measures"][0]["arms"]) - 1
    if seeds == 1:
        return "One seed shows no spread, so there are no verdicts."
    note = f"Differences are from {results['baseline']}, paired over {seeds} seeds. "
    if others > 1:
        return note + f"In each table the {others} intervals hold together with 95% confidence."
    return note + "Intervals hold with 95% confidence."


def robustness_note(results: Json) -> str:
    if all(measure["condition"] != "refreshed" for measure in results["measures"]):
        return ""
    return (
        "For the refreshed scores, and before any rounding or noise, every arm's BatchNorm "
        "statistics, if it has any, were measured again at its unperturbed weights."
    )


def print_tables(results: Json, console: Console) -> None:
    if not console.is_terminal:
        console.width = 200
    splits = (results["measures"][0]["split"], "training")
    shown = [measure for measure in results["measures"] if measure["split"] in splits]
    # The main verdict comes last, where the eye lands.
    tables = [measure_table(results, measure) for measure in [*shown[1:], shown[0]]]
    for table in [cost_table(results), *tables]:
        drawn = RichTable(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )
        for column in table.columns:
            drawn.add_column(Text(column), overflow="fold", no_wrap=column not in _WRAPPED)
        for row in table.rows:
            drawn.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
        console.print(Text(f"\n{table.title}", "bold"), drawn, sep="\n")
    console.print(Text(f"\n{method_note(results)} {robustness_note(results)}".rstrip()))


def _cell(value: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value


def results_csv(results: Json) -> str:
    """Return one row for each measure and arm, with each seed's score in a column of its own."""
    about = ["split", "metric", "condition", "level"]
    header = ["arm", *about, "mean", "sd", "difference", "low", "high", "verdict"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header + [f"seed_{seed}" for seed in results["seeds"]])
    for measure in results["measures"]:
        for arm in results["arms"]:
            original = arm.get("identical_to")
            scores = measure["arms"].get(arm["name"], {"verdict": f"identical to {original}"})
            row = [arm["name"], *(measure[key] for key in about)]
            row += [scores.get(key) for key in ("mean", "sd", "difference")]
            row += [*scores.get("interval", [None, None]), scores.get("verdict", "baseline")]
            writer.writerow(map(_cell, row + scores.get("values", [None] * len(results["seeds"]))))
    return text.getvalue()
