"""Telling the user how many runs there are, and how long and how large the whole will be."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn

from lightning_sdr.experiments.records import FinishedRun, Plan
from lightning_sdr.experiments.run.tasks import Task


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(max(seconds, 0))))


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
    """Work is counted in epochs or steps. A run that is only scored again counts for none."""

    def __init__(self, plan: Plan, console: Console) -> None:
        self._plan, self._console = plan, console
        seeds, settings = len(plan.seeds), len(plan.arms[plan.baseline])
        full = seeds + (settings - 1) * plan.tuning_seeds
        lengths = [tried[0].run.length for tried in plan.distinct_arms.values()]
        self._runs = len(lengths) * (full + seeds * len(plan.titrate))
        self._left = float(sum(full * length + seeds * sum(plan.titrate) for length in lengths))
        self._met: set[str] = set()
        self._trained, self._start = 0.0, time.monotonic()
        columns = BarColumn(), TaskProgressColumn(), "{task.description}"
        hidden = not console.is_terminal
        self._bar = Progress(*columns, console=console, transient=True, disable=hidden)
        self._row = self._bar.add_task("", total=1)

    def say(self, line: str) -> None:
        self._console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)

    @contextmanager
    def showing(self) -> Iterator[None]:
        plan, placement = self._plan, self._plan.placement
        names = ", ".join(plan.distinct_arms)
        where = "on Slurm" if placement.slurm else f"{placement.jobs} at a time"
        many = f"{self._runs:,} runs, {where}, of the arms {names}."
        self.say(many if self._runs > 1 else f"1 run, of the arm {names}.")
        cores = min(self._runs, (os.cpu_count() or 1) // placement.threads)
        if placement.jobs == 1 and cores > 1 and not (placement.gpus or placement.slurm):
            self.say(f"On a CPU, --jobs {cores} would train {cores} of them at once.")
        for note in plan.notes:
            self.say(note)
        with self._bar, _each_warning_once():
            yield

    def found(self, stage: str, stored: list[Task], total: int) -> None:
        """Note the tasks whose runs need no training."""
        new = [task for task in stored if task.run.key not in self._met]
        self._met.update(task.run.key for task in new)
        self._left -= sum(task.run.length for task in new)
        if new:
            self.say(f"{stage}: {len(new)} of {total} are stored")

    def _time_left(self, extra: float = 0) -> str:
        pace = (time.monotonic() - self._start) / (self._trained + extra)
        return f"{_duration(pace * (self._left - extra))} left"

    def advance(self, task: Task, share: float) -> None:
        if extra := share * task.run.length:
            done = (self._trained + extra) / max(self._trained + self._left, extra)
            self._bar.update(self._row, completed=done, description=self._time_left(extra))

    def finished(self, heading: str, task: Task, finished: FinishedRun) -> None:
        first = not self._trained
        note = ", diverged" if finished.diverged else ""
        if task.run.key in self._met:
            self.say(f"{heading}: {task.label}{note}")
            return
        self._met.add(task.run.key)
        self._trained += task.run.length
        self._left -= task.run.length
        self._bar.update(self._row, completed=self._trained / (self._trained + max(self._left, 0)))
        # Until every job has finished a run, the time so far says little.
        warm = self._trained >= task.run.length * max(self._plan.placement.jobs, 1)
        self.say(f"{heading}: {task.label}{note}" + (f" ({self._time_left()})" if warm else ""))
        if first:
            seconds = finished.seconds * (1 + self._left / task.run.length)
            jobs = min(self._plan.placement.jobs, self._runs)
            whole = _duration(seconds / jobs) if jobs else f"{_duration(seconds)} of job time"
            size = decimal(task.folder.size() * self._runs)
            self.say(f"At that rate the whole takes about {whole}, and {size} on disk.")
