"""`make test-gpu`: run the device tests and the GPU benchmarks, and print tables for the docs."""

import subprocess
import sys
import time
from collections import Counter, defaultdict

import pytest
import torch

MARKS = {"cuda": "One CUDA GPU", "two_gpus": "Two CUDA GPUs", "mps": "MPS"}
# The others compile a DenseNet, time a CPU or need more packages; `make bench` has them.
BENCHMARKS = {
    "cuda": ["dropout", "sdr", "sdr_step", "rounding", "densenet", "gpu_step"],
    "mps": ["dropout"],
}
OUTCOMES = ("passed", "failed", "skipped")


class Tally:
    """A pytest plugin that counts each device's tests by outcome."""

    def __init__(self):
        self._marks, self._outcomes = {}, {}

    def pytest_itemcollected(self, item):
        self._marks[item.nodeid] = {mark.name for mark in item.iter_markers()}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._outcomes[report.nodeid] = report.outcome

    def table(self):
        counts = defaultdict(Counter)
        for test, outcome in self._outcomes.items():
            for mark in self._marks[test]:
                counts[mark][outcome] += 1
        rows = [["Tests on", *map(str.capitalize, OUTCOMES)], ["---"] * (1 + len(OUTCOMES))]
        rows += [[name, *(counts[mark][o] for o in OUTCOMES)] for mark, name in MARKS.items()]
        return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def present_device():
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None


def main(arguments):
    device, start, tally = present_device(), time.monotonic(), Tally()
    if device is None:
        sys.exit(
            f"No GPU: torch {torch.__version__} finds neither a CUDA nor an MPS device, so nothing "
            "was tested or measured. `make test` and `make bench` run on a CPU."
        )
    tests = pytest.main(["-q", "-m", " or ".join(MARKS), *arguments], plugins=[tally])
    print(f"\n{tally.table()}\n", flush=True)
    command = [sys.executable, "-m", "benchmarks", "--device", device, *BENCHMARKS[device]]
    benchmarks = subprocess.run(command, check=False).returncode
    print(f"\nTests and benchmarks took {(time.monotonic() - start) / 60:.1f} minutes.")
    sys.exit(tests or benchmarks)


if __name__ == "__main__":
    main(sys.argv[1:])
