"""How a command ends when it cannot finish: with a line, and a status that says why."""

import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from lightning_sdr._output import WriteError, causes, writing_to
from lightning_sdr.recipes.errors import is_bad_input

DIVERGED = "training has diverged, so train again with a lower learning rate or less noise."
_FAILED, _BAD_INPUT = 1, 2
# As a shell reports a process that SIGINT, SIGPIPE or SIGTERM ended.
_INTERRUPTED, _PIPE_CLOSED, _TERMINATED = 130, 141, 143


class Terminated(SystemExit):
    def __init__(self) -> None:
        super().__init__(_TERMINATED)


def set_handler(number: int, handler: Any) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(number, handler)


def _terminate(*_: object) -> NoReturn:
    raise Terminated


@contextmanager
def reporting_failures() -> Iterator[None]:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A Windows code page has no σ.
    # Lightning leaves Ctrl-C ignored once it has been pressed.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        set_handler(signal.SIGTERM, _terminate)
        with _printing_notices(), writing_to(Path("the output")):
            try:
                yield
            finally:
                _flush_output()
    except BaseException as error:
        if (status := _report(error)) is None:
            raise
        raise SystemExit(status) from None
    finally:
        for number, handler in handlers.items():
            set_handler(number, handler)


def _flush_output() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        # Or Python would try again as it exits, and print that failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _report(error: BaseException) -> int | None:
    """Print the line for `error` and return its status, unless it is a bug or a chosen exit."""
    kinds = tuple(map(type, causes(error)))
    if Terminated in kinds:
        return _say("error: Terminated before the end.", _TERMINATED)
    if KeyboardInterrupt in kinds:
        return _say("Interrupted.", _INTERRUPTED)
    if BrokenPipeError in kinds[:2]:
        return _PIPE_CLOSED
    if isinstance(error, WriteError):
        return _say(f"error: {error}", _FAILED)
    if is_bad_input(error):
        return _say(" ".join(["error:", *str(error).splitlines()]), _BAD_INPUT)
    if is_out_of_memory(error):
        return _say("error: Out of memory; choose a smaller model, batch or image.", _BAD_INPUT)
    return None


def is_out_of_memory(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError):
        return isinstance(error, MemoryError)
    # Only now, so that the quick commands need not import Lightning.
    from lightning.pytorch.utilities.memory import is_cuda_out_of_memory, is_out_of_cpu_memory

    return is_cuda_out_of_memory(error) or is_out_of_cpu_memory(error)


def _say(line: str, status: int) -> int:
    print(line, file=sys.stderr)
    return status


class _Notices(logging.Handler):
    """Prints each once, though a comparison reads the data for every run."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._printed:
            self._printed.add(message)
            print("warning:", message, file=sys.stderr)


@contextmanager
def _printing_notices() -> Iterator[None]:
    logger, handler = logging.getLogger("lightning_sdr.data"), _Notices()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
