"""Triton kernels without a GPU: run by Triton's interpreter, and compiled for real GPUs.

Triton chooses between the two when it is imported, so `make test-kernels` starts pytest twice:

    TRITON_INTERPRET=1 pytest -m interpreted
    pytest -m compiled_for_gpus

The interpreter truncates to bfloat16 where a GPU rounds, and runs one program at a time.
"""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest

from lightning_sdr._triton import SWITCH

KERNEL_DEVICES = [
    pytest.param("cpu", marks=pytest.mark.interpreted, id="interpreter"),
    pytest.param("cuda", marks=pytest.mark.cuda),
]
on_kernel_devices = pytest.mark.parametrize("device", KERNEL_DEVICES)
for_gpus = pytest.mark.parametrize(
    "capability",
    [pytest.param(n, marks=pytest.mark.compiled_for_gpus, id=f"sm_{n}") for n in (80, 90)],
)


def torch_form():
    """Return a context in which no kernel is used."""
    return mock.patch.dict(os.environ, {SWITCH: "0"})


@contextmanager
def launches():
    """Yield a list that gains the name of each kernel launched, interpreted or on a GPU."""
    from triton.runtime.jit import KernelInterface

    names, bind = [], KernelInterface.__getitem__

    def counted(kernel, grid):
        names.append(kernel.fn.__name__)
        return bind(kernel, grid)

    with mock.patch.object(KernelInterface, "__getitem__", counted):
        yield names


@contextmanager
def compiled_for(capability):
    """Yield a list that gains each kernel launched, compiled by `triton.compile` and not run.

    Launch with CPU or meta tensors. Triton specialises on the arguments as it would on that GPU
    (alignment, integers that are 1). Each result has `.name`, `.asm["ptx"]` and `.metadata`.
    """
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import JITFunction

    compiled, run = [], JITFunction.run
    gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
    )

    def only_compile(kernel, *arguments, warmup, **options):
        compiled.append(run(kernel, *arguments, warmup=True, **options))

    with (
        mock.patch.object(type(driver), "active", gpu),
        mock.patch.object(JITFunction, "run", only_compile),
    ):
        yield compiled
