"""A checkpoint that was trained for rounding loads as it was validated."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_sdr import Rounding, WeightNoiseCallback, round_as_trained
from lightning_sdr.data import DigitsDataModule
from lightning_sdr.models import LitMLP
from tests.helpers import WEIGHTS_ONLY, assert_same, quiet_trainer, snapshot
from tests.noise.support import by_torchao
from tests.rules import UNSTEADY


def digits():
    return DigitsDataModule(train_size=100, val_fraction=0.02)


def floats(model):
    return {name: value.float() for name, value in snapshot(model.named_parameters()).items()}


def train(rule, *, weights_only=False, **options):
    """Save model.ckpt, and return the exact weights and those that validation ran at."""
    model, validated = LitMLP(hidden_sizes=[32]), {}
    model.network.register_forward_hook(
        lambda *_: None if model.training else validated.update(floats(model))
    )
    trainer = quiet_trainer(callback := WeightNoiseCallback(rule), max_epochs=1, **options)
    trainer.fit(model, digits())
    trainer.save_checkpoint("model.ckpt", weights_only=weights_only)
    assert_same(floats(model), validated)
    with callback.exact():
        assert not torch.equal(model.network.fc1.weight.float(), validated["network.fc1.weight"])
        return floats(model), validated


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "64-true"])
@pytest.mark.parametrize("grid", ["signed", "torchao"])
@pytest.mark.parametrize("weights_only", [False, True])
def test_the_loaded_weights_are_the_validated_ones(weights_only, grid, precision):
    rule = Rounding(3, grid=grid)
    exact, validated = train(rule, weights_only=weights_only, precision=precision)
    assert_same(LitMLP.load_from_checkpoint("model.ckpt").state_dict(), validated)
    assert_same(LitMLP.load_from_checkpoint("model.ckpt", rounded=False).state_dict(), exact)


def test_rounding_a_loaded_model_once_more_changes_nothing():
    _, validated = train(Rounding(2), weights_only=True)
    model = LitMLP.load_from_checkpoint("model.ckpt")
    assert len(round_as_trained(model, torch.load("model.ckpt", weights_only=True))) == 2
    assert_same(model.state_dict(), validated)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_trainer_scores_the_rounded_weights_and_resumes_from_the_exact_ones():
    exact, validated = train(Rounding(2))
    model, saved = LitMLP(hidden_sizes=[32]), {"ckpt_path": "model.ckpt", **WEIGHTS_ONLY}
    quiet_trainer().test(model, digits(), verbose=False, **saved)
    assert_same(model.state_dict(), validated)

    quiet_trainer(WeightNoiseCallback(Rounding(2))).test(model, digits(), verbose=False, **saved)
    assert_same(model.state_dict(), validated)

    started = {}
    note = LambdaCallback(on_train_start=lambda _, model: started.update(floats(model)))
    model = LitMLP.load_from_checkpoint("model.ckpt")
    quiet_trainer(WeightNoiseCallback(Rounding(2)), note, num_sanity_val_steps=1).fit(
        model, digits(), **saved
    )
    assert_same(started, exact)


def test_a_quantizer_of_the_users_own_is_not_needed_to_load():
    _, validated = train(UNSTEADY)
    assert_same(LitMLP.load_from_checkpoint("model.ckpt").state_dict(), validated)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_released_checkpoint_of_exact_weights_is_rounded_as_its_release_did():
    path = Path(__file__).parent / "fixtures" / "mlp-rounding-version-2.ckpt"
    exact = torch.load(path, weights_only=True)["state_dict"]
    expected = {n: by_torchao(t, 3) if t.dim() > 1 else t for n, t in exact.items()}
    assert_same(LitMLP.load_from_checkpoint(path).state_dict(), expected)
    assert_same(LitMLP.load_from_checkpoint(path, rounded=False).state_dict(), exact)
    model = LitMLP(hidden_sizes=[4])
    quiet_trainer().test(model, digits(), verbose=False, ckpt_path=path, **WEIGHTS_ONLY)
    assert_same(model.state_dict(), expected)


def test_loading_into_an_instance_is_still_refused():
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        LitMLP().load_from_checkpoint("model.ckpt")
