"""A draw is bounded by its own weight and by the optimiser's last step, whatever the loss."""

import random
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.bench_defaults import (
    OPTIMIZERS,
    PROBLEMS,
    SPECIAL_PROBLEMS,
    TINY,
    is_much_worse,
    pairs,
)
from lightning_sdr import StochasticDeltaRule, WeightNoise
from tests.callbacks.sdr_support import Manual, Probe, SkipsSteps, fit, on, standstill
from tests.helpers import assert_same, quiet_trainer, snapshot
from tests.noise.support import draw


def rms(tensor):
    return tensor.detach().square().mean().sqrt()


@pytest.mark.parametrize("first", ["reference", 0.0, 0.01, 5.0])
@pytest.mark.parametrize("size", [1e-3, 1.0, 1e4])
@pytest.mark.parametrize("rate", [1e-3, 1.0])
def test_sigma_is_stored_as_printed_and_drawn_within_its_bounds(first, size, rate):
    model = nn.Linear(30, 20)
    noise = WeightNoise(model, sigma_init=first, early_layer_factor=1)
    stored = WeightNoise(model, sigma_init=first, max_ratio=None).sigma
    chosen = 0.0 if first == "reference" else first
    optimizer = torch.optim.SGD(model.parameters(), rate / size)
    for _ in range(3):
        with noise.sampled():
            for parameter in model.parameters():
                parameter.grad = size * torch.randn_like(parameter)
        noise.update()
        optimizer.step()
        chosen, drawn = 0.7 * chosen, {}
        for name, weight in model.named_parameters():
            stored[name] = 0.7 * (stored[name] + 0.05 * weight.grad.abs())
            bound = (0.2 * weight.detach().abs()).clamp(max=3 * rms(weight.grad * rate / size))
            drawn[name] = torch.minimum(stored[name], bound.clamp(min=chosen))
        torch.testing.assert_close(noise.state_dict()["sigma"], stored, rtol=1e-5, atol=0)
        torch.testing.assert_close(noise.sigma, drawn, rtol=1e-4, atol=0)
    epsilon = (draw(model, noise)["weight"] - model.weight) / drawn["weight"]
    assert epsilon.std().item() == pytest.approx(1, abs=0.12)


def test_there_is_no_noise_before_the_first_step_and_no_weight_changes_its_sign():
    module, means = Probe(partial(torch.optim.Adam, lr=0.3)), []
    note = on("on_train_batch_start", lambda _, m: means.append(snapshot(m.named_parameters())))
    fit(module, StochasticDeltaRule(beta=1e6, every_n_steps=1), note)
    assert_same(module.draws[0], means[0])
    for drawn, mean in zip(module.draws[1:], means[1:], strict=True):
        assert (drawn["net.0.weight"] != mean["net.0.weight"]).all()
        assert all(torch.equal(drawn[name].sign(), mean[name].sign()) for name in mean)


@pytest.mark.parametrize(
    "way", ["automatic", "manual", "on the draw", "by hand", "on the draw by hand"]
)
def test_every_way_to_step_is_measured(way):
    sgd = partial(torch.optim.SGD, lr=1e-4)
    module = Manual(raw=True, closure=None) if way == "manual" else Probe()
    module.optimizer = sgd
    if way in ("automatic", "manual"):
        fit(
            module,
            noise := StochasticDeltaRule(),
            max_steps=-1,
            max_epochs=1,
            limit_train_batches=1,
        )
    else:
        noise, optimizer = WeightNoise(module), sgd(module.parameters())
        by_hand = lambda: [p.data.sub_(1e-4 * p.grad) for p in module.parameters()]  # noqa: E731
        step = (lambda: (by_hand(), noise.after_step())) if "hand" in way else optimizer.step
        with noise.sampled():
            module.net(torch.ones(5)).sum().backward()
            "draw" in way and step()
        "draw" in way or step()
    moved = rms(module.net[0].weight - module.first["net.0.weight"])
    assert noise.sigma["net.0.weight"].max().item() == pytest.approx(3 * moved.item(), rel=1e-2)


