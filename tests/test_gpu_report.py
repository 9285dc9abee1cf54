import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import gpu_report

SUITE = """
import pytest

@pytest.mark.cuda
@pytest.mark.parametrize("right", [True, True, False])
def test_one(right):
    assert right

@pytest.mark.mps
@pytest.mark.skip
def test_two():
    pass

def test_on_a_cpu():
    raise AssertionError
"""
WITH_A_PRETEND_GPU = """
from tests import gpu_report
gpu_report.present_device = lambda: "cpu"
gpu_report.BENCHMARKS["cpu"] = ["--help"]
gpu_report.main([])
"""


def test_without_a_gpu_it_fails_and_says_so(monkeypatch):
    monkeypatch.setattr(gpu_report, "present_device", lambda: None)
    with pytest.raises(SystemExit, match=r"No GPU.*nothing was tested"):
        gpu_report.main([])


@pytest.mark.slow
def test_a_failure_is_counted_and_the_benchmarks_still_run():
    Path("test_devices.py").write_text(SUITE)
    done = subprocess.run(
        [sys.executable, "-c", WITH_A_PRETEND_GPU],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "| One CUDA GPU | 2 | 1 | 0 |\n| Two CUDA GPUs | 0 | 0 | 0 |" in done.stdout
    assert "| MPS | 0 | 0 | 1 |\n\nusage: python -m benchmarks" in done.stdout
