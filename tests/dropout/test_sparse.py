import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_sdr.dropout import DataDependentDropout, EvolutionalDropout, MultinomialDropout
from lightning_sdr.dropout.sparse import sparse_counts
from tests.dropout.laws import ALPHA, fit_to_each_other, fit_to_multinomial

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
samplers = pytest.mark.parametrize("sampler", ["multinomial", "bernoulli"])
layouts = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])


def test_counts_are_multinomial_with_one_bin_for_the_absent_features():
    patterns = [[0.3], [0.1, 0.2, 0.05, 0.3, 0.15], [0.5, 0.25, 0.125]]
    n = 15_000
    lengths = torch.tensor([len(pattern) for pattern in patterns])
    rows = 2 * torch.arange(3 * n).repeat_interleave(lengths.repeat(n))
    flat = torch.tensor([value for pattern in patterns for value in pattern])
    by_pattern = sparse_counts(rows, flat.repeat(n), 3).view(n, -1).split(lengths.tolist(), 1)
    for pattern, counts in zip(patterns, by_pattern, strict=True):
        with_rest = torch.cat([counts, 3 - counts.sum(1, keepdim=True)], 1)
        assert fit_to_multinomial(with_rest, 3, [*pattern, 1 - sum(pattern)]) > ALPHA


def test_counts_at_a_huge_k_have_the_binomial_s_mean_and_variance():
    n, k = 10_000, 700_000
    probabilities = torch.tensor([1e-6, 1e-3, 0.2], dtype=torch.float64)
    counts = sparse_counts(torch.arange(n).repeat_interleave(3), probabilities.repeat(n), k)
    standard = (counts.view(n, 3) - k * probabilities) / (
        k * probabilities * (1 - probabilities)
    ).sqrt()
    assert standard.mean(0).abs().max() < 0.04
    assert (standard.var(0) - 1).abs().max() < 0.07


@samplers
@pytest.mark.parametrize("weights", [None, [5, 1, 2, 0, 3, 1, 4, 2]])
def test_sparse_masks_have_the_dense_law(sampler, weights):
    layer = MultinomialDropout(0.6, probabilities=weights, sampler=sampler)
    x = torch.tensor([1.0, 0, 1, 1, 0, 0, 1, 0]).repeat(20_000, 1)
    dense, sparse = layer(x), layer(x.to_sparse()).to_dense()
    one_draw = dense.where(dense > 0, torch.inf).amin(0)
    torch.testing.assert_close(
        sparse.where(sparse > 0, torch.inf).amin(0), one_draw, rtol=1e-3, atol=0
    )
    assert fit_to_each_other(dense / one_draw, sparse / one_draw) > ALPHA


@samplers
@layouts
def test_layout_entries_and_dtype_are_kept(sampler, layout):
    x = torch.randn(30, 20, dtype=torch.float64) * (torch.rand(30, 20) < 0.3)
    x[[0, 7, 29]] = 0
    batch = x.to_sparse(layout=layout)
    for layer in [
        DataDependentDropout.from_data(batch, sampler=sampler),
        EvolutionalDropout(sampler=sampler),
    ]:
        noisy = layer(batch)
        assert (noisy.layout, noisy.dtype, noisy.shape) == (layout, x.dtype, x.shape)
        assert noisy.to_sparse_coo().indices().equal(x.to_sparse().indices())
        assert 0 < noisy.to_dense().count_nonzero() < x.count_nonzero()
        torch.testing.assert_close(layer.probabilities, x.norm(dim=0) / x.norm(dim=0).sum())


@layouts
def test_empty_batch_and_rate_one(layout):
    for p, x in [(0.5, torch.zeros(3, 4)), (1.0, torch.ones(3, 4))]:
        noisy = MultinomialDropout(p)(x.to_sparse(layout=layout))
        assert noisy.layout == layout
        assert noisy.to_dense().equal(torch.zeros(3, 4))


def test_repeated_entries_share_one_mask_and_gradients_pass():
    values = torch.ones(3, requires_grad=True)
    x = torch.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], values, (2, 3), check_invariants=True)
    noisy = MultinomialDropout(k=50)(x).to_dense()
    noisy.sum().backward()
    torch.testing.assert_close(values.grad, noisy[[1, 0, 1], [2, 0, 2]] / torch.tensor([2, 1, 2]))


def test_cached_keep_chances_follow_the_probabilities_and_the_rate():
    layer = MultinomialDropout(probabilities=[1, 1, 1, 1], sampler="bernoulli")
    x = torch.ones(200, 4).to_sparse()
    assert layer(x).values().max() == 2
    layer.p = 0.75
    assert layer(x).values().max() == 4
    layer.load_state_dict({"probabilities": torch.tensor([0.125, 0.125, 0.25, 0.5])})
    assert layer(x).values().max() == pytest.approx(7)  # The floor of 1/7 is above 1/8.
    layer.p = 0.8  # Still one draw, but a floor of 1/9.
    assert layer(x).values().max() == 8


class LargestResult(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.layout == torch.strided:
            self.size = max(self.size, result.numel())
        return result


@samplers
@pytest.mark.parametrize("uniform", [False, True])
def test_a_step_makes_nothing_as_large_as_the_width(sampler, uniform):
    width = 100_000
    indices = [[0, 0, 1], [5, width - 1, 9]]
    x = torch.sparse_coo_tensor(indices, torch.ones(3), (2, width), check_invariants=True)
    layer = MultinomialDropout(
        probabilities=None if uniform else torch.rand(width), sampler=sampler
    )
    layer(x)
    with LargestResult() as largest:
        layer(x)
    assert 0 < largest.size < 10


@pytest.mark.parametrize("x", [torch.ones(2, 2, 2).to_sparse(), torch.ones(2, 2).to_sparse(1)])
def test_other_sparse_shapes_are_refused(x):
    with pytest.raises(ValueError, match="COO or CSR matrix"):
        MultinomialDropout()(x)
