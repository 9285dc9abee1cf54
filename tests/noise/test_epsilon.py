"""The table of quantiles, and what a parameter's noise depends on."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import Laplace

from lightning_sdr import AbsoluteNoise, WeightNoise
from lightning_sdr.noise import epsilon
from lightning_sdr.noise.epsilon import quantiles
from tests.helpers import assert_same
from tests.noise.support import LAWS, draw, epsilons
from tests.rules import RULES

# What 0.1.0 drew in the test that reads it.
RELEASED = {
    "gaussian": [0.338809, 0.545781, -0.624873, 0.165314, 0.594655, 1.058348],
    "Laplace": [0.149364, 0.047314, 0.301058, -0.255266, -0.005527, -0.197863],
}


@pytest.mark.parametrize(("name", "law"), LAWS[:5])
def test_the_table_holds_the_laws_quantiles_with_exact_moments(name, law):
    table = quantiles(name).astype(np.float64)
    exact = (law.ppf((np.arange(2**16) + 0.5) / 2**16) - law.mean()) / law.std()
    np.testing.assert_allclose(table, exact, rtol=3e-4, atol=1e-4)
    assert (table.mean(), table.var()) == pytest.approx((0, 1), abs=1e-6)


def test_the_integers_are_splitmix64s():
    counters = np.uint64(1234567) + np.arange(1, 4, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert epsilon.mix(counters).tolist() == published


def test_gaussian_moments_and_tails():
    drawn = epsilons("gaussian", 4_000_000).double().numpy()
    assert stats.moment(drawn, [2, 3, 4], center=0) == pytest.approx([1, 0, 3], abs=0.02)
    for level in (1, 2, 3, 4):
        beyond = int((abs(drawn) > level).sum())
        assert stats.binomtest(beyond, len(drawn), 2 * stats.norm.sf(level)).pvalue > 0.001
    assert (drawn.min(), drawn.max()) == pytest.approx((-4.325, 4.325), abs=0.001)


def test_values_are_independent_along_a_tensor_and_across_names_draws_and_seeds():
    model = nn.ParameterList(torch.zeros(300_000) for _ in range(2))
    noises = [WeightNoise(model, rule=AbsoluteNoise(1.0), seed=seed) for seed in (0, 1)]
    rows = [value for noise in (*noises, noises[0]) for value in draw(model, noise).values()]
    rows += [rows[0].roll(lag) for lag in (1, 2, 3, 4, 2**16)]
    for values in (torch.stack(rows), torch.stack(rows).abs()):
        assert (values.corrcoef() - torch.eye(len(rows))).abs().max() < 4.5 / 300_000**0.5


def test_the_first_values_of_similar_keys_are_independent():
    model = nn.ParameterList(torch.zeros(2) for _ in range(3000))
    first, second = torch.stack([*draw(model, WeightNoise(model, sigma_init=1.0)).values()]).T
    assert stats.kstest(first, "norm").pvalue > 0.001
    assert abs(stats.pearsonr(first, second).statistic) < 0.07
    assert abs(stats.pearsonr(first[1:], first[:-1]).statistic) < 0.07


@pytest.mark.parametrize("name", ["delta", "absolute", "per-channel", "own"])
@pytest.mark.parametrize("scratch", [7, 50, 1000])
def test_noise_depends_on_the_name_not_on_company_order_or_scratch(name, scratch, monkeypatch):
    values = {"a": torch.randn(9, 3, 3, 5), "b": torch.randn(7, 11), "c": torch.randn(3, 2)}

    def drawn(names, **options):
        model = nn.ParameterDict([(key, nn.Parameter(values[key].clone())) for key in names])
        return draw(model, WeightNoise(model, rule=RULES[name], seed=5, **options))

    expected = drawn("abc")
    monkeypatch.setattr(epsilon, "_CPU_PIECE", scratch)
    assert_same(drawn("cba"), expected)
    assert torch.equal(drawn("abc", include="b")["b"], expected["b"])
    assert torch.equal(drawn("ac")["c"], expected["c"])


def test_noise_does_not_depend_on_the_memory_format():
    model = nn.Conv2d(64, 128, 3)
    expected = draw(model, WeightNoise(model, max_ratio=None))
    model.to(memory_format=torch.channels_last)
    assert_same(draw(model, WeightNoise(model, max_ratio=None)), expected)


@pytest.mark.parametrize("law", ["gaussian", "gamma"])
@pytest.mark.parametrize(("counter", "count"), [(0, 1), (2**63 + 5, 1001), (2**64 - 1, 64)])
def test_an_accelerators_way_gives_the_same_values(law, counter, count):
    on_device = epsilon.by_torch(law, counter, count, torch.device("cpu"))
    assert torch.equal(on_device, epsilon.by_numpy(law, counter, count))


def test_a_seed_gives_the_epsilon_that_it_gave_in_every_release():
    model = nn.ParameterDict({"long": torch.zeros(300_001), "rows": torch.zeros(700, 301)})
    for law, expected in RELEASED.items():
        rule = AbsoluteNoise(1.0, distribution=Laplace(0.0, 1.0) if law == "Laplace" else law)
        drawn = draw(model, WeightNoise(model, rule=rule, seed=7))
        found = [drawn[name].flatten()[at].item() for name in model for at in (0, 140_003, -1)]
        assert found == pytest.approx(expected, abs=1e-6)
