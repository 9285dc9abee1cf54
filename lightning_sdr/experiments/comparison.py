"""`compare`: plan, run, judge, report."""

import inspect
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec

from rich.console import Console

from lightning_sdr._output import write_text
from lightning_sdr.experiments.judge.results import judge_study
from lightning_sdr.experiments.options import Options
from lightning_sdr.experiments.plan.planning import make_plan
from lightning_sdr.experiments.records import RESULTS, Results
from lightning_sdr.experiments.report import page
from lightning_sdr.experiments.report.text import advice_text, print_results, results_csv
from lightning_sdr.experiments.run.folder import comparison_folder, set_aside
from lightning_sdr.experiments.run.study import Study
from lightning_sdr.experiments.run.tasks import plain_lightning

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


def _how_to_resume(arguments: Sequence[str], folder: Path) -> str:
    if not arguments:
        return f"call compare again with resume={str(folder)!r}"
    return f"run: lightning-sdr compare {shlex.join([*arguments, '--resume', str(folder)])}"


def _write_reports(results: Results, folder: Path) -> None:
    path = folder / "results.json"
    if path.exists() and path.read_bytes() != RESULTS.text(results).encode():
        set_aside(path)
    RESULTS.write(path, results)
    write_text(folder / "results.csv", results_csv(results), replace=True)
    write_text(folder / "report.html", page.comparison_page(results), replace=True)


def carry_out(given: dict[str, Any], arguments: Sequence[str] = ()) -> Comparison:
    """Compare with the `given` options, which a command has read from those `arguments`, if any."""
    with plain_lightning():
        plan = make_plan(given)
    settings = plan.settings
    resuming = partial(_how_to_resume, arguments)

    def interrupted(folder: Path) -> None:
        print(f"The finished work is kept. To go on, {resuming(folder)}", file=sys.stderr)

    with comparison_folder(settings, list(arguments), interrupted) as folder:
        study = Study(replace(plan, settings=replace(settings, output=folder)))
        # A process that is killed outright has no chance to say it.
        study.carry_out(f"If this is cut short, {resuming(folder)}")
        _write_reports(results := judge_study(study), folder)
    print_results(results, folder / "report.html", Console(quiet=settings.quiet))
    return Comparison(folder, RESULTS.contents(results), advice_text(results))


def _taking(options: Callable[_P, Options]) -> Callable[_P, Comparison]:
    """Give `compare` the signature and docstring of `Options`, for type checkers and `help`."""
    signature = inspect.signature(options).replace(return_annotation=Comparison)

    def compare(*args: _P.args, **kwargs: _P.kwargs) -> Comparison:
        return carry_out(signature.bind(*args, **kwargs).arguments)

    compare.__doc__ = options.__doc__
    compare.__qualname__ = compare.__name__
    compare.__signature__ = signature  # type: ignore[attr-defined]
    return compare


compare = _taking(Options)
