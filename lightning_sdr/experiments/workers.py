"""Running a comparison's tasks, in this process or in several, with progress."""

import gc
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from joblib import Parallel, delayed
from lightning.fabric.utilities.warnings import PossibleUserWarning
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from lightning_sdr.experiments.runs import Run, Store
from lightning_sdr.experiments.scoring import Probe, score
from lightning_sdr.experiments.training import Needs, train


@dataclass(frozen=True)
class Task:
    """Train a run unless it is stored, then take the scores that are not."""

    label: str
    run: Run
    probes: Sequence[Probe]


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide the banner and the advice that each of many Trainers would repeat."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.INFO, logging.root.manager.disable))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", ".*LeafSpec.*")
        yield


@contextmanager
def _free_slot(folder: Path, slots: int) -> Iterator[int]:
    """Hold a number below `slots` that no other worker holds."""
    for slot in range(slots):
        lock = FileLock(folder / f"{slot}.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            continue
        try:
            yield slot
        finally:
            lock.release()
        return
    raise RuntimeError(f"More than {slots} workers are running.")


@dataclass(frozen=True)
class _Worker:
    store: Store
    needs: Needs

    def perform(
        self, task: Task, slot: int = 0, advance: Callable[[float], None] | None = None
    ) -> Task:
        run, gpus = task.run, torch.cuda.device_count()
        on_gpu = gpus and run.config["trainer"].get("accelerator") in ("auto", "gpu", "cuda")
        devices = [slot % gpus] if on_gpu else 1
        self.store.folder(run).mkdir(parents=True, exist_ok=True)
        # Another comparison may be at the same run. The lock ends with its process.
        with FileLock(self.store.folder(run) / "lock"):
            if not self.store.finished(run):
                train(run, self.store, self.needs, devices, advance)
            score(run, self.store, task.probes, devices)
        gc.collect()  # A Trainer and its model refer to each other, so finished runs would pile up.
        return task

    def perform_elsewhere(self, task: Task, slots: Path, jobs: int, cwd: Path) -> Task:
        # joblib reuses its processes, which may have started in another folder.
        with chdir(cwd), quiet_lightning(), _free_slot(slots, jobs) as slot:
            return self.perform(task, slot)


class Workers:
    def __init__(self, store: Store, needs: Needs, jobs: int, console: Console) -> None:
        self._worker = _Worker(store, needs)
        self._store, self._jobs, self._console = store, jobs, console

    def perform(self, stage: str, tasks: Sequence[Task], later: float = 0) -> None:
        """Do what is left of `tasks`. The time left counts `later` more epochs or steps."""
        store = self._store
        unique = {task.run.key: task for task in tasks}.values()
        left = [t for t in unique if not all(p.path(t.run, store).exists() for p in t.probes)]
        left += [t for t in unique if not t.probes and not store.finished(t.run)]
        if len(left) < len(unique):
            self._console.print(f"{stage}: {len(unique) - len(left)} of {len(unique)} are stored")
        # Scoring alone is taken to cost about a hundredth of training.
        costs = {t.run.key: t.run.length[0] * (0.01 if store.finished(t.run) else 1) for t in left}
        total, done, start = sum(costs.values()), 0.0, time.monotonic()

        def time_left(completed: float) -> str:
            seconds = (time.monotonic() - start) * (total + later - completed) / completed
            return f"{timedelta(seconds=round(max(seconds, 0)))} left"

        columns = TextColumn(stage), BarColumn(), TaskProgressColumn(), "{task.description}"
        hidden = not self._console.is_terminal
        with Progress(*columns, console=self._console, transient=True, disable=hidden) as bar:
            row = bar.add_task("", total=total)

            def advance(task: Task, share: float) -> None:
                if completed := done + share * costs[task.run.key]:
                    bar.update(row, completed=completed, description=time_left(completed))

            for count, task in enumerate(self._finish(left, advance), 1):
                advance(task, 1)
                done += costs[task.run.key]
                note = ", diverged" if store.record(task.run)["diverged"] else ""
                line = f"{stage} {count}/{len(left)}: {task.label}{note} ({time_left(done)})"
                self._console.print(line, markup=False, highlight=False, soft_wrap=True)

    def _finish(self, tasks: list[Task], advance: Callable[[Task, float], None]) -> Iterator[Task]:
        if self._jobs == 1 or len(tasks) < 2:
            for task in tasks:
                yield self._worker.perform(task, advance=partial(advance, task))
            return
        with tempfile.TemporaryDirectory() as slots:
            perform = delayed(self._worker.perform_elsewhere)
            parallel = Parallel(self._jobs, batch_size=1, return_as="generator_unordered")
            yield from parallel(
                perform(task, Path(slots), self._jobs, Path.cwd()) for task in tasks
            )
