"""Calls as Slurm job arrays, through submitit."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.options import Settings

_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize allows no more.
_MOST_TIMEOUTS = 100
_SECONDS_FOR_A_SIGNAL = 2.0
_SECONDS_FOR_AN_ANSWER = 30.0
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_BETWEEN_QUERIES = 10.0
# Each call's place and what it returned, in the order in which they end.
Outcomes = Generator[tuple[int, Any], None, None]


@dataclass(frozen=True)
class Lost:
    """The outcome of a call that was killed."""

    cause: str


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


def _submitted(calls: Sequence[Callable[[], Any]], settings: Settings) -> Iterator[Any]:
    """Send the calls as job arrays, and yield their jobs."""
    import submitit  # An extra.
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    slurm = submitit.SlurmExecutor(settings.output / "slurm", max_num_timeout=_MOST_TIMEOUTS)
    try:
        slurm.update_parameters(**settings.slurm)
    except ValueError as error:
        raise RefusalError(f"slurm: {' '.join(str(error).split())}") from None
    limit = min(filter(None, (settings.jobs, settings.slurm.get("array_parallelism"))), default=0)
    arrays: list[str] = []
    for start in range(0, len(calls), _ARRAY_SIZE):
        if limit:
            # Slurm limits each array by itself, so each waits for those before it.
            earlier = f"afterany:{':'.join(arrays)}" if arrays else ""
            dependency = ",".join(filter(None, (settings.slurm.get("dependency"), earlier)))
            slurm.update_parameters(array_parallelism=limit, dependency=dependency or None)
        pickled = map(cloudpickle.dumps, calls[start : start + _ARRAY_SIZE])
        try:
            jobs = slurm.submit_array([_Job(one, list(sys.path), Path.cwd()) for one in pickled])
        except (FailedJobError, FailedSubmissionError, OSError) as error:
            raise RefusalError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from None
        arrays.append(jobs[0].job_id.partition("_")[0])
        yield from jobs


def _outcome(job: Any) -> Any:
    try:
        if _has_result(job):
            return job.result()
        return Lost(f"job {job.job_id} was cancelled or killed, see {job.paths.stderr}")
    finally:
        # The first may hold a whole data set, and a later job may get the same number.
        for path in (job.paths.submitted_pickle, job.paths.result_pickle):
            with suppress(OSError):
                path.unlink()


def on_slurm(calls: Sequence[Callable[[], Any]], settings: Settings) -> Outcomes:
    """Jobs that are still queued or running when this is closed are cancelled."""
    running: dict[int, Any] = {}
    try:
        running.update(enumerate(_submitted(calls, settings)))
        asked = time.monotonic()
        absent: set[str] = set()
        while running:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            lost: set[str] = set()
            if time.monotonic() - asked >= _SECONDS_BETWEEN_QUERIES:
                asked, now = time.monotonic(), _absent({job.job_id for job in running.values()})
                # Twice in a row, since a shared disk may show the result late.
                lost, absent = absent & now, now
            for index, job in list(running.items()):
                if _has_result(job) or job.job_id in lost:
                    yield index, _outcome(running.pop(index))
    finally:
        if running:
            _ask("scancel", *(job.job_id for job in running.values()))
