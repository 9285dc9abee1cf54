"""Goodness-of-fit tests for the samplers' counts."""

from collections import Counter

import pytest
import torch
from scipy import stats

ALPHA = 1e-3


def outcomes(counts):
    return Counter(map(tuple, counts.round().long().tolist()))


def fit_to_multinomial(counts, k, probabilities):
    """Return the chi-square p-value of whole rows of counts, so that dependence matters too."""
    law = stats.multinomial(k, [float(chance) for chance in probabilities])
    seen = outcomes(counts)
    assert {sum(row) for row in seen} == {k}
    expected = dict(zip(seen, law.pmf(list(seen)) * len(counts), strict=True))
    common = [row for row in seen if expected[row] >= 10]
    observed, wanted = [seen[row] for row in common], [expected[row] for row in common]
    if (rest := len(counts) - sum(wanted)) > 1e-6:
        observed, wanted = [*observed, len(counts) - sum(observed)], [*wanted, rest]
    return stats.chisquare(observed, wanted).pvalue


def fit_to_each_other(first, second):
    first, second = outcomes(first), outcomes(second)
    common = [row for row, count in (first + second).items() if count >= 20]
    table = [[seen[row] for row in common] for seen in (first, second)]
    return stats.chi2_contingency(table).pvalue


def seeded_pass(layer, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    noisy = layer(x)
    return noisy, torch.autograd.grad(noisy.sum(), x)[0]


def assert_right_law(layer, sampler, device="cpu"):
    probabilities = torch.tensor([4, 3, 2, 1], dtype=torch.float64) / 10
    x = probabilities.float().repeat(20_000, 1).to(device)
    noisy, mask = (result.detach().cpu() for result in seeded_pass(layer, x))
    torch.testing.assert_close(noisy, mask * x.cpu())
    if sampler == "multinomial":
        assert fit_to_multinomial(mask.double() * 2 * probabilities, 2, probabilities) > ALPHA
    else:
        keep = torch.tensor([0.8, 0.6, 0.4, 1 / 3], dtype=torch.float64)  # The last is the floor.
        torch.testing.assert_close((mask > 0).double().mean(0), keep, atol=0.015, rtol=0)
        assert mask.mean() == pytest.approx(1, abs=0.02)
