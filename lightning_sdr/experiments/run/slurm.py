"""Slurm, through submitit, as a `concurrent.futures.Executor`."""

import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.stored import Json

_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize allows no more.
_MOST_TIMEOUTS = 100
_SECONDS_FOR_A_SIGNAL = 2.0
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_BETWEEN_QUERIES = 10.0


class JobLostError(Exception):
    """A job left the queue with no result."""


@dataclass(frozen=True)
class _Job:
    """The call is pickled apart, since it can be loaded only once the user's code is importable."""

    call: bytes
    path: list[str]
    folder: Path

    def __call__(self) -> Any:
        sys.path[:0] = self.path
        signalled = threading.Event()

        def stop(*_: object) -> None:
            signalled.set()
            raise SystemExit(128 + signal.SIGTERM)

        # Slurm signals a loader's workers too. They must not answer submitit's warning of a
        # timeout, and their death is no result: Slurm may be about to start this job again.
        os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGUSR2, signal.SIG_IGN))
        signal.signal(signal.SIGTERM, stop)
        try:
            with chdir(self.folder):
                return pickle.loads(self.call)()
        except Exception:
            if signalled.wait(_SECONDS_FOR_A_SIGNAL):
                stop()
            raise

    def checkpoint(self) -> Any:
        """submitit asks for this on a timeout or a pre-emption. The run's folder has the rest."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _queued() -> set[str] | None:
    """Return the user's jobs, or None if Slurm does not answer. `sacct` needs accounting."""
    command = ["squeue", "--noheader", "--array", f"--user={os.getuid()}", "--format=%i"]
    answer = subprocess.run(command, capture_output=True, text=True)
    return None if answer.returncode else set(answer.stdout.split())


class SlurmExecutor(Executor):
    """What is submitted inside `array()` becomes one job array. Logs go to `folder`."""

    def __init__(self, folder: Path, parameters: Json, jobs: int) -> None:
        import submitit  # An extra.

        self._slurm = submitit.SlurmExecutor(folder, max_num_timeout=_MOST_TIMEOUTS)
        limit = {"array_parallelism": jobs} if jobs else {}
        try:
            self._slurm.update_parameters(**limit | parameters)
        except ValueError as error:
            listed = re.sub(r" \(default: .*\)", "", str(error)).replace("\n  - ", " ")
            raise RefusalError(f"slurm: {'. '.join(listed.splitlines())}.") from None
        self._gathered: list[tuple[_Job, Future[Any]]] | None = None
        self._running: dict[Future[Any], Any] = {}
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @contextmanager
    def array(self) -> Iterator[None]:
        gathered: list[tuple[_Job, Future[Any]]] = []
        self._gathered = gathered
        try:
            yield
        finally:
            self._gathered = None
        for start in range(0, len(gathered), _ARRAY_SIZE):
            self._send(gathered[start : start + _ARRAY_SIZE])

    @override
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        import cloudpickle  # type: ignore[import-untyped]  # It comes with submitit.

        job = _Job(cloudpickle.dumps(partial(fn, *args, **kwargs)), list(sys.path), Path.cwd())
        future: Future[Any] = Future()
        if self._gathered is None:
            self._send([(job, future)])
        else:
            self._gathered.append((job, future))
        return future

    def _send(self, calls: list[tuple[_Job, Future[Any]]]) -> None:
        from submitit.core.utils import FailedJobError

        try:
            jobs = self._slurm.submit_array([job for job, _ in calls])
        except FailedJobError as error:
            raise RefusalError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from None
        self._running.update(zip((future for _, future in calls), jobs, strict=True))

    def _watch(self) -> None:
        asked = time.monotonic()
        absent: set[str] = set()
        while not self._stopping.wait(_SECONDS_BETWEEN_LOOKS):
            running = dict(self._running)
            lost: set[str] = set()
            if running and time.monotonic() - asked >= _SECONDS_BETWEEN_QUERIES:
                asked, queued = time.monotonic(), _queued()
                # Twice in a row, since a shared disk may show the result late.
                now = set() if queued is None else {j.job_id for j in running.values()} - queued
                lost, absent = absent & now, now
            for future, job in running.items():
                if job.paths.result_pickle.exists() or job.job_id in lost:
                    del self._running[future]
                    self._settle(future, job)

    @staticmethod
    def _settle(future: Future[Any], job: Any) -> None:
        try:
            if not job.paths.result_pickle.exists():
                raise JobLostError(
                    f"job {job.job_id} was cancelled or killed, see {job.paths.stderr}"
                )
            future.set_result(job.result())
        except Exception as error:
            future.set_exception(error)
        job.paths.submitted_pickle.unlink(missing_ok=True)  # It may hold a whole data set.

    @override
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        while wait and not cancel_futures and self._running:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        self._stopping.set()
        self._watcher.join()
        if cancel_futures and (ids := [job.job_id for job in self._running.values()]):
            subprocess.run(["scancel", *ids], capture_output=True)
