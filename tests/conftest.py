import os
import random
from importlib.util import find_spec

import pytest
import torch

# One thread keeps sums in one order, and parallel test workers out of each other's way.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Deterministic mode asks for it, and cuBLAS reads it only once.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


INTERPRETING = os.getenv("TRITON_INTERPRET") == "1"
DEVICE_MARKS = {
    "cuda": (torch.cuda.is_available, "needs a CUDA device"),
    "two_gpus": (lambda: torch.cuda.device_count() > 1, "needs two CUDA devices"),
    "mps": (torch.backends.mps.is_available, "needs an MPS device"),
    "interpreted": (lambda: INTERPRETING and find_spec("triton"), "run by `make test-kernels`"),
    "compiled_for_gpus": (lambda: not INTERPRETING and find_spec("triton"), "needs Triton"),
}


def pytest_addoption(parser):
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run the tests in a random order")


def pytest_collection_modifyitems(config, items):
    if (seed := config.getoption("shuffle")) is not None:
        random.Random(seed).shuffle(items)


def pytest_runtest_setup(item):
    for mark, (is_present, reason) in DEVICE_MARKS.items():
        if item.get_closest_marker(mark) and not is_present():
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run each test seeded, in its own folder, and undo the global state that Trainers set."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)
    torch.use_deterministic_algorithms(False)
