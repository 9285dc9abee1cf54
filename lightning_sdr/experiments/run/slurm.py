"""Slurm, through submitit, as a `concurrent.futures.Executor`."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.stored import Json

_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize allows no more.
_MOST_TIMEOUTS = 100
_SECONDS_FOR_A_SIGNAL = 2.0
_SECONDS_FOR_AN_ANSWER = 30.0
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_BETWEEN_QUERIES = 10.0


class JobLostError(Exception):
    """A job was killed, or left the queue with no result."""


@dataclass(frozen=True)
class _Job:
    """The call is pickled apart, since it can be loaded only once the user's code is importable."""

    call: bytes
    path: list[str]
    folder: Path

    def __call__(self) -> Any:
        from submitit import JobEnvironment

        sys.path[:0] = self.path
        signalled, warning = threading.Event(), signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
        requeue: Any = signal.getsignal(warning)

        def stop(*_: object) -> None:
            signalled.set()
            raise SystemExit(128 + signal.SIGTERM)

        def on_time_limit(*arguments: object) -> None:
            try:
                requeue(*arguments)
            finally:  # A job that may not be queued again is lost, and has not failed.
                stop()

        # Slurm signals a loader's workers too. They must not answer its warning of a timeout, and
        # their death is no result: Slurm may be about to start this job again.
        os.register_at_fork(after_in_child=partial(signal.signal, warning, signal.SIG_IGN))
        signal.signal(warning, on_time_limit)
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


def _ask(*command: str) -> str | None:
    """Run a command without the user's filters, and return None if Slurm does not answer."""
    filters = f"{command[0].upper()}_"
    plain = {name: value for name, value in os.environ.items() if not name.startswith(filters)}
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, env=plain, capture_output=True, check=True, timeout=_SECONDS_FOR_AN_ANSWER
        ).stdout.decode(errors="replace")
    return None


def _absent(ids: set[str]) -> set[str]:
    """Return those that are known to have left the queue. `sacct` would need accounting."""
    listed = _ask(
        "squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}", "--format=%i"
    )
    return set() if listed is None else ids - set(listed.split())


def _has_result(job: Any) -> bool:
    return os.path.exists(job.paths.result_pickle)  # noqa: PTH110 (no fault of a disk is raised)


class SlurmExecutor(Executor):
    """What is submitted inside `array()` becomes one job array. Logs go to `folder`."""

    def __init__(self, folder: Path, parameters: Json, jobs: int) -> None:
        import submitit  # An extra.

        self._slurm = submitit.SlurmExecutor(folder, max_num_timeout=_MOST_TIMEOUTS)
        limits = filter(None, (jobs, parameters.get("array_parallelism")))
        self._limit = min(limits, default=None)
        self._dependency = parameters.get("dependency")
        try:
            self._slurm.update_parameters(**parameters)
        except ValueError as error:
            raise RefusalError(f"slurm: {' '.join(str(error).split())}") from None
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
        job = _Job(cloudpickle.dumps(partial(fn, *args, **kwargs)), list(sys.path), Path.cwd())
        future: Future[Any] = Future()
        if self._gathered is None:
            self._send([(job, future)])
        else:
            self._gathered.append((job, future))
        return future

    def _send(self, calls: list[tuple[_Job, Future[Any]]]) -> None:
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        if self._limit:
            # Slurm limits each array by itself, so each waits for those before it.
            arrays = sorted({job.job_id.partition("_")[0] for job in dict(self._running).values()})
            earlier = f"afterany:{':'.join(arrays)}" if arrays else ""
            dependency = ",".join(filter(None, (self._dependency, earlier))) or None
            self._slurm.update_parameters(array_parallelism=self._limit, dependency=dependency)
        try:
            jobs = self._slurm.submit_array([job for job, _ in calls])
        except (FailedJobError, FailedSubmissionError, OSError) as error:
            raise RefusalError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from None
        self._running.update(zip((future for _, future in calls), jobs, strict=True))

    def _watch(self) -> None:
        asked = time.monotonic()
        absent: set[str] = set()
        while not self._stopping.wait(_SECONDS_BETWEEN_LOOKS):
            running = dict(self._running)
            lost: set[str] = set()
            if running and time.monotonic() - asked >= _SECONDS_BETWEEN_QUERIES:
                asked, now = time.monotonic(), _absent({job.job_id for job in running.values()})
                # Twice in a row, since a shared disk may show the result late.
                lost, absent = absent & now, now
            for future, job in running.items():
                if _has_result(job) or job.job_id in lost:
                    del self._running[future]
                    self._settle(future, job)

    @staticmethod
    def _settle(future: Future[Any], job: Any) -> None:
        try:
            if not _has_result(job):
                raise JobLostError(
                    f"job {job.job_id} was cancelled or killed, see {job.paths.stderr}"
                )
            future.set_result(job.result())
        except Exception as error:
            future.set_exception(error)
        # The first may hold a whole data set, and a later job may get the same number.
        for path in (job.paths.submitted_pickle, job.paths.result_pickle):
            with suppress(OSError):
                path.unlink()

    @override
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        while wait and not cancel_futures and self._running:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        self._stopping.set()
        self._watcher.join()
        if cancel_futures and (ids := [job.job_id for job in self._running.values()]):
            _ask("scancel", *ids)
