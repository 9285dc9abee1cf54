"""Kernels are used only where they work, and their failure never stops a run."""

import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_sdr import _triton
from lightning_sdr._triton import Kernels
from tests.helpers import Operations
from tests.kernels import compiled_for, for_gpus, launches, on_kernel_devices, torch_form

CPU = torch.device("cpu")


@pytest.fixture
def wanted_on_a_cpu(monkeypatch):
    # The real one would choose its interpreter for good if it were first imported now.
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.4.0"))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(_triton, "_reported", set())


def test_other_devices_are_not_even_checked():
    checked = []
    kernels = Kernels("a test", checked.append)
    assert not any(kernels.usable(torch.device(name)) for name in ["cpu", "meta", "mps"])
    assert not checked


def test_the_check_runs_once_and_the_switch_and_the_compiler_come_first(wanted_on_a_cpu):
    inside = []
    kernels = Kernels("a test", lambda device: inside.append(kernels.usable(device)))
    with torch_form():
        assert not kernels.usable(CPU)
    assert not inside
    assert [kernels.usable(CPU), kernels.usable(CPU), inside] == [True, True, [False]]
    with torch_form():
        assert not kernels.usable(CPU)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        assert not kernels.usable(CPU)


def test_the_check_neither_sees_nor_changes_the_caller_s_state(wanted_on_a_cpu):
    products, state = [], torch.get_rng_state()
    kernels = Kernels("a test", lambda _: products.append(torch.rand(2, 2) @ torch.rand(2, 2)))
    with torch.autocast("cpu"), Operations() as operations:
        assert kernels.usable(CPU)
    assert products[0].dtype == torch.float32
    assert not operations.launched
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    "error", [ModuleNotFoundError("triton"), RuntimeError("no C compiler"), AssertionError("wrong")]
)
def test_a_failed_check_gives_one_warning_and_the_torch_form(error, wanted_on_a_cpu):
    def check(device):
        raise error

    families = [Kernels("a test", check), Kernels("another", check)]
    with pytest.warns(UserWarning, match=f"for a test .*{error}.*LIGHTNING_SDR_KERNELS=0") as said:
        assert not any(kernels.usable(CPU) for kernels in families * 2)
    assert len(said) == 1


def test_a_later_failure_ends_their_use_unless_memory_ran_out(wanted_on_a_cpu):
    kernels = Kernels("a test", lambda _: None)
    assert kernels.usable(CPU)
    with pytest.raises(torch.cuda.OutOfMemoryError), kernels.launching(CPU):
        raise torch.cuda.OutOfMemoryError
    assert kernels.usable(CPU)
    with pytest.warns(UserWarning, match="ptxas"), kernels.launching(CPU):
        raise RuntimeError("ptxas failed")
    assert not kernels.usable(CPU)


def doubled(x):
    from tests.toy_kernel import double

    result = torch.empty_like(x)
    double[(1,)](x, result, len(x))
    return result


@on_kernel_devices
def test_a_real_kernel_is_checked_and_counted(device):
    x = torch.arange(4.0, device=device)
    kernels = Kernels("a test", lambda _: torch.testing.assert_close(doubled(x), 2 * x))
    with launches() as names:
        assert kernels.usable(x.device)
    assert names == ["double"]


@for_gpus
def test_a_real_kernel_compiles(capability):
    with compiled_for(capability) as compiled:
        doubled(torch.ones(4))
    assert f".target sm_{capability}" in compiled[0].asm["ptx"]


@pytest.mark.slow
def test_the_package_trains_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None; import torch; from lightning_sdr import *;"
        "assert EvolutionalDropout()(torch.ones(8, 8)).eq(0).any()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[1])


def test_running_out_of_memory_in_the_check_is_raised_and_is_no_verdict(wanted_on_a_cpu):
    errors = [torch.cuda.OutOfMemoryError()]

    def check(device):
        if errors:
            raise errors.pop()

    kernels = Kernels("a test", check)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        kernels.usable(CPU)
    assert kernels.usable(CPU)


def test_an_error_that_has_broken_the_device_is_not_called_ours(monkeypatch):
    def synchronize(device):
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    launching = Kernels("a test", lambda _: None).launching(torch.device("cuda", 0))
    with pytest.raises(RuntimeError, match="device-side assert"), launching:
        raise RuntimeError("Triton Error [CUDA]")


def test_an_old_triton_is_named_and_compiles_nothing(wanted_on_a_cpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.3.1"))
    checked = []
    with pytest.warns(UserWarning, match=r"they need Triton 3\.4, got 3\.3\.1\)"):
        assert not Kernels("a test", checked.append).usable(CPU)
    assert not checked
