"""What tests of every package share."""

import os
import socket
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch import callbacks as lightning_callbacks
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_sdr._versions import is_older

FIXTURES = Path(__file__).parent / "fixtures"
WEIGHTS_ONLY = {} if is_older("lightning", "2.6") else {"weights_only": True}
ACCELERATORS = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "mps")]
on_accelerators = pytest.mark.parametrize("device", ACCELERATORS)


def needs(package, release):
    return pytest.mark.skipif(is_older(package, release), reason=f"needs {package} {release}")


def averaging_callback(name):
    """Return one of Lightning's weight-averaging classes, or skip the test."""
    if is_older("lightning", "2.6"):
        pytest.skip("needs lightning 2.6")
    return getattr(lightning_callbacks, name)


def quiet_trainer(*callbacks, trainer_class=Trainer, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": any("Checkpoint" in type(c).__name__ for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return trainer_class(callbacks=list(callbacks), **defaults | options)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def snapshot(tensors):
    return {name: tensor.detach().clone() for name, tensor in dict(tensors).items()}


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


class Operations(TorchDispatchMode):
    """Lists what would launch a kernel, and what would make the host wait for a device.

    Meta tensors take an accelerator's path through the code. Most waits raise on them.
    """

    _WAITING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)

    def __init__(self):
        super().__init__()
        self.launched, self.waits, self.results = [], [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        tensors = [t for t in (*args, result) if torch.is_tensor(t)]
        crosses = name in ("_to_copy", "copy_") and len({t.device for t in tensors}) > 1
        reads = name != "index" and any(tag in function.tags for tag in self._WAITING)
        if crosses or reads:
            self.waits.append(name)
        if not function.is_view and "empty" not in name:
            self.launched.append(name)
        if torch.is_tensor(result):
            self.results.append(result)
        return result


@contextmanager
def cuda_must_not_synchronise():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def run_two_processes(module, *arguments):
    """Run `module` as two ranks on loopback, and return what each saved as rank<N>.pt."""
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = [sys.executable, "-m", module, *arguments]
    processes = [subprocess.Popen(command, env=shared | {"LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(f"rank{rank}.pt", weights_only=True) for rank in "01"]
