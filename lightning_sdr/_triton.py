"""When fused Triton kernels may stand in for their plain form.

A module that defines kernels imports `triton`, so import it only inside a check or a launch:

    if KERNELS.usable(x.device):
        with KERNELS.launching(x.device):
            from package import kernels

            return kernels.double(x)
    return 2 * x
"""

import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch
from packaging.version import Version

from lightning_sdr._seeding import seeded_global_generator

SWITCH = "LIGHTNING_SDR_KERNELS"
_LOWEST_TRITON = "3.4"

_reported: set[str] = set()


class Kernels:
    """A family of kernels, which is trusted on a device once it has passed its check there.

    Args:
        name: What the kernels do, for the warning.
        check: Runs them on a small input on the given device, and raises unless they agree with
            the plain form. Meanwhile `usable` is false, and the global generators are borrowed.
    """

    def __init__(self, name: str, check: Callable[[torch.device], object]) -> None:
        self._name = name
        self._check = check
        self._trusted: dict[torch.device, bool] = {}

    def usable(self, device: torch.device) -> bool:
        """Say whether to launch on a tensor's device. The first call for it runs the check."""
        # The compiler fuses the plain form by itself.
        if torch.compiler.is_compiling() or not wanted(device):
            return False
        if device not in self._trusted:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return False  # The check waits for the device, which a capture forbids.
            self._trusted[device] = False
            try:
                # A new thread is outside the caller's autocast, checkpointing and dispatch modes.
                with ThreadPoolExecutor(1) as thread, self.launching(device):
                    thread.submit(self._run_check, device).result()
                    self._trusted[device] = True
            except BaseException:  # Running out of memory, or an interrupt, is no verdict.
                del self._trusted[device]
                raise
        return self._trusted[device]

    @contextmanager
    def launching(self, device: torch.device) -> Iterator[None]:
        """Make `device` current, as Triton needs. A failure ends the block, and the kernels' use.

        Triton compiles anew for each dtype and alignment, so a launch can fail after the check.
        """
        try:
            with torch.cuda.device(device.index if device.type == "cuda" else -1):
                yield
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            if device.type == "cuda":
                # An error that has broken the device, whoever caused it, is raised again here.
                torch.cuda.synchronize(device)
            self._trusted[device] = False
            self._report(error)

    def _run_check(self, device: torch.device) -> None:
        import triton

        # Older releases cannot compile some of the kernels, and miscompile others.
        if Version(triton.__version__).release < Version(_LOWEST_TRITON).release:
            raise ImportError(f"they need Triton {_LOWEST_TRITON}, got {triton.__version__}")
        with ExitStack() as stack:
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
                if mode := torch.cuda.get_sync_debug_mode():
                    stack.callback(torch.cuda.set_sync_debug_mode, mode)
                    torch.cuda.set_sync_debug_mode(0)
            stack.enter_context(seeded_global_generator(0, device))
            self._check(device)

    def _report(self, error: Exception) -> None:
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
        if reason not in _reported:
            _reported.add(reason)
            warnings.warn(
                f"The fused kernels for {self._name} cannot be used ({reason}). Training goes on "
                f"in plain PyTorch, which is slower. {SWITCH}=0 chooses that without a warning.",
                stacklevel=1,
            )


def wanted(device: torch.device) -> bool:
    if device.type == "cuda" or (device.type == "cpu" and os.getenv("TRITON_INTERPRET") == "1"):
        return os.getenv(SWITCH) != "0"
    return False
