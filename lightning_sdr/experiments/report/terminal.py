"""A comparison's results in the terminal: the advice, then the tables behind it."""

import textwrap
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from lightning_sdr.experiments.judge.advice import advise
from lightning_sdr.experiments.records import Results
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
    console.print(Text(f"Report: {page}"), soft_wrap=True)
