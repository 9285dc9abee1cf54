"""The Python side of a step: how much code it crosses, and the host's time under the kernels."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_sdr
from benchmarks.harness import Row
from lightning_sdr import StochasticDeltaRule

_PACKAGE = Path(lightning_sdr.__file__).parent
_ORDINARY_BATCH = 12


class Idle(LightningModule):
    """Only its first layer runs, so that a step's time is the Trainer's and the callback's."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))

    def training_step(self, batch: Tensor) -> Tensor:
        return self.layers[0](batch).square().sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.layers[0].parameters(), 0.01)


def _fit(layers: int, batches: int, *callbacks: Callback) -> None:
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(
        accelerator="cpu", max_epochs=1, callbacks=[*callbacks], enable_checkpointing=False, **quiet
    )
    trainer.fit(Idle(layers), DataLoader(torch.ones(batches, 1, 4), batch_size=None))


def calls_in_a_step() -> set[tuple[str, str]]:
    """Return the file and name of each function of ours that a step of SDR on a CPU calls."""
    found: set[tuple[str, str]] = set()

    def note(frame: Any, event: str, _: object) -> None:
        code = frame.f_code
        is_named = event == "call" and not code.co_name.startswith("<")
        if is_named and (path := Path(code.co_filename)).is_relative_to(_PACKAGE):
            found.add((path.relative_to(_PACKAGE).as_posix(), code.co_qualname))

    class Switch(Callback):
        def on_train_batch_end(self, *arguments: Any) -> None:
            sys.setprofile(note if arguments[-1] == _ORDINARY_BATCH else None)

    _fit(1, 40, StochasticDeltaRule(), Switch())
    # A plain loop's noise, if one is alive in this process, hears of every optimiser's step.
    return {call for call in found if call[0] != "noise/weight_noise.py"}


class _Clock(Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.ends.append(time.perf_counter())


def _median_step(tensors: int, *callbacks: Callback) -> float:
    _fit(tensors // 2, 200, *callbacks, clock := _Clock())
    return torch.tensor(clock.ends, dtype=torch.float64).diff().median().item()


def _always(*_: Any, **__: Any) -> bool:
    return True


def _no_launch(*_: Any) -> Any:
    return _always


@contextmanager
def launches_stubbed_out() -> Iterator[None]:
    """Take the kernels' path on any device, and launch nothing."""
    from triton.runtime.jit import KernelInterface

    with (
        mock.patch("lightning_sdr.noise.kernels.wanted", return_value=True),
        mock.patch("lightning_sdr._triton.Kernels.usable", _always),
        mock.patch.object(KernelInterface, "__getitem__", _no_launch),
        # Without the kernels' checksums, the first steps would find a draw written back.
        mock.patch("lightning_sdr.noise.writers.written_back._is_copy", return_value=False),
    ):
        yield


def host_milliseconds(tensors: int) -> list[float]:
    """Return what SDR adds to a fused step in each of five rounds."""
    with launches_stubbed_out():
        added = [
            _median_step(tensors, StochasticDeltaRule()) - _median_step(tensors) for _ in range(5)
        ]
    return sorted(1e3 * seconds for seconds in added)


def run(device: torch.device) -> Iterator[Row]:
    functions = calls_in_a_step()
    counts = f"{len({file for file, _ in functions})}, {len(functions)}"
    yield Row("Files and functions in an ordinary step of SDR on a CPU", counts, "≤ 16, 65")
    for tensors in (100, 1000) if find_spec("triton") else ():
        low, _, middle, _, high = host_milliseconds(tensors)
        figure = f"{middle:.2f} ms ({low:.2f}–{high:.2f})"
        yield Row(f"The host's time for a fused step of {tensors} tensors", figure)
