import pytest
import torch
from scipy import optimize, stats

from lightning_sdr.dropout import EvolutionalDropout, MultinomialDropout
from lightning_sdr.dropout.alias import alias_table, look_up
from lightning_sdr.dropout.probabilities import keep_probabilities
from tests.dropout.laws import ALPHA, fit_to_multinomial


def skewed(n_units, spread=3.0, dead=0.2):
    weights = (spread * torch.randn(n_units)).exp() * (torch.rand(n_units) >= dead)
    weights[torch.randint(n_units, ())] += 1
    return weights / weights.sum()


def words_by_bisection(table):
    """Count each unit's random words through `look_up` alone, which is monotone in a bucket."""
    n = len(table.entries)
    buckets, capacity = torch.arange(n), 2**table.bits // n

    def unit(high_bits):
        return look_up(table, (high_bits * n + buckets).to(table.entries.dtype)).long()

    low, high = torch.zeros_like(buckets), torch.full_like(buckets, capacity)
    for _ in range(capacity.bit_length()):
        middle = (low + high) // 2
        own = unit(middle.clamp(max=capacity - 1)) == buckets
        low, high = torch.where(own, (middle + 1).minimum(high), low), high.where(own, middle)
    return low.index_add(0, unit(torch.tensor(capacity - 1)), capacity - low)


def assert_exact_table(probabilities):
    table = alias_table(probabilities, probabilities > 0)
    drawn = words_by_bisection(table)
    assert drawn[: len(probabilities)].equal(table.numerators)
    assert table.numerators.sum() == 2**table.bits
    assert (table.numerators > 0).equal(probabilities > 0)
    error = (table.numerators.double() / 2**table.bits - probabilities).abs()
    assert error.sum() < 5e-6 + 2 * len(probabilities) / 2**table.bits


def test_alias_table_gives_each_unit_exactly_its_numerator():
    for _ in range(30):
        size, spread, dead = torch.rand(3).tolist()
        assert_exact_table(skewed(int(600**size), 8 * spread, dead))


@pytest.mark.parametrize(
    "weights",
    [[1], [1, 1], [0, 1], [1, 0, 0], [1] * 64, [1] * 65, [1, 1e-30, 1e-40], [2, 0, 2, 0, 1, 1, 2]],
)
def test_alias_table_at_ties_and_extremes(weights):
    assert_exact_table(torch.tensor(weights) / sum(weights))


def test_alias_table_reaches_every_one_of_many_skewed_units():
    assert_exact_table(skewed(2**18 + 1))


def test_counts_are_multinomial():
    probabilities = torch.tensor([0.4, 0.05, 0.25, 0.2, 0.1], dtype=torch.float64)
    masks = MultinomialDropout(probabilities=probabilities, k=4)(torch.ones(60_000, 5))
    counts = masks * 4 * probabilities
    assert (counts - counts.round()).abs().max() < 1e-4
    assert fit_to_multinomial(counts, 4, probabilities) > ALPHA
    assert fit_to_multinomial(counts, 4, [0.38, 0.05, 0.27, 0.2, 0.1]) < ALPHA


@pytest.mark.parametrize("sampler", ["multinomial", "bernoulli"])
def test_rows_are_independent(sampler):
    masks = MultinomialDropout(sampler=sampler)(torch.ones(200, 4096))
    assert (torch.corrcoef(masks) - torch.eye(200)).abs().max() < 5.5 / 4096**0.5


@pytest.mark.parametrize(("n_units", "k"), [(3000, 1500), (2**18 + 5, 100_000)])
def test_totals_over_many_units_fit_their_probabilities(n_units, k):
    probabilities = skewed(n_units, spread=1.0, dead=0)
    masks = MultinomialDropout(probabilities=probabilities, k=k)(torch.ones(4, n_units))
    counts = (masks * k * probabilities).round().double()
    assert counts.sum(1).tolist() == [k] * 4
    groups = probabilities.argsort().tensor_split(50)
    observed = torch.stack([counts[:, group].sum() for group in groups])
    expected = torch.stack([probabilities[group].double().sum() for group in groups])
    assert stats.chisquare(observed, expected / expected.sum() * 4 * k).pvalue > ALPHA


@pytest.mark.parametrize("k", [32_767, 32_768, 200_000])
def test_counts_too_large_for_two_bytes_survive_to_backward(k):
    probabilities = torch.tensor([0.99999, 0.0, 0.00001], dtype=torch.float64)
    x = torch.ones(3, 3, dtype=torch.float64, requires_grad=True)
    masks = MultinomialDropout(probabilities=probabilities, k=k)(x)
    masks.sum().backward()
    assert x.grad.equal(masks)
    assert (masks * k * probabilities).round().sum(1).tolist() == [k] * 3
    assert masks[:, 1].tolist() == [1] * 3


@pytest.mark.slow
def test_more_units_than_torch_multinomial_allows():
    n_units = 2**24 + 1
    masks = MultinomialDropout(k=1000)(torch.ones(1, n_units))
    assert (masks * 1000 / n_units).round().sum() == 1000
    assert masks[0, n_units // 2 :].mean() == pytest.approx(1, abs=0.15)


def test_mean_and_covariance_follow_equation_5():
    x = torch.tensor([1.0, -2.0, 0.5, 3.0, -1.0, 0.7], dtype=torch.float64)
    noisy = EvolutionalDropout(0.5)(x.repeat(100_000, 1))
    covariance = ((x**2 / (x.abs() / x.abs().sum())).diag() - x.outer(x)) / 3
    assert ((noisy.mean(0) - x).abs() < 4 * (covariance.diag() / len(noisy)).sqrt()).all()
    torch.testing.assert_close(noisy.T.cov(), covariance, atol=0.04, rtol=0.02)


def test_keep_probabilities_match_a_root_finder():
    for _ in range(30):
        probabilities = skewed(40, spread=2.0).double()
        live, k = probabilities > 0, int(torch.randint(1, 50, ()))
        expected = torch.ones_like(probabilities)
        if k < live.sum():
            c = optimize.brentq(
                lambda c, p=probabilities, k=k: float((c * p).clamp(max=1).sum()) - k, 0, 1e12
            )
            expected[live] = (c * probabilities[live]).clamp(0.05, 1)
        torch.testing.assert_close(keep_probabilities(probabilities, k, 0.05), expected)


def test_bernoulli_units_are_independent_with_chances_between_the_floor_and_one():
    layer = MultinomialDropout(probabilities=[20, 1, 3, 0, 4], k=2, sampler="bernoulli")
    # At the rate of 3/5 that k implies, the floor is 1/4, which lifts the second unit from 1/8.
    keep = torch.tensor([1, 1 / 4, 3 / 8, 1, 1 / 2])
    noisy = layer(torch.ones(100_000, 5))
    torch.testing.assert_close(noisy, (noisy > 0) / keep)
    torch.testing.assert_close(noisy.mean(0), torch.ones(5), atol=0.035, rtol=0)
    torch.testing.assert_close(noisy.T.cov(), (1 / keep - 1).diag(), atol=0.05, rtol=0.03)


def test_bernoulli_keeps_k_units_even_when_few_of_many():
    noisy = MultinomialDropout(k=2, sampler="bernoulli")(torch.ones(20, 400_000))
    assert noisy.max() == pytest.approx(200_000, rel=1e-4)
    assert 20 <= noisy.count_nonzero() <= 62
