import pytest

from examples.compare_own_model import main


@pytest.mark.slow
def test_the_example_gives_each_method_a_verdict_and_a_report():
    done = main(epochs=2, seeds=2)
    assert list(done.verdicts) == ["dropout", "evolutional-dropout", "sdr"]
    # Predicting zero, as the untrained network nearly does, scores about 2.9.
    assert all(arm["mean"] < 1 for arm in done.results["measures"][0]["arms"].values())
    assert "Test mse" in (done.directory / "report.html").read_text(encoding="utf-8")
