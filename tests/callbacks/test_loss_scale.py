"""A rule sees unscaled gradients, though a fused optimiser gets them scaled."""

from functools import partial

import pytest
import torch

from lightning_sdr import NoiseRule, WeightNoiseCallback
from tests.callbacks.sdr_support import Manual, Probe, fit, fp16, loss_of


class Watching(NoiseRule):
    def __init__(self):
        self.gradients = {}

    def perturb(self, weight, context):
        return weight

    def update(self, weight, gradient, context):
        self.gradients[context.name] = gradient.clone()


class OwnScaler(Probe):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        self.manual_backward(scaler.scale(super().training_step(batch, batch_idx)))
        scaler.step(self.optimizers(use_pl_optimizer=False))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("make", [Probe, OwnScaler, partial(Manual, raw=False, closure=None)])
def test_a_rule_sees_the_true_gradient(make, fused):
    module, rule, oracle = make(), Watching(), Probe()
    module.optimizer = partial(torch.optim.SGD, lr=0.05, fused=fused)
    plugins = None if make is OwnScaler else fp16(256)
    fit(module, WeightNoiseCallback(rule), plugins=plugins, max_epochs=1, limit_train_batches=1)
    loss_of(oracle.net, 0).backward()
    expected = {name: weight.grad for name, weight in oracle.named_parameters()}
    torch.testing.assert_close(rule.gradients, expected, rtol=0.01, atol=2e-3)
