"""The noise-free last batches, for a step that calls its layers one by one."""

from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_sdr import (
    RelativeNoise,
    Rounding,
    StochasticDeltaRule,
    WeightNoiseCallback,
    refresh_batch_norm,
)
from tests.callbacks.sdr_support import on
from tests.helpers import assert_same, quiet_trainer, snapshot

BATCHES = torch.randn(8, 32, 4, generator=torch.Generator().manual_seed(0))


class Normed(LightningModule):
    def __init__(self, momentum=0.1, lr=0.0, manual=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=momentum))
        self.lr, self.automatic_optimization, self.features = lr, not manual, []

    def forward(self, batch):
        return self.net(batch)

    def one_by_one(self, batch):
        return self.net[1](self.net[0](batch))

    def training_step(self, batch, batch_idx):
        self.features.append(self.net[0](batch).detach())
        loss = (self.one_by_one(batch) - batch).square().mean()
        if self.automatic_optimization:
            return loss
        self.zero_grad()
        self.manual_backward(loss)
        return self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

    def quiet(self):
        exact = (self.net[0](BATCHES[index % 8]) for index in range(len(self.features)))
        return list(map(torch.equal, self.features, exact))

    def assert_average_of(self, features, momentum=0.1):
        """Each batch counts `1 - momentum` times as much as the next."""
        norm, features = self.net[1], torch.stack(list(features)).detach()
        shares = (1 - (momentum or 0)) ** torch.arange(len(features)).flip(0).float()
        close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)
        close(norm.running_mean, shares @ features.mean(1) / shares.sum())
        close(norm.running_var, shares @ features.var(1) / shares.sum())


def train(module, *callbacks, ckpt_path=None, data=None, **options):
    trainer = quiet_trainer(*callbacks, **{"max_epochs": 4} | options)
    trainer.fit(module, data or DataLoader(BATCHES, batch_size=None), ckpt_path=ckpt_path)
    return trainer


def lasting(**options):
    return WeightNoiseCallback(RelativeNoise(1.0), **options)


@pytest.mark.parametrize("momentum", [0.1, 0.01, None])
@pytest.mark.parametrize(
    ("manual", "options"),
    [
        (False, {}),
        (True, {}),
        (False, {"max_epochs": -1, "max_steps": 32}),
        (True, {"max_epochs": 9, "max_steps": 32}),
        (False, {"max_epochs": -1, "max_steps": 16, "accumulate_grad_batches": 2}),
    ],
)
def test_the_last_batches_are_noise_free_and_make_the_statistics(momentum, manual, options):
    module = Normed(momentum, manual=manual)
    train(module, lasting(), **options)
    assert module.quiet() == [False] * 24 + [True] * 8
    module.assert_average_of(module.features[24:], momentum)
    assert (module.net[1].momentum, module.net[1].num_batches_tracked) == (momentum, 32)


@pytest.mark.parametrize(("batches", "quiet"), [(0, 0), (3, 3)])
def test_the_switch(batches, quiet):
    module = Normed()
    train(module, StochasticDeltaRule(noise_ratio=1.0, settle_batches=batches))
    assert sum(module.quiet()) == quiet


def test_the_papers_rule_and_a_frozen_layer_keep_their_noise_to_the_end():
    drains, frozen = Normed(), Normed()
    frozen.net[1].eval()
    train(drains, StochasticDeltaRule(max_ratio=None))
    train(frozen, lasting())
    assert not any(drains.quiet() + frozen.quiet())
    assert frozen.net[1].running_var.eq(1).all()


def test_two_domains_and_an_evaluation_pass():
    class Busy(Normed):
        def training_step(self, batch, batch_idx):
            self.eval().one_by_one(batch + 100)
            self.train()
            return sum(Normed.training_step(self, batch + shift, 0) for shift in (0, 3))

    module = Busy(momentum=0.001)
    train(module, lasting())
    exact = torch.cat([module.net[0](batch + 1.5) for batch in BATCHES])
    torch.testing.assert_close(module.net[1].running_mean, exact.mean(0), rtol=0, atol=0.01)
    assert len(module.features) == 64
    assert all(each.training for each in module.modules())


