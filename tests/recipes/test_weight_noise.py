"""The `weight_noise` key and its overlays."""

import shlex
from pathlib import Path

import pytest
import torch

from lightning_sdr import AnalogNoise, RelativeNoise, Rounding, WeightNoiseCallback
from lightning_sdr.recipes import build, recipe_names, resolve
from lightning_sdr.recipes.stacking import Stack
from tests.cli.commands import OWN, OWN_MODEL, TINY, load, refusal, rows_of
from tests.cli.own_code import Shrink


def trained(line, *callbacks):
    config = resolve(shlex.split(line))
    run = build(config, callbacks=callbacks, logger=False, enable_checkpointing=False, max_steps=3)
    run.trainer.fit(run.model, datamodule=run.data)
    return run.model.state_dict()


@pytest.mark.parametrize(
    ("flags", "rule", "options"),
    [
        ("--config rounding", Rounding(4, grid="signed"), {}),
        ("--config rounding --weight_noise.rule.bits [2,3]", Rounding([2, 3], grid="signed"), {}),
        ("--config analog --weight_noise.start_step 1", AnalogNoise(0.03), {"start_step": 1}),
        ("--weight_noise.rule RelativeNoise --weight_noise.rule.ratio .2", RelativeNoise(0.2), {}),
        (f"--weight_noise.rule {OWN}.Shrink --weight_noise.rule.factor 0.5", Shrink(0.5), {}),
    ],
)
def test_the_key_trains_as_the_callback_does(flags, rule, options):
    expected = trained(OWN_MODEL, WeightNoiseCallback(rule, **options))
    torch.testing.assert_close(trained(f"{OWN_MODEL} {flags}"), expected, rtol=0, atol=0)
    assert not torch.equal(expected["net.0.weight"], trained(OWN_MODEL)["net.0.weight"])


def test_the_overlays_suit_exactly_the_recipes_that_sdr_suits():
    for recipe in recipe_names():
        suited = Stack([f"--config={recipe}"]).suited_overlays()
        assert ("rounding" in suited) == ("analog" in suited) == ("sdr" in suited), recipe


@pytest.mark.slow
def test_a_saved_config_replays_the_rule_and_null_switches_it_off(capsys):
    first = rows_of(f"fit {TINY} --config rounding --weight_noise.rule.bits 3", capsys)
    second = rows_of(f"fit --config {first['config']}", capsys)
    weights = [load(rows["checkpoint"])["state_dict"] for rows in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert rows_of(f"test {first['checkpoint']}", capsys)["test/loss"] == first["test/loss"]
    off = resolve(["--config", first["config"], "--weight_noise", "null"])
    assert off == resolve(shlex.split(TINY))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{TINY} --weight_noise.start_step 3", "weight_noise needs a rule"),
        (f"{TINY} --weight_noise.rule.bits 3", "weight_noise needs a rule"),
        (f"{TINY} --weight_noise", "did you mean --config rounding?"),
        (f"{TINY} --config rounding --weight_noise.rule.bits 40", "bits must be an integer from 2"),
        (f"{TINY} --config rounding --weight_noise.rule.bit 3", "did you mean 'bits'?"),
        (f"{TINY} --config rounding --config analog", "rounding and analog both set"),
        (f"{TINY} --weight_noise.rule torch.nn.Linear", "subclass of NoiseRule"),
        ("--config logistic-rcv1 --weight_noise.rule Rounding", "does not suit logistic-rcv1"),
    ],
)
def test_mistakes_are_named(flags, message, capsys):
    assert message in refusal(f"fit {flags}", capsys)
    assert not list(Path().glob("runs/*/*"))
