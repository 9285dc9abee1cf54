"""By default, evolutional dropout is never far harsher than the dropout that it replaces."""

import copy

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from lightning_sdr.dropout import EvolutionalDropout, inject_evolutional_dropout
from tests.dropout.laws import seeded_pass
from tests.helpers import FIXTURES


def injected(layer, **options):
    return inject_evolutional_dropout(nn.Sequential(layer), **options).layers["0"]


def assert_same_masks(layer, other, x):
    torch.testing.assert_close(seeded_pass(layer, x), seeded_pass(other, x), atol=0, rtol=0)


def test_the_sampler_follows_the_rate_even_as_a_schedule_changes_it():
    original, x = nn.Dropout(0.5), torch.randn(8, 40)
    layer = injected(original)
    for p, sampler in [(0.5, "multinomial"), (0.29, "bernoulli"), (0.3, "multinomial")]:
        original.p = p
        assert layer.sampler == sampler
        assert_same_masks(layer, EvolutionalDropout(p, sampler=sampler), x)


def test_each_layer_has_its_own_sampler_unless_one_is_named():
    def samplers(**options):
        model = nn.Sequential(nn.Dropout(0.1), nn.Dropout2d(0.5))
        return [m.sampler for m in inject_evolutional_dropout(model, **options).layers.values()]

    assert samplers() == ["bernoulli", "multinomial"]
    assert samplers(p=0.2, after="0") == ["bernoulli"]
    assert samplers(sampler="bernoulli") == ["bernoulli"] * 2


@pytest.mark.parametrize("p", [0.05, 0.1, 0.2, 0.3, 0.5])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (nn.Dropout, (64, 400)),
        (nn.Dropout, (1, 20_000)),
        (nn.Dropout, (1, 100, 200)),
        (nn.Dropout, (16, 20, 8, 8)),
        (nn.Dropout2d, (64, 200, 2, 2)),
    ],
)
def test_noise_is_bounded_by_that_of_standard_dropout(p, kind, shape):
    x = torch.randn(shape)
    added = (injected(kind(p))(x) - x).square().sum() / x.square().sum()
    assert 0.3 < added / (p / (1 - p)) < 1.15 * (1 if p < 0.3 else 1 / p)


@pytest.mark.parametrize(
    ("sampler", "shape", "rows"),
    [
        (None, (7, 600), "fewer than 8 rows"),
        (None, (2, 3, 600), "fewer than 8 rows"),
        (None, (1, 6, 10, 10), "fewer than 8 rows"),
        ("multinomial", (1, 600), "a single row"),
        ("bernoulli", (600,), "a single row"),
    ],
)
def test_too_few_rows_get_standard_dropout_and_that_is_said_once(sampler, shape, rows):
    layer, x = EvolutionalDropout(0.4, sampler=sampler), torch.randn(shape)
    with pytest.warns(UserWarning, match=f"standard dropout on batches of {rows}") as caught:
        masks = [seeded_pass(layer, x)[1] for _ in range(2)]
    assert len(caught) == 1
    assert masks[0].shape == shape
    assert masks[0].unique().tolist() == pytest.approx([0, 1 / 0.6], rel=1e-4)
    assert masks[0].mean() == pytest.approx(1, abs=0.12)
    torch.testing.assert_close(layer.probabilities, torch.full((600,), 1 / 600))


def test_a_scalar_and_a_sparse_row_count_as_one_row():
    assert EvolutionalDropout()(torch.tensor(2.0)).equal(torch.tensor(2.0))
    x = torch.rand(1, 100) + 1
    assert (EvolutionalDropout()(x.to_sparse()).to_dense() / x).unique().tolist() == [0, 2]


def test_an_epoch_s_small_last_batch_is_quiet():
    layer = injected(nn.Dropout(0.5))
    layer(torch.randn(8, 50))
    assert seeded_pass(layer, torch.randn(3, 50))[1].unique().tolist() == [0, 2]


def test_a_network_learns_from_batches_of_two():
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    hidden = [nn.Linear(64, 128), nn.Tanh(), nn.Dropout(), nn.Linear(128, 128), nn.Tanh()]
    model = nn.Sequential(*hidden, nn.Dropout(), nn.Linear(128, 10))
    inject_evolutional_dropout(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.006, momentum=0.9)
    for batch in torch.randint(len(digits), (400, 2)):
        optimizer.zero_grad()
        functional.cross_entropy(model(pixels[batch]), digits[batch]).backward()
        optimizer.step()
    assert model.eval()(pixels).argmax(1).eq(digits).float().mean() > 0.75


def test_copies_and_the_first_release_s_pickles_keep_their_sampler():
    twin = copy.deepcopy(injected(nn.Dropout(0.5)))
    twin.p = 0.1
    assert twin.sampler == "bernoulli"
    stored = torch.load(FIXTURES / "evolutional-dropout-layer-v1.pt", weights_only=False)
    assert_same_masks(stored, EvolutionalDropout(0.1, sampler="multinomial"), torch.randn(8, 40))
