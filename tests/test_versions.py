import pickle

import pytest
import torch

from lightning_sdr import Rounding, _versions, to_torchao
from lightning_sdr.recipes.checkpoints import safe_loading
from tests.callbacks.sdr_support import Probe, fit, loader
from tests.helpers import quiet_trainer


@pytest.mark.parametrize(
    ("installed", "older"),
    [("2.5.1+cu124", True), ("2.6.0.dev20241001", False), ("2.6", False), ("2.10.0", False)],
)
def test_releases_are_compared_as_numbers(installed, older, monkeypatch):
    monkeypatch.setattr(_versions, "version", lambda _: installed)
    assert _versions.is_older("torch", "2.6") == older


def test_a_feature_names_the_release_that_it_needs(monkeypatch):
    monkeypatch.setattr(_versions, "version", lambda _: "2.5.0")
    with pytest.raises(ImportError, match=r"to_torchao needs torch 2\.6 or newer, got 2\.5\.0"):
        to_torchao(torch.nn.Linear(4, 4), Rounding(4))


def test_every_release_refuses_to_resume_from_pickled_objects():
    fit(Probe(), max_epochs=1).save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt", weights_only=True)
    torch.save(checkpoint | {"extra": Rounding(4)}, "object.ckpt")
    trainer = quiet_trainer(limit_val_batches=0)
    with pytest.raises(pickle.UnpicklingError):
        trainer.fit(Probe(), loader(), ckpt_path="object.ckpt", **safe_loading(trainer))
