"""A comparison's results as text: for the terminal, and as CSV."""

import csv
import io
import shlex
import textwrap
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from lightning_sdr.experiments.judge.advice import advise
from lightning_sdr.experiments.records import Results, Scores
from lightning_sdr.experiments.report.tables import (
    Table,
    applicable,
    cost_table,
    measure_table,
    method_note,
    robustness_note,
)

_WRAPPED = ("Verdict", "Steps to target", "Shortest run to target", "Tuned to")
_STYLES = {"better": "bold green", "worse": "bold red"}


def advice_text(results: Results) -> str:
    paragraphs = []
    for advice in results.advice or advise(results):
        paragraphs += [advice.text, textwrap.indent(advice.usage, " " * 4)]
    return "\n\n".join(filter(None, [*paragraphs, " ".join(results.notes)]))


def _drawn(table: Table) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in table.columns:
        drawn.add_column(Text(column), overflow="fold", no_wrap=column not in _WRAPPED)
    for row in table.rows:
        drawn.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
    return drawn


def print_results(results: Results, page: Path, console: Console) -> None:
    if not console.is_terminal:
        console.width = 200
    # Not wrapped here, so that a long line can be pasted as one.
    console.print(Text(f"\n{advice_text(results)}"), soft_wrap=True)
    splits = (results.measures[0].split, "training")
    tables = [measure_table(results, m) for m in applicable(results) if m.split in splits]
    for table in [*tables, cost_table(results)]:
        console.print(Text(f"\n{table.title}", "bold"), _drawn(table), sep="\n")
    console.print(Text(f"\n{method_note(results)} {robustness_note(results)}".rstrip()))
    resume = f"--resume {shlex.quote(str(page.parent))}"
    again = f"To add seeds, arms or scores without training these runs again, add {resume}"
    console.print(Text(f"{again}\nReport: {page}"), soft_wrap=True)


def _cell(value: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value


def results_csv(results: Results) -> str:
    """Return one row for each measure and arm, with each seed's score in a column of its own."""
    text = io.StringIO()
    writer = csv.writer(text)
    about = ["arm", "split", "metric", "condition", "level"]
    figures = ["mean", "sd", "difference", "low", "high", "verdict"]
    seeds = [f"seed_{seed}" for seed in results.seeds]
    writer.writerow([*about, *figures, *seeds, "grid", "group_size"])
    for measure in results.measures:
        for arm in results.arms:
            twin = Scores(
                [None] * len(seeds), None, None, verdict=f"identical to {arm.identical_to}"
            )
            scores = measure.arms.get(arm.name, twin)
            row: list[object] = [arm.name, measure.split, measure.metric, measure.condition]
            row += [measure.level, scores.mean, scores.sd, scores.difference]
            row += [*(scores.interval or (None, None)), scores.verdict or "baseline"]
            writer.writerow(map(_cell, [*row, *scores.values, measure.grid, measure.group_size]))
    return text.getvalue()
