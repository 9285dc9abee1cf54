"""Telling the user how many runs there are, and how long and how large the whole will be."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress

from lightning_sdr.experiments.records import FinishedRun
from lightning_sdr.experiments.run.tasks import Task, perform
from lightning_sdr.experiments.run_spec import Plan


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Python forgets what it has shown whenever a run changes the filters."""
    show, shown = warnings.showwarning, set()

    def show_if_new(message: Warning | str, *place: Any, **options: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            show(message, *place, **options)

    with warnings.catch_warnings():
        warnings.showwarning = show_if_new
        yield


class Reporter:
    """Work is counted in epochs or steps."""

    def __init__(self, plan: Plan) -> None:
        self._plan, settings = plan, plan.settings
        self._console = Console(stderr=True, quiet=settings.quiet)
        seeds = len(settings.seeds)
        full = seeds + (len(plan.arms[settings.baseline]) - 1) * settings.tuning_seeds
        lengths = [tried[0].run.length for tried in plan.distinct_arms.values()]
        self._runs = len(lengths) * (full + seeds * len(settings.titrate))
        self._left = sum(full * length + seeds * sum(settings.titrate) for length in lengths)
        self._trained, self._seconds = 0, 0.0

    def say(self, line: str) -> None:
        self._console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)

    @contextmanager
    def showing(self, how_to_resume: str) -> Iterator[None]:
        settings, names = self._plan.settings, ", ".join(self._plan.distinct_arms)
        where = "on Slurm" if settings.slurm else f"{settings.jobs} at a time"
        many = f"{self._runs:,} runs, {where}, of the arms {names}."
        self.say(many if self._runs > 1 else f"1 run, of the arm {names}.")
        cores = min(self._runs, (os.cpu_count() or 1) // settings.threads)
        if settings.jobs == 1 and cores > 1 and not (settings.gpus or settings.slurm):
            self.say(f"On a CPU, --jobs {cores} would train {cores} of them at once.")
        for note in (*self._plan.notes, how_to_resume):
            self.say(note)
        with _each_warning_once():
            yield

    def perform_here(self, task: Task) -> tuple[Task, FinishedRun]:
        """Do the task in this process, with a bar for its epochs."""
        hidden, gpu = not self._console.is_terminal, next(iter(task.settings.gpus), None)
        with Progress(console=self._console, transient=True, disable=hidden) as bar:
            row = bar.add_task("", total=1)
            return task, perform(task, gpu, lambda share: bar.update(row, completed=share))

    def found(self, stage: str, stored: list[Task], total: int) -> None:
        self._left -= sum(task.run.length for task in stored)
        if stored or (total and self._plan.settings.resume and not self._trained):
            self.say(f"{stage}: {len(stored)} of {total} are stored with these settings")

    def trained(self, line: str, task: Task, seconds: float) -> None:
        first, jobs = not self._trained, min(task.settings.jobs, self._runs)
        self._trained += task.run.length
        self._left = max(self._left - task.run.length, 0)
        self._seconds += seconds
        pace = self._seconds / self._trained / (jobs or 1)
        unit = "" if jobs else " of job time"
        self.say(f"{line} ({_duration(pace * self._left)}{unit} left)")
        if first:
            whole = _duration(pace * (self._left + self._trained))
            size = decimal(
                sum(file.stat().st_size for file in task.folder.glob("*.*")) * self._runs
            )
            self.say(f"At that rate the whole takes about {whole}{unit}, and {size} on disk.")
