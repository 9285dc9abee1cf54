"""With `merge_lora`, training and evaluation run at the rounded merged weight."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from lightning_sdr import Rounding, WeightNoise, WeightNoiseCallback, round_weights
from tests.callbacks.sdr_support import Probe, fit, loss_of
from tests.helpers import snapshot


def adapted(network, targets=("0",), **options):
    config = LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **options)
    return get_peft_model(network, config)


@pytest.mark.parametrize("grid", ["torchao", "signed"])
@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (nn.Linear(8, 6), torch.ones(3, 8)),
        (nn.Conv2d(4, 6, 3), torch.ones(1, 4, 5, 5)),
        (nn.Embedding(9, 8), torch.arange(9)),
    ],
)
def test_a_draw_computes_what_the_merged_and_rounded_model_does(layer, inputs, grid):
    model, rule = adapted(nn.Sequential(copy.deepcopy(layer))), Rounding(2, group_size=4, grid=grid)
    before, shipped = snapshot(model.state_dict()), copy.deepcopy(model).merge_and_unload()
    round_weights(shipped, rule)
    noise = WeightNoise(model, rule=rule, merge_lora=True)
    for holding in (noise.sampled, noise.deployed):
        with holding():
            torch.testing.assert_close(model(inputs), shipped(inputs))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("grid", ["torchao", "signed"])
def test_only_the_adapter_trains_and_validation_shows_the_merged_score(grid):
    module, rule = Probe(), Rounding(2, grid=grid)
    module.net = adapted(module.net)
    before = snapshot(module.named_parameters())
    callback = WeightNoiseCallback(rule, merge_lora=True)
    shown = fit(module, callback, validate=True).callback_metrics["val"]
    with callback.exact():
        moved = {n for n, p in module.named_parameters() if not torch.equal(p, before[n])}
    assert moved == {name for name in before if "lora_" in name}
    merged = module.net.merge_and_unload()
    round_weights(merged, rule, include="0.weight")
    torch.testing.assert_close(shown, torch.stack([loss_of(merged, n) for n in range(6)]).mean())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda net: net, "needs a model with peft"),
        (lambda net: adapted(net, use_dora=True), "DoRA"),
    ],
)
def test_what_cannot_be_merged_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        WeightNoise(make(nn.Sequential(nn.Linear(4, 4))), rule=Rounding(4), merge_lora=True)
