from pathlib import Path

import pytest

from lightning_sdr.experiments import compare
from lightning_sdr.experiments.report import page
from tests.experiments import own_code

TASK = {
    "model": own_code.Regressor,
    "data": own_code.Sums,
    "trainer.max_epochs": 3,
    "trainer.accelerator": "cpu",
}
# The folder of a test's first comparison.
FIRST = Path("comparisons", "sums-1")


@pytest.fixture
def events():
    """Return a function that gives the (module, detail) of each event of a kind so far."""
    own_code.EVENTS.clear()
    return lambda kind: [event[1:] for event in own_code.EVENTS if event[0] == kind]


@pytest.fixture
def no_page(monkeypatch):
    monkeypatch.setattr(page, "comparison_page", lambda results: "")


@pytest.fixture
def with_objects(no_page, events):
    """Compare on the same task, given as factories."""

    def run(**options):
        factories = {"model": lambda: own_code.Regressor(), "data": lambda: own_code.Sums()}
        trainer = {"max_epochs": 2, "accelerator": "cpu"} | options.pop("trainer", {})
        defaults = {
            "metric": "mse",
            "seeds": 1,
            "arms": {"as is": []},
            "quiet": True,
            "name": "sums",
        }
        return compare(trainer=trainer, **factories | defaults | options)

    return run


@pytest.fixture
def regress(no_page, events):
    """Compare on the user's regression task, without spending time on the report."""

    def run(*changes, **options):
        defaults = {
            "metric": "mse",
            "seeds": 1,
            "arms": {"none": []},
            "quiet": True,
            "name": "sums",
        }
        return compare([TASK, *changes], **defaults | options)

    return run


NOISY_ARMS = {"none": {"model.rate": 0.0}, "noisy": ["sdr"]}


def learned(done):
    return done.results["measures"], [arm["curves"] for arm in done.results["arms"]]
