"""Getting tasks done elsewhere: in one process for each device, or on Slurm."""

import multiprocessing
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, as_completed, wait
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from joblib.externals import loky

from lightning_sdr._output import WriteError
from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.records import FinishedRun
from lightning_sdr.experiments.run.slurm import JobLostError, SlurmExecutor
from lightning_sdr.experiments.run.tasks import Task, perform
from lightning_sdr.recipes.errors import is_bad_input

_IDLE_SECONDS = 60  # After that a worker ends, so none outlives a killed parent for long.
# Each call's place, and what it returned or a `JobLostError`, in the order in which they end.
Outcomes = Generator[tuple[int, Any], None, None]


def _new_process(threads: int) -> Any:
    """loky's processes take lambdas, and need no main guard in the user's script."""
    method = multiprocessing.get_start_method(allow_none=True)
    return loky.ProcessPoolExecutor(
        1,
        timeout=_IDLE_SECONDS,
        # loky makes itself the way to start processes, and a DataLoader's workers cannot start so.
        initializer=_start_children_by,
        initargs=(method or multiprocessing.get_all_start_methods()[0],),
        env={"OMP_NUM_THREADS": str(threads)},
    )


def _start_children_by(method: str) -> None:
    multiprocessing.set_start_method(method, force=True)


def in_processes(calls: Sequence[Callable[..., Any]], settings: Settings) -> Outcomes:
    """Each process keeps one GPU, which its calls get as the argument `gpu`."""
    processes = [_new_process(settings.threads) for _ in calls[: settings.jobs]]
    gpus, waiting = settings.gpus, enumerate(calls)
    running: dict[Future[Any], tuple[int, int]] = {}

    def start_next(slot: int) -> None:
        for index, call in islice(waiting, 1):
            gpu = gpus[slot % len(gpus)] if gpus else None
            running[processes[slot].submit(call, gpu=gpu)] = slot, index

    try:
        for slot in range(len(processes)):
            start_next(slot)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                slot, index = running.pop(future)
                if isinstance(future.exception(), BrokenExecutor):
                    processes[slot] = _new_process(settings.threads)
                    yield index, JobLostError("its process was killed")
                else:
                    yield index, future.result()
                start_next(slot)
    finally:
        for process in processes:
            process.shutdown(kill_workers=bool(running))


def on_slurm(calls: Sequence[Callable[[], Any]], settings: Settings) -> Outcomes:
    slurm = SlurmExecutor(settings.output / "slurm", dict(settings.slurm), settings.jobs)
    try:
        with slurm.array():
            places = {slurm.submit(call): index for index, call in enumerate(calls)}
        for future in as_completed(places):
            error = future.exception()
            yield places[future], error if isinstance(error, JobLostError) else future.result()
    finally:
        slurm.shutdown(cancel_futures=True)


def _perform_elsewhere(task: Task, gpu: int | None = None) -> FinishedRun | Exception:
    try:
        return perform(task, gpu)
    except Exception as error:
        if not (is_bad_input(error) or isinstance(error, WriteError)):
            raise
        return error  # Raised, it would come back wrapped in a traceback.


def spread(
    tasks: Sequence[Task], settings: Settings
) -> Generator[tuple[Task, FinishedRun], None, None]:
    """Yield the tasks as they finish. One that is killed does not stop the others."""
    calls, lost = [partial(_perform_elsewhere, task) for task in tasks], []
    with closing((on_slurm if settings.slurm else in_processes)(calls, settings)) as outcomes:
        for index, outcome in outcomes:
            if isinstance(outcome, JobLostError):
                lost.append(f"{tasks[index].label}: {outcome}")
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                yield tasks[index], outcome
    if lost:
        raise ChildProcessError(f"{len(lost)} of {len(tasks)} runs did not finish ({lost[0]}).")
