import inspect
import math
import re

import pytest
import torch
from scipy import stats
from torch import distributions, nn

from lightning_sdr import StochasticDeltaRule, WeightNoise
from tests.noise.support import LAWS, epsilons


@pytest.mark.parametrize(
    ("anneal", "zetas"),
    [
        ("hyperbolic", [0.8, 0.8 / 1.5, 0.8 / 2.5]),
        ("exponential", [0.8, 0.8 * math.exp(-0.5), 0.8 * math.exp(-1.5)]),
        ("power", [0.8, 0.8, 0.512]),
        ("constant", [0.8, 0.8, 0.8]),
    ],
)
def test_annealing(anneal, zetas):
    for epoch, zeta in zip([0, 1, 3], zetas, strict=True):
        model = nn.Linear(1, 1)
        noise = WeightNoise(model, zeta=0.8, anneal=anneal, anneal_rate=0.5, sigma_init=1.0)
        model.bias.grad = torch.zeros(1)
        noise.update(epoch=epoch)
        assert noise.sigma["bias"].item() == pytest.approx(zeta)
        assert noise.sigma["weight"].item() == pytest.approx(0.9 * zeta)


def test_half_xavier_is_half_the_magnitude_of_torchs_xavier_draw():
    model = nn.Conv2d(8, 3000, 3)
    sigma = WeightNoise(model, sigma_init="half_xavier").sigma
    xavier = nn.init.xavier_normal_(torch.empty_like(model.weight))
    assert stats.ks_2samp(sigma["weight"].flatten(), xavier.abs().flatten() / 2).pvalue > 0.001
    assert stats.kstest(sigma["bias"], stats.halfnorm(scale=3000**-0.5 / 2).cdf).pvalue > 0.001


def test_reference_spans_its_range_with_a_normal_shape():
    sigma = WeightNoise(nn.Linear(2000, 1), max_ratio=None).sigma
    assert sigma["weight"].min() == 0
    assert sigma["weight"].max().item() == pytest.approx(math.sqrt(2 / 2000) / 2)
    assert stats.normaltest(sigma["weight"].flatten().double()).pvalue > 0.001
    assert sigma["bias"].item() == pytest.approx(math.sqrt(2) / 4)


@pytest.mark.parametrize(("distribution", "law"), LAWS)
def test_epsilon_has_the_standardised_law(distribution, law):
    state = torch.get_rng_state()
    drawn = epsilons(distribution)
    assert torch.equal(torch.get_rng_state(), state)
    assert stats.kstest(drawn.double() * law.std() + law.mean(), law.cdf).pvalue > 0.001
    # A named law has 65,536 values, of which this many draws are expected to hit 88.2%.
    expected = (
        2**16 * (1 - math.exp(-len(drawn) / 2**16)) if type(distribution) is str else len(drawn)
    )
    assert drawn.unique().numel() == pytest.approx(expected, rel=0.02)
    assert torch.equal(epsilons(distribution, 50, seed=1), epsilons(distribution, 50, seed=1))
    assert not torch.equal(epsilons(distribution, 50, seed=1), epsilons(distribution, 50, seed=2))


def test_binomial_is_a_fair_sign():
    values, counts = epsilons("binomial").unique(return_counts=True)
    assert values.tolist() == [-1, 1]
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(
    "make", [StochasticDeltaRule, lambda **o: WeightNoise(nn.Linear(2, 2), **o)]
)
@pytest.mark.parametrize(
    "options",
    [
        {"beta": -0.1},
        {"beta": math.nan},
        {"zeta": 0},
        {"zeta": 1.1},
        {"anneal": "cosine"},
        {"anneal_rate": -1},
        {"early_layer_factor": 2},
        {"sigma_init": "xavier"},
        {"sigma_init": -1.0},
        {"max_ratio": 0},
        {"noise_ratio": 0},
        {"ramp_epochs": 3},
        {"include": 3},
        {"seed": 1.5},
        {"distribution": "cauchy"},
        {"distribution": distributions.Cauchy(0.0, 1.0)},
        {"distribution": distributions.StudentT(2.0)},
        {"distribution": distributions.Normal(torch.zeros(2), 1.0)},
    ],
    ids=str,
)
def test_bad_input_names_its_argument(make, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        make(**options)


def rms(tensor):
    return tensor.detach().square().mean().sqrt()


def test_noise_ratio_follows_each_matrix_and_leaves_vectors_to_the_rule():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Linear(6, 5))
    noise = WeightNoise(model, noise_ratio=0.3, sigma_init=0.1, early_layer_factor=1)
    for updates in range(3):
        for name, parameter in model.named_parameters():
            level = 0.3 * rms(parameter) if parameter.dim() > 1 else 0.1 * 0.7**updates
            torch.testing.assert_close(noise.sigma[name], torch.full_like(parameter, level))
            parameter.detach().mul_(1 + torch.rand(()))
            parameter.grad = torch.zeros_like(parameter)
        noise.update()


def test_the_ratio_rises_along_a_cosine_from_a_tenth():
    model = nn.Linear(3, 3, bias=False)
    model.weight.grad = torch.ones(3, 3)
    noise = WeightNoise(model, noise_ratio=2.0, ramp_epochs=6)
    ratios = [(rms(noise.sigma["weight"]) / rms(model.weight)).item()]
    for epoch in (2, 3, 6, 9):
        noise.update(epoch=epoch)
        ratios.append((rms(noise.sigma["weight"]) / rms(model.weight)).item())
    assert ratios == pytest.approx([0.2, 0.65, 1.1, 2, 2], rel=1e-5)


def test_the_callback_describes_each_of_its_arguments_and_no_other():
    described = re.findall(r"^ {4}(\w+): ", StochasticDeltaRule.__doc__, re.MULTILINE)
    assert described == list(inspect.signature(StochasticDeltaRule).parameters)