@pytest.mark.parametrize("step", [20, 24, 27])
def test_a_resume_among_the_last_batches_is_exact(step):
    class Indexed(Normed):
        def training_step(self, batch, batch_idx):
            return super().training_step(BATCHES[batch_idx], batch_idx)

    save = on("on_train_batch_end", lambda t, _: t.global_step == step and t.save_checkpoint("cut"))
    unbroken, resumed = Indexed(lr=0.05), Indexed(lr=0.05)
    train(unbroken, lasting(), save)
    train(resumed, lasting(), ckpt_path="cut")
    assert_same(resumed.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize("ending", ["early", "stream"])
def test_an_end_that_cannot_be_foreseen_names_the_call_that_mends_it(ending):
    stop = on("on_train_epoch_end", lambda trainer, _: setattr(trainer, "should_stop", True))
    extra = [stop] if ending == "early" else []
    module, stream = Normed(), (batch for batch in BATCHES)
    with pytest.warns(UserWarning, match=r"BatchNorm.*refresh_batch_norm\(model, train_loader\)"):
        train(module, lasting(), *extra, data=stream if ending == "stream" else None)
    refresh_batch_norm(module, DataLoader(BATCHES, batch_size=None))
    module.assert_average_of(map(module.net[0], BATCHES), momentum=None)


def test_only_the_deployed_width_makes_the_statistics():
    module, oracle = Normed(), nn.BatchNorm1d(4)
    train(module, WeightNoiseCallback(Rounding((2, 3, 4), deploy_bits=3)))
    for features in module.features[1::3]:
        oracle(features)
    assert torch.equal(module.net[1].running_var, oracle.running_var)


def test_a_refresh_equals_torchs_and_leaves_modes_and_frozen_layers():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.BatchNorm1d(4))

    model, oracle = make(), make()
    oracle[2].p = 0
    torch.optim.swa_utils.update_bn(BATCHES, oracle)
    refresh_batch_norm(model.eval(), [(batch, None) for batch in BATCHES])
    torch.testing.assert_close(model[3].running_var, oracle[3].running_var)
    assert not any(each.training for each in model.modules())

    model.train()[3].eval()
    before = snapshot(model[3].state_dict())
    refresh_batch_norm(model, [{"x": BATCHES[0]}], forward=lambda batch: model(batch["x"] + 9))
    assert_same(model[3].state_dict(), before)
    torch.testing.assert_close(model[1].running_mean, model[0](BATCHES[0] + 9).mean(0).detach())


@pytest.mark.parametrize(("batches", "error"), [([], ValueError), ([BATCHES[0], 1], TypeError)])
def test_a_failed_refresh_changes_nothing(batches, error):
    module = Normed()
    before = snapshot(module.state_dict())
    with pytest.raises(error):
        refresh_batch_norm(module, batches)
    assert_same(module.state_dict(), before)


@pytest.mark.parametrize("through_a_checkpoint", [False, True])
def test_a_run_that_is_lengthened_epoch_by_epoch_keeps_most_of_its_noise(through_a_checkpoint):
    module = Normed()
    trainer = train(module, lasting(), max_epochs=1)
    for epochs in range(2, 6):
        if through_a_checkpoint:
            trainer.save_checkpoint("end")
            trainer = train(module, lasting(), ckpt_path="end", max_epochs=epochs)
        else:
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(module, DataLoader(BATCHES, batch_size=None))
    assert module.quiet() == ([False] * 6 + [True] * 2) * 5
    module.assert_average_of(module.features[-2:])


@pytest.mark.parametrize("habit", ["ends in evaluation mode", "a second pass at momentum 0"])
def test_a_step_that_leaves_the_layer_switched_off(habit):
    class Switching(Normed):
        def training_step(self, batch, batch_idx):
            self.train().net[1].momentum = 0.1
            loss = super().training_step(batch, batch_idx)
            if habit == "ends in evaluation mode":
                self.eval()
            else:
                self.net[1].momentum = 0
            self.one_by_one(batch + 1)
            return loss

    module = Switching()
    train(module, lasting())
    assert module.quiet() == [False] * 24 + [True] * 8
    module.assert_average_of(module.features[24:])
