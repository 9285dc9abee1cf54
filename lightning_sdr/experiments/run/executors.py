"""Getting tasks done: in one process for each device, or on Slurm."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, nullcontext
from functools import partial
from queue import SimpleQueue
from typing import Any

from joblib.externals import loky
from typing_extensions import override

from lightning_sdr._output import WriteError
from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.records import FinishedRun
from lightning_sdr.experiments.run.slurm import JobLostError, SlurmExecutor
from lightning_sdr.experiments.run.tasks import Task, perform
from lightning_sdr.recipes.errors import is_bad_input

_IDLE_SECONDS = 60  # After that a worker ends, so none outlives a killed parent for long.


def _start_worker(start_method: str) -> None:
    # loky makes itself the way to start processes, and a DataLoader's workers cannot start so.
    multiprocessing.set_start_method(start_method, force=True)


class ProcessExecutor(ThreadPoolExecutor):
    """One process for each job, which keeps its GPU and gets it as the argument `gpu`.

    The processes are loky's, which take lambdas and need no main guard in the user's script.
    """

    def __init__(self, jobs: int, gpus: Sequence[int], threads: int) -> None:
        super().__init__(jobs)
        method = multiprocessing.get_start_method(allow_none=True)
        method = method or multiprocessing.get_all_start_methods()[0]
        limits = {"OMP_NUM_THREADS": str(threads)}
        self._pools = [
            loky.ProcessPoolExecutor(
                1, timeout=_IDLE_SECONDS, initializer=_start_worker, initargs=(method,), env=limits
            )
            for _ in range(jobs)
        ]
        self._free: SimpleQueue[tuple[Executor, int | None]] = SimpleQueue()
        for index, pool in enumerate(self._pools):
            self._free.put((pool, gpus[index % len(gpus)] if gpus else None))

    def _on_free_process(self, call: Callable[..., Any]) -> Any:
        pool, gpu = self._free.get()
        try:
            return pool.submit(call, gpu=gpu).result()
        finally:
            self._free.put((pool, gpu))

    @override
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._on_free_process, partial(fn, *args, **kwargs))

    @override
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=cancel_futures)
        for pool in self._pools:
            pool.shutdown(wait=wait, kill_workers=cancel_futures)


def _perform_elsewhere(task: Task, gpu: int | None = None) -> FinishedRun | Exception:
    try:
        return perform(task, gpu)
    except Exception as error:
        if not (is_bad_input(error) or isinstance(error, WriteError)):
            raise
        return error  # Raised, it would come back wrapped in a traceback.


@contextmanager
def executor_for(settings: Settings) -> Iterator[Executor | None]:
    """Yield None for one job here, so that Ctrl-C, a debugger and tracebacks work as in a fit."""
    executor: Executor
    if settings.slurm:
        executor = SlurmExecutor(settings.output / "slurm", dict(settings.slurm), settings.jobs)
    elif settings.jobs > 1:
        executor = ProcessExecutor(settings.jobs, settings.gpus, settings.threads)
    else:
        yield None
        return
    try:
        yield executor
    except BaseException:
        executor.shutdown(cancel_futures=True)
        raise
    executor.shutdown()


def spread(tasks: Sequence[Task], executor: Executor) -> Iterator[tuple[Task, FinishedRun]]:
    """Yield the tasks as they finish. One that is killed does not stop the others."""
    with executor.array() if isinstance(executor, SlurmExecutor) else nullcontext():
        futures = {executor.submit(_perform_elsewhere, task): task for task in tasks}
    lost = []
    for future in as_completed(futures):
        try:
            finished = future.result()
        except (JobLostError, BrokenExecutor) as error:
            cause = error if isinstance(error, JobLostError) else "its process was killed"
            lost.append(f"{futures[future].label}: {cause}")
            continue
        if isinstance(finished, Exception):
            raise finished
        yield futures[future], finished
    if lost:
        raise ChildProcessError(
            f"{len(lost)} of {len(tasks)} runs did not finish ({lost[0]}); a resume continues them."
        )
