"""`compare`: plan, run, judge, report."""

import inspect
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, ParamSpec

from filelock import FileLock
from rich.console import Console

from lightning_sdr._output import write_text
from lightning_sdr.experiments.judge.results import judge_outcomes
from lightning_sdr.experiments.plan.identity import remember_logs
from lightning_sdr.experiments.plan.options import Options
from lightning_sdr.experiments.plan.planning import make_plan
from lightning_sdr.experiments.records import RESULTS, Outcome, Plan
from lightning_sdr.experiments.report import page
from lightning_sdr.experiments.report.text import advice_text, print_results, results_csv
from lightning_sdr.experiments.run.study import carry_out
from lightning_sdr.experiments.run.tasks import plain_lightning
from lightning_sdr.experiments.run_spec import digest

_P = ParamSpec("_P")


@dataclass(frozen=True)
class Comparison:
    """A finished comparison: its folder, the contents of results.json, and the advice as text."""

    directory: Path
    results: dict[str, Any]
    advice: str = ""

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


def _directory(plan: Plan, outcomes: list[Outcome]) -> Path:
    # Whatever changes the results changes their folder, so none are ever overwritten.
    arms = [[name, *(arm.run.key for arm in tried)] for name, tried in plan.arms.items()]
    asked = [plan.baseline, plan.seeds, plan.tuning_seeds, plan.titrate, astuple(plan.question)]
    inputs = [run.inputs for outcome in outcomes for run in outcome.runs]
    return plan.placement.output / f"{plan.name}-{digest([arms, asked, inputs])[:8]}"


def _compare(given: dict[str, Any]) -> Comparison:
    quiet = bool(given.get("quiet"))
    with plain_lightning():
        plan = make_plan(given)
    try:
        outcomes = carry_out(plan, Console(stderr=True, quiet=quiet))
    finally:
        remember_logs(plan.empty_lists)
    results, directory = judge_outcomes(plan, outcomes), _directory(plan, outcomes)
    # The three files then come from one comparison, though two may end at once.
    with FileLock(plan.placement.output / "runs" / "lock"):
        RESULTS.write(directory / "results.json", results)
        write_text(directory / "results.csv", results_csv(results), replace=True)
        write_text(directory / "report.html", page.comparison_page(results), replace=True)
    print_results(results, directory / "report.html", Console(quiet=quiet))
    return Comparison(directory, RESULTS.contents(results), advice_text(results))


def _taking(options: Callable[_P, Options]) -> Callable[_P, Comparison]:
    """Give `compare` the signature and docstring of `Options`, for type checkers and `help`."""
    signature = inspect.signature(options).replace(return_annotation=Comparison)

    def compare(*args: _P.args, **kwargs: _P.kwargs) -> Comparison:
        return _compare(signature.bind(*args, **kwargs).arguments)

    compare.__doc__ = options.__doc__
    compare.__qualname__ = compare.__name__
    compare.__signature__ = signature  # type: ignore[attr-defined]
    return compare


compare = _taking(Options)
