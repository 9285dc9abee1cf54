"""Manual optimisation: each optimiser's parameters return to μ just before its step."""

import copy

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_sdr import StochasticDeltaRule
from tests.callbacks.sdr_support import Manual, by_hand, fit, fp16, on
from tests.helpers import assert_same, quiet_trainer, snapshot


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("closure", [None, "keyword", "positional"])
def test_every_way_to_step_follows_the_rule(raw, closure):
    module, callback = (
        Manual(raw, closure),
        StochasticDeltaRule(max_ratio=None, sigma_init=0.1, every_n_steps=2),
    )
    trainer = fit(module, callback)
    means, sigma, epsilon = by_hand(module, lambda steps, done: steps % 2 == 0)
    assert_same(module.named_parameters(), means)
    assert_same(callback.sigma, sigma)
    assert epsilon.std().item() == pytest.approx(1, abs=0.1)
    assert not trainer.optimizers[0]._optimizer_step_pre_hooks


def test_a_scaler_counts_each_step_once():
    callback = StochasticDeltaRule()
    fit(Manual(raw=False, closure=None), callback, plugins=fp16(256))
    assert callback.state_dict()["steps"] == [12]


def critic_loss(critic, fake, real):
    return critic(fake.detach()).mean() - critic(real).mean()


class Gan(LightningModule):
    """The generator's graph is built before the critic's step and used after it."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
        self.critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        self.draws = []

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), 0.1) for net in (self.generator, self.critic)]

    def training_step(self, batch, batch_idx):
        self.draws.append(snapshot(self.named_parameters()))
        generator_optimizer, critic_optimizer = self.optimizers()
        fake = self.generator(batch.flip(0))
        critic_optimizer.zero_grad()
        self.manual_backward(critic_loss(self.critic, fake, batch))
        critic_optimizer.step()
        if batch_idx % 2:
            generator_optimizer.zero_grad()
            self.manual_backward(-self.critic(fake).mean())
            generator_optimizer.step()


def test_a_gan_follows_the_rule_with_a_count_for_each_optimiser():
    gan, batches = Gan(), torch.randn(8, 5, 3)
    means, drawn = copy.deepcopy(gan), copy.deepcopy(gan)
    callback = StochasticDeltaRule(
        max_ratio=None, sigma_init=0.1, every_n_steps=2, early_layer_factor=1
    )
    ends = []
    witness = on("on_train_batch_end", lambda _, m: ends.append(snapshot(m.named_parameters())))
    trainer = quiet_trainer(witness, callback, max_epochs=1)
    trainer.fit(gan, torch.utils.data.DataLoader(batches, batch_size=None))

    sigma = {name: torch.full_like(mean, 0.1) for name, mean in means.named_parameters()}

    def step(net, loss, update):
        named = dict(getattr(drawn, net).named_parameters(net))
        for name, gradient in zip(named, torch.autograd.grad(loss, named.values()), strict=True):
            means.get_parameter(name).detach().sub_(gradient, alpha=0.1)
            if update:
                sigma[name] = 0.7 * (sigma[name] + 0.05 * gradient.abs())

    for index, batch in enumerate(batches):
        assert not any(torch.equal(gan.draws[index][n], m) for n, m in means.named_parameters())
        drawn.load_state_dict(gan.draws[index])
        fake = drawn.generator(batch.flip(0))
        step("critic", critic_loss(drawn.critic, fake, batch), update=index % 2 == 1)
        if index % 2:
            step("generator", -means.critic(fake).mean(), update=index % 4 == 3)
        assert_same(ends[index], means.named_parameters())
    assert_same(callback.sigma, sigma)
    assert callback.state_dict()["steps"] == [4, 8]
