"""σ is bounded by its weights, whatever the loss's scale."""

import random

import pytest
import torch
from torch import nn

from benchmarks.bench_defaults import OPTIMIZERS, PROBLEMS, TINY, pairs
from lightning_sdr import DeltaRule, StochasticDeltaRule, WeightNoise
from tests.callbacks.sdr_support import Probe, fit, standstill
from tests.helpers import FIXTURES, assert_same, snapshot


def rms(tensor):
    return tensor.detach().square().mean().sqrt()


@pytest.mark.parametrize("first", [0.0, 0.01, 5.0])
@pytest.mark.parametrize("size", [1e-3, 1.0, 1e4])
def test_an_update_is_the_papers_up_to_the_ceiling_and_a_chosen_start_drains(first, size):
    model = nn.Linear(30, 20)
    noise = WeightNoise(model, sigma_init=first, early_layer_factor=1)
    sigma = {name: torch.full_like(p, first) for name, p in model.named_parameters()}
    for _ in range(3):
        for name, parameter in model.named_parameters():
            parameter.grad = size * torch.randn_like(parameter)
            printed, drained = 0.7 * (sigma[name] + 0.05 * parameter.grad.abs()), 0.7 * sigma[name]
            ceiling = 0.2 * rms(parameter)
            sigma[name] = torch.where(printed <= ceiling, printed, drained.clamp(min=ceiling))
        noise.update()
        torch.testing.assert_close(noise.sigma, sigma, rtol=1e-5, atol=0)


def test_the_reference_start_lies_below_the_ceiling_and_keeps_its_shape():
    sizes = [torch.tensor(0.07), torch.zeros(8), 1e-3 * torch.randn(40), torch.randn(300, 300)]
    model = nn.ParameterList(sizes)
    bounded, printed = (WeightNoise(model, max_ratio=ratio).sigma for ratio in (0.2, None))
    assert bounded["0"].item() == pytest.approx(0.014)
    assert not bounded["1"].any()
    shrunk = printed["2"] * 0.2 * rms(model[2]) / printed["2"].max()
    torch.testing.assert_close(bounded["2"], shrunk, rtol=1e-5, atol=0)
    assert torch.equal(bounded["3"], printed["3"])


def test_the_ceiling_halves_in_each_epoch_after_the_third():
    model, ratios = nn.Linear(8, 8, bias=False), []
    model.weight.grad = torch.full((8, 8), 1e6)
    for epoch in range(6):
        (noise := WeightNoise(model, sigma_init=0.0)).update(epoch=epoch)
        ratios.append(noise.summary()["noise_to_weight"])
    assert ratios == pytest.approx([0.2, 0.2, 0.2, 0.1, 0.05, 0.025], rel=1e-5)


def test_a_mask_does_not_lift_the_ceiling():
    model = nn.ParameterList([torch.tensor([-torch.inf, 2.0, 2.0, 2.0])])
    noise = WeightNoise(model, rule=DeltaRule(max_ratio=0.5))
    model[0].grad = torch.full((4,), 1e4)
    noise.update()
    assert noise.sigma["0"].tolist() == pytest.approx([0.5 * 3**0.5] * 4)


def test_a_released_run_stays_unbounded_through_later_checkpoints_unless_a_ceiling_is_chosen():
    def resumed(path, epochs, **options):
        module, callback = Probe(standstill), StochasticDeltaRule(beta=100.0, **options)
        fit(module, callback, ckpt_path=path, max_epochs=epochs).save_checkpoint(f"{epochs}.ckpt")
        return snapshot(callback.sigma), rms(module.net[0].weight)

    released = FIXTURES / "sdr_v1.ckpt"
    resumed(released, 2)
    assert_same(resumed("2.ckpt", 3)[0], resumed(released, 3, max_ratio=None)[0])
    sigma, size = resumed(released, 3, max_ratio=0.3)
    assert sigma["net.0.weight"].max().item() == pytest.approx(0.3 * size.item(), rel=0.01)


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_run_that_converges_without_the_callback_converges_with_it(name):
    rng = random.Random(name)
    case = rng.choice(OPTIMIZERS), 10 ** rng.uniform(1, 4), rng.randrange(100)
    ((plain, ours),) = pairs(PROBLEMS[name], [case])
    assert ours < plain + 0.15


def test_the_sweep_can_tell_as_the_paper_as_printed_fails_it():
    ((_, printed),) = pairs(PROBLEMS["classifier"], [("adam", 1e4, 0)], max_ratio=None)
    assert printed > 1


def test_a_tiny_model_with_both_callbacks():
    found = pairs(TINY, [("sgd", 1.0, seed) for seed in range(8)])
    assert len(found) > 3
    assert max(ours for _, ours in found) < 1
