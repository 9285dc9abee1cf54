"""Ways of writing a module or its data that a plain fit allows, and so `compare` must."""

import sys
from types import ModuleType

import pytest
from torch import nn

from lightning_sdr.experiments.perturbations import round_weights
from lightning_sdr.experiments.runs import users_code
from tests.experiments import own_code


def means_on_test_data(done):
    measures = [m for m in done.results["measures"] if (m["split"], m["metric"]) == ("test", "mse")]
    return [measure["arms"]["none"]["mean"] for measure in measures]


@pytest.mark.parametrize("every_stage", [False, True])
def test_scoring_sees_the_split_that_training_made(regress, events, every_stage):
    regress({"data": own_code.SplitAtRandom}, {"data.every_stage": every_stage})
    trained_on, *scored_on = (split for _, split in events("split"))
    assert scored_on
    assert all(split == trained_on for split in scored_on)


def test_a_frozen_batch_norm_is_not_measured_again(regress):
    as_trained, *others = means_on_test_data(regress({"model": own_code.FrozenNorm}, bits=[16]))
    assert others == pytest.approx([as_trained] * 2, rel=1e-3)


def test_a_model_that_trips_over_its_nan_has_diverged(regress):
    done = regress({"model": own_code.Likelihood}, arms={"none": [], "wild": {"model.lr": 1e30}})
    assert done.verdicts["wild"].startswith("diverged")


def test_loggers_and_progress_bars_change_nothing(regress):
    callbacks = ["LearningRateMonitor", "RichProgressBar", "ModelSummary"]
    logging = regress({"model": own_code.Logging, "trainer.callbacks": callbacks})
    assert means_on_test_data(logging) == means_on_test_data(regress())


def test_a_class_without_a_file_is_known_by_its_methods(monkeypatch):
    notebook = ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)

    def fingerprint(factor):
        exec(f"class Net:\n    def loss(self, x): return {factor} * x", vars(notebook))
        return users_code({"model": {"class_path": "notebook.Net"}})

    assert fingerprint(1) == fingerprint(1) != fingerprint(1000)


def test_rounding_a_model_without_a_matrix_is_refused():
    with pytest.raises(ValueError, match="LayerNorm has none"):
        round_weights(nn.LayerNorm(3), 4)
