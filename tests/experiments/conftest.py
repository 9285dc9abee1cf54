import pytest

from lightning_sdr.experiments import compare, report
from tests.experiments import own_code

TASK = {
    "model": own_code.Regressor,
    "data": own_code.Sums,
    "trainer.max_epochs": 3,
    "trainer.accelerator": "cpu",
}


@pytest.fixture
def events():
    """Return a function that gives the (module, detail) of each event of a kind so far."""
    own_code.EVENTS.clear()
    return lambda kind: [event[1:] for event in own_code.EVENTS if event[0] == kind]


@pytest.fixture
def regress(monkeypatch, events):
    """Compare on the user's regression task, without spending time on the report."""
    monkeypatch.setattr(report, "comparison_report", lambda results: "")

    def run(*changes, **options):
        defaults = {"metric": "mse", "seeds": 1, "arms": {"none": []}, "quiet": True}
        return compare([TASK, *changes], **defaults | options)

    return run
