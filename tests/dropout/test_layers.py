import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_sdr.dropout import DataDependentDropout, EvolutionalDropout, MultinomialDropout

samplers = pytest.mark.parametrize("sampler", ["multinomial", "bernoulli"])


def optimum(x, dims=0):
    roots = x.double().square().mean(dims).sqrt().flatten()
    return (roots / roots.sum()).float()


@pytest.mark.parametrize("layer_class", [EvolutionalDropout, MultinomialDropout])
def test_edge_rates_and_evaluation_behave_as_in_standard_dropout(layer_class):
    x = torch.randn(4, 6)
    assert isinstance(layer_class(), nn.Dropout)
    assert layer_class(0.0, k=2)(x) is x
    assert layer_class().eval()(x) is x
    assert layer_class(1.0)(x).equal(torch.zeros(4, 6))
    assert layer_class()(x[:0]).shape == (0, 6)


@pytest.mark.parametrize(
    ("shape", "units", "others", "mask_shape"),
    [
        ((5, 8), None, 0, (5, 8)),
        ((5, 3, 8), None, (0, 1), (15, 8)),
        ((5, 3, 8), "element", 0, (5, 24)),
        ((5, 6, 8), "channel", (0, 2), (5, 6)),
        ((5, 4, 2, 3), None, 0, (5, 24)),
        ((5, 4, 2, 3), "channel", (0, 2, 3), (5, 4)),
        ((5, 4, 2, 6), "last", (0, 1, 2), (40, 6)),
        ((70, 4100), None, 0, (70, 4100)),
    ],
)
def test_each_row_draws_half_its_units_by_the_batch_s_moments(shape, units, others, mask_shape):
    x = torch.rand(shape) + 0.1
    layer = EvolutionalDropout(0.5, units=units)
    masks = (layer(x) / x).reshape(*mask_shape, -1)
    torch.testing.assert_close(layer.probabilities, optimum(x, others))
    torch.testing.assert_close(masks, masks[..., :1].expand_as(masks))
    k = mask_shape[1] // 2
    counts = masks[..., 0] * k * optimum(x, others)
    torch.testing.assert_close(counts, counts.round(), atol=1e-3, rtol=0)
    assert counts.round().sum(1).eq(k).all()


def test_rate_is_read_at_every_call_and_leaves_at_least_one_draw():
    layer, x = MultinomialDropout(0.0), torch.ones(50, 10)
    layer.p = 0.999
    assert layer(x).count_nonzero(1).eq(1).all()


@samplers
def test_backward_uses_the_mask_and_nothing_flows_through_the_probabilities(sampler):
    x, upstream = (torch.rand(6, 10) + 0.1).requires_grad_(), torch.randn(6, 10)
    noisy = EvolutionalDropout(sampler=sampler)(x)
    noisy.backward(upstream)
    torch.testing.assert_close(x.grad, upstream * noisy / x)


@samplers
def test_second_derivatives_and_torch_func(sampler):
    def loss(x):
        torch.manual_seed(1)
        return MultinomialDropout(sampler=sampler)(x).pow(3).sum()

    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(loss, x)
    torch.testing.assert_close(torch.func.grad(loss)(x), torch.autograd.grad(loss(x), x)[0])


@samplers
def test_silent_units_get_mask_one(sampler):
    x = torch.randn(8, 6) * torch.tensor([1, 0, 1, 1, 0, 1])
    EvolutionalDropout(sampler=sampler)(x.requires_grad_()).sum().backward()
    assert x.grad[:, [1, 4]].eq(1).all()


@samplers
def test_all_zero_batch_gives_zeros_so_a_zero_initialised_layer_learns(sampler):
    x = torch.zeros(8, 6, requires_grad=True)
    noisy = EvolutionalDropout(sampler=sampler)(x)
    noisy.sum().backward()
    assert noisy.eq(0).all()
    assert x.grad.eq(1).all()


@samplers
@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_non_finite_input_passes_on(sampler, bad):
    x = torch.randn(8, 6)
    x[2, 3] = bad
    assert EvolutionalDropout(sampler=sampler)(x).isfinite().equal(x.isfinite())


def test_from_data_is_the_same_for_a_tensor_and_for_its_batches():
    x = torch.randn(50, 7) * torch.arange(7)
    loader = DataLoader(TensorDataset(x, torch.zeros(50)), batch_size=16)
    for data in [x, loader, iter(x.split(9)), x.to_sparse(), [x[:9].to_sparse(), x[9:]]]:
        layer = DataDependentDropout.from_data(data, p=0.4)
        torch.testing.assert_close(layer.probabilities, optimum(x))
        assert layer.p == 0.4


def test_from_data_takes_byte_images_by_channel():
    images = torch.randint(256, (9, 3, 4, 4), dtype=torch.uint8)
    layer = DataDependentDropout.from_data(images, units="channel")
    torch.testing.assert_close(layer.probabilities, optimum(images, (0, 2, 3)))


def test_fixed_probabilities_are_saved_and_stay_float32():
    layer = MultinomialDropout(probabilities=[1, 1e-9, 3])
    expected = torch.tensor([0.25, 2.5e-10, 0.75])
    torch.testing.assert_close(
        copy.deepcopy(layer).half().probabilities, expected, atol=0, rtol=1e-6
    )
    other = DataDependentDropout()
    other.load_state_dict(layer.state_dict())
    torch.testing.assert_close(other.probabilities, expected)


def test_evolutional_layer_has_no_state_to_save():
    layer = EvolutionalDropout()
    layer(torch.randn(4, 4))
    assert not layer.state_dict()
    assert not list(layer.buffers())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p": 1.5}, r"p must be a number in \[0, 1\], got 1.5"),
        ({"p": float("nan")}, "p must be"),
        ({"k": 0}, "k must be an integer of at least 1"),
        ({"k": 2.5}, "k must be an integer"),
        ({"units": "rows"}, "units must be one of"),
        ({"sampler": "poisson"}, "sampler must be one of"),
        ({"probabilities": [1, -1]}, "not negative, got -1"),
        ({"probabilities": [1, float("inf")]}, "must be finite"),
        ({"probabilities": [0, 0]}, "at least one value above 0"),
        ({"probabilities": []}, "at least one value above 0"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        MultinomialDropout(**options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "at least one value other than 0"),
        (torch.zeros(3, 2), "at least one value other than 0"),
        (torch.tensor([[1, float("nan")]]), "finite"),
        ([torch.ones(2, 3), torch.ones(2, 4)], "same units in every batch, got 3 and 4"),
        ([{"x": torch.ones(2, 3)}], "batch of type dict"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        DataDependentDropout.from_data(data)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"3 entries, but an input of shape \(2, 4\) has 4 units"):
        MultinomialDropout(probabilities=[1, 2, 3])(torch.ones(2, 4))
    with pytest.raises(ValueError, match="floating-point"):
        EvolutionalDropout()(torch.ones(2, 4, dtype=torch.long))
