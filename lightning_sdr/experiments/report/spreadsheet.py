"""A comparison's results as CSV."""

import csv
import io

from lightning_sdr.experiments.records import Results, Scores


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
