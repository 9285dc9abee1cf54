import pytest
import torch
from torch.nn import functional

from lightning_sdr.dropout import (
    DataDependentDropout,
    MultinomialDropout,
    dropout_regularizer,
    dropout_second_moment,
)


@pytest.fixture
def x():
    return torch.randn(10, 6, dtype=torch.float64) * torch.tensor([3, 1, 0.3, 2, 0.1, 1])


@pytest.mark.parametrize("weights", [None, [5, 1, 1, 2, 1, 3], [5, 0, 1, 2, 1, 0]])
def test_both_formulas_match_the_layer_s_samples(x, weights):
    noisy = MultinomialDropout(probabilities=weights)(x.repeat(20_000, 1))
    squares = noisy.square().sum(1)
    standard_error = squares.std() / len(squares) ** 0.5
    assert (dropout_second_moment(x, weights) - squares.mean()).abs() < 4 * standard_error

    # The mean of both labels' losses has no first-order term, and so little sampling error.
    def loss(logits):
        return (functional.softplus(logits) + functional.softplus(-logits)).mean() / 2

    weight = 0.003 * torch.randn(6, dtype=torch.float64)
    added = loss(noisy @ weight) - loss(x @ weight)
    assert (dropout_regularizer(x, weight, weights) / added - 1).abs() < 0.04


def test_regularizer_is_equation_4_written_out(x):
    probabilities = torch.rand(6, dtype=torch.float64).softmax(0)
    weight = torch.randn(6, dtype=torch.float64, requires_grad=True)
    expected = 0
    for row in x:
        q = (weight @ row).sigmoid()
        covariance = ((row**2 / probabilities).diag() - row.outer(row)) / 5
        expected += q * (1 - q) * (weight @ covariance @ weight) / 2 / len(x)
    ours = dropout_regularizer(x, weight, probabilities, k=5)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(r, weight) for r in (ours, expected)))


def test_second_moment_is_least_at_the_data_dependent_probabilities(x):
    best = DataDependentDropout.from_data(x).probabilities
    least = dropout_second_moment(x, best)
    moments = x.square().mean(0)
    torch.testing.assert_close(least, (moments.sqrt().sum() ** 2 + 2 * moments.sum()) / 3)
    for _ in range(30):
        assert dropout_second_moment(x, best * (0.1 * torch.randn(6)).exp()) > least


def test_rate_zero_adds_nothing(x):
    torch.testing.assert_close(dropout_second_moment(x, p=0), x.square().sum(1).mean())
    assert dropout_regularizer(x, torch.ones(6), p=0) == 0


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_data_gives_the_dense_values(x, layout):
    x, weight = x.relu(), torch.randn(1, 6)
    sparse = x.to_sparse(layout=layout)
    torch.testing.assert_close(dropout_second_moment(sparse), dropout_second_moment(x))
    torch.testing.assert_close(dropout_regularizer(sparse, weight), dropout_regularizer(x, weight))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(6)}, "x must be a matrix"),
        ({"weight": torch.ones(5)}, "weight must have 6 entries"),
        ({"probabilities": [1, 2]}, "probabilities must have 6 entries"),
        ({"p": 1}, "p must be below 1"),
        ({"k": 0}, "k must be an integer"),
    ],
)
def test_bad_arguments_are_named(x, change, message):
    with pytest.raises(ValueError, match=message):
        dropout_regularizer(**{"x": x, "weight": torch.ones(6)} | change)