def test_a_mask_does_not_spoil_the_steps_size():
    model = nn.ParameterList([torch.tensor([-torch.inf, 2.0, 2.0, 2.0])])
    noise = WeightNoise(model)
    with noise.sampled():
        model[0].grad = torch.full((4,), 1e4)
    noise.update()
    torch.optim.SGD(model.parameters(), 1e-6).step()
    assert noise.sigma["0"].tolist() == pytest.approx([0, *[0.03 * 0.75**0.5] * 3], rel=1e-4)


def test_a_frozen_parameter_that_is_asked_for_is_bounded_by_its_weight_alone():
    module = Probe(standstill)
    module.net[0].requires_grad_(False)
    fit(module, callback := StochasticDeltaRule(frozen=True), max_steps=1)
    stored, weight = callback.state_dict()["sigma"]["net.0.weight"], module.net[0].weight
    assert torch.equal(callback.sigma["net.0.weight"], torch.minimum(stored, 0.2 * weight.abs()))


def test_sigma_is_a_copy():
    callback, kept = StochasticDeltaRule(max_ratio=None), []
    fit(Probe(), callback, on("on_train_epoch_end", lambda *_: kept.append(callback.sigma)))
    assert not torch.equal(*(sigma["net.0.weight"] for sigma in kept))
    callback.sigma["net.0.weight"].zero_()
    assert_same(callback.sigma, kept[-1])


def test_an_ordinary_classifier_draws_most_of_the_papers_noise_after_a_few_epochs():
    class Classifier(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)

        def on_train_epoch_end(self):
            pair = callback.sigma, callback.state_dict()["sigma"]
            drawn, stored = (torch.cat([s.flatten() for s in it.values()]) for it in pair)
            shares.append((rms(drawn) / rms(stored)).item())

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    rows = list(zip(pixels[:640].float() / 16, labels[:640], strict=True))
    callback, shares = StochasticDeltaRule(), []
    quiet_trainer(callback, max_epochs=10).fit(Classifier(), DataLoader(rows, 64, shuffle=True))
    assert min(shares[5:]) > 0.8


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_run_that_converges_without_the_callback_converges_with_it(name):
    rng = random.Random(name)
    case = rng.choice(OPTIMIZERS), 10 ** rng.uniform(1, 4), rng.randrange(100)
    ((plain, ours),) = pairs(PROBLEMS[name], [case])
    assert ours < plain + 0.15


@pytest.mark.parametrize("name", SPECIAL_PROBLEMS)
def test_a_problem_that_noise_could_ruin_ends_near_its_control(name):
    ((plain, ours),) = pairs(SPECIAL_PROBLEMS[name], [("adam", 1.0, 0)])
    assert not is_much_worse(plain, ours)


@pytest.mark.parametrize("name", ["one unscaled column", "one long epoch"])
def test_the_paper_as_printed_ends_much_worse_on_these(name):
    (pair,) = pairs(SPECIAL_PROBLEMS[name], [("adam", 1.0, 0)], max_ratio=None)
    assert is_much_worse(*pair)


def test_the_sweep_can_tell_as_the_paper_as_printed_fails_it():
    ((_, printed),) = pairs(PROBLEMS["classifier"], [("adam", 1e4, 0)], max_ratio=None)
    assert printed > 1


def test_a_tiny_model_with_both_callbacks():
    found = pairs(TINY, [("sgd", 1.0, seed) for seed in range(8)])
    assert len(found) > 3
    assert max(ours for _, ours in found) < 1


def test_a_tensor_that_sat_a_step_out_keeps_its_noise():
    module, means = SkipsSteps(), []
    note = on("on_train_batch_start", lambda _, m: means.append(m.net[0].weight.detach().clone()))
    with pytest.warns(UserWarning, match="returned `None`"):
        fit(module, StochasticDeltaRule(), note)
    drawn = [draw["net.0.weight"] for draw in module.draws]
    assert list(map(torch.equal, drawn, means)) == [True] + [False] * 11


def test_a_run_without_any_optimisers_step_is_told_that_it_has_no_noise():
    class ByHand(Manual):
        def training_step(self, batch, batch_idx):
            self.manual_backward(Probe.training_step(self, batch, batch_idx))

    with pytest.warns(UserWarning, match=r"no Optimizer\.step.*max_ratio=None"):
        fit(ByHand(raw=False, closure=None), StochasticDeltaRule())
