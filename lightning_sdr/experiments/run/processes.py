"""Local processes, one for each GPU, as a `concurrent.futures.Executor`."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

from joblib.externals import loky
from typing_extensions import override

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
