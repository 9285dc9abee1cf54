"""Getting tasks done: in this process, in one process for each device, or on Slurm."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, as_completed
from contextlib import nullcontext
from functools import partial
from typing import Self

from lightning_sdr._errors import RefusalError
from lightning_sdr._output import WriteError
from lightning_sdr.experiments.records import FinishedRun, Placement
from lightning_sdr.experiments.run.processes import ProcessExecutor
from lightning_sdr.experiments.run.slurm import JobLostError, SlurmExecutor
from lightning_sdr.experiments.run.tasks import Task, perform


def _perform_elsewhere(task: Task, gpu: int | None = None) -> FinishedRun | Exception:
    try:
        return perform(task, gpu)
    except (RefusalError, WriteError) as error:
        return error  # Raised, it would come back wrapped in a traceback.


class Workers:
    """Hands tasks to the executor that `placement` asks for, and stops it on the way out."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._executor: Executor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._executor:
            self._executor.shutdown(cancel_futures=kind is not None)

    def _start(self) -> Executor:
        placement = self._placement
        if placement.slurm is not None:
            return SlurmExecutor(placement.output / "slurm", placement.slurm, placement.jobs)
        return ProcessExecutor(placement.jobs, placement.gpus, placement.threads)

    def finish(
        self, tasks: Sequence[Task], progress: Callable[[Task, float], None]
    ) -> Iterator[tuple[Task, FinishedRun]]:
        placement = self._placement
        if not tasks or (placement.jobs == 1 and placement.slurm is None):
            # No future here: Ctrl-C, a debugger and the user's tracebacks then work as in a fit.
            gpu = next(iter(placement.gpus), None)
            for task in tasks:
                yield task, perform(task, gpu, partial(progress, task))
            return
        self._executor = executor = self._executor or self._start()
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
                f"{len(lost)} of {len(tasks)} runs did not finish ({lost[0]}); the same command "
                "continues them."
            )
