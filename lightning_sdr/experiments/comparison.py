"""`compare`: plan, run, judge, report."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec

from filelock import FileLock
from rich.console import Console

from lightning_sdr._output import write_text
from lightning_sdr.experiments.judge.results import judge_study
from lightning_sdr.experiments.options import FILE_KEYS, Options
from lightning_sdr.experiments.plan.identity import noting_logs
from lightning_sdr.experiments.plan.planning import make_plan
from lightning_sdr.experiments.records import RESULTS
from lightning_sdr.experiments.report import page
from lightning_sdr.experiments.report.text import advice_text, print_results, results_csv
from lightning_sdr.experiments.run.study import Study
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


def _directory(study: Study) -> Path:
    # Whatever changes the results changes their folder, so none are ever overwritten.
    settings = study.plan.settings
    arms = [[name, *(arm.run.key for arm in tried)] for name, tried in study.plan.arms.items()]
    asked = [getattr(settings, key) for key in FILE_KEYS]
    inputs = [run.inputs for arm in study.chosen.values() for run in study.runs(arm.run)]
    return settings.output / f"{settings.name}-{digest([arms, asked, inputs])[:8]}"


def _compare(given: dict[str, Any]) -> Comparison:
    with noting_logs():
        with plain_lightning():
            plan = make_plan(given)
        study = Study(plan)
        study.carry_out()
    results, directory = judge_study(study), _directory(study)
    # The three files then come from one comparison, though two may end at once.
    with FileLock(plan.settings.output / "runs" / "lock"):
        RESULTS.write(directory / "results.json", results)
        write_text(directory / "results.csv", results_csv(results), replace=True)
        write_text(directory / "report.html", page.comparison_page(results), replace=True)
    print_results(results, directory / "report.html", Console(quiet=plan.settings.quiet))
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
