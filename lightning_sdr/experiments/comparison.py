"""`compare`: several arms, several seeds, one verdict for each."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from lightning_sdr._checks import check_integer
from lightning_sdr.experiments.arms import plan_arms
from lightning_sdr.experiments.files import write_json, write_text
from lightning_sdr.experiments.results import assemble
from lightning_sdr.experiments.runs import Store, digest
from lightning_sdr.experiments.settings import gather
from lightning_sdr.experiments.study import Study
from lightning_sdr.experiments.tables import print_tables, results_csv
from lightning_sdr.experiments.workers import quiet_lightning

_Change = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Comparison:
    """A finished comparison: the folder with its files, and the contents of results.json."""

    directory: Path
    results: dict[str, Any]

    @property
    def verdicts(self) -> dict[str, str]:
        """Each arm's verdict on the main metric, against the baseline."""
        main = self.results["measures"][0]["arms"]
        return {
            arm["name"]: main[arm["name"]]["verdict"]
            if arm["name"] in main
            else f"identical to {arm['identical_to']}"
            for arm in self.results["arms"]
            if arm["name"] != self.results["baseline"]
        }


def compare(
    config: _Change | Sequence[_Change],
    *,
    arms: Sequence[str] | Mapping[str, _Change | Sequence[_Change]] | None = None,
    baseline: str | None = None,
    metric: str | None = None,
    mode: str | None = None,
    seeds: int | Sequence[int] | None = None,
    grid: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]] | None = None,
    tuning_seeds: int | None = None,
    titrate: Sequence[int] | None = None,
    bits: Sequence[int] | None = None,
    weight_noise: Sequence[float] | None = None,
    noise_draws: int | None = None,
    early_stopping: bool | None = None,
    validation_only: bool | None = None,
    name: str | None = None,
    output: str | os.PathLike[str] = "comparisons",
    jobs: int = 1,
    quiet: bool = False,
) -> Comparison:
    """Train each arm with the same seeds, and say whether it differs from the baseline.

    An option left at None comes from the configs' `compare:` section, or else from the default
    given here.

    Args:
        config: A config's name or path, a mapping of dotted overrides, or a list of those.
        arms: Overlays to set beside the control, or a mapping from each arm's name to its
            overlays and overrides. By default: no noise, dropout, evolutional dropout and SDR.
        baseline: The arm that the others are judged against; by default the first.
        metric: The main metric, without its `val/` or `test/`; by default "accuracy".
        mode: "min" or "max", where the metric's name does not tell.
        seeds: How many seeds, or which; by default 5.
        grid: Values to try for each dotted key. Each arm keeps its best on validation data.
        tuning_seeds: How many of the seeds try every setting; by default 1.
        titrate: Shorter run lengths to try against the baseline's final validation score.
        bits: Also score after rounding the weights to each of these widths.
        weight_noise: Also score under Gaussian weight noise of these sizes, relative to the rms.
        noise_draws: Draws of that noise for each run; by default 3.
        early_stopping: Also score the weights that validated best.
        validation_only: Judge on validation data, and never read test data.
        name: Names the results' folder; by default the configs' names.
        output: The folder for results, and for the runs that comparisons share.
        jobs: Runs to train at once, each in its own process and on one device.
        quiet: Print neither progress nor tables.
    """
    from lightning_sdr.experiments.report import comparison_report  # matplotlib is slow to load.

    check_integer("jobs", jobs, 1)
    options = {
        "arms": arms,
        "baseline": baseline,
        "metric": metric,
        "mode": mode,
        "seeds": seeds,
        "grid": grid,
        "tuning_seeds": tuning_seeds,
        "titrate": titrate,
        "bits": bits,
        "weight_noise": weight_noise,
        "noise_draws": noise_draws,
        "early_stopping": early_stopping,
        "validation_only": validation_only,
        "name": name,
    }
    settings, store = gather(config, options), Store(Path(output))
    with quiet_lightning():
        base, planned, baseline = plan_arms(settings)
        study = Study(settings, planned, store, jobs, Console(stderr=True, quiet=quiet))
        outcomes, measures = study.carry_out()
    results = assemble(settings, base, planned, baseline, outcomes, measures, store)

    # Whatever changes the results changes their folder, so none are ever overwritten.
    keys = [[arm.name, *(run.key for run in arm.candidates)] for arm in planned]
    question = [keys, baseline, settings.seeds, settings.tuning_seeds, settings.titrate]
    directory = store.root / f"{settings.name}-{digest([question, repr(measures)])[:8]}"
    write_json(directory / "results.json", results)
    write_text(directory / "results.csv", results_csv(results))
    write_text(directory / "report.html", comparison_report(results))
    console = Console(quiet=quiet, markup=False, highlight=False, emoji=False)
    print_tables(results, console)
    console.print(f"Report: {directory / 'report.html'}", soft_wrap=True)
    return Comparison(directory, results)
