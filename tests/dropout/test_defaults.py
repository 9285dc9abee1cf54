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


def test_the_sampler_is_bernoulli_at_every_rate_that_a_schedule_sets():
    original, x = nn.Dropout(0.5), torch.randn(8, 40)
    injected(original)
    for p in [0.5, 0.1, 0.3, 0.9]:
        original.p = p
        assert_same_masks(original, EvolutionalDropout(p, sampler="bernoulli"), x)


def test_surgery_is_bernoulli_and_the_layers_are_the_paper_s_unless_told_otherwise():
    assert injected(nn.Dropout2d(0.5)).sampler == "bernoulli"
    assert injected(nn.Identity(), p=0.5, after="0").sampler == "bernoulli"
    assert injected(nn.Dropout(0.5), sampler="multinomial").sampler == "multinomial"
    assert EvolutionalDropout().sampler == "multinomial"
    assert EvolutionalDropout(sampler=None).sampler == "bernoulli"


@pytest.mark.parametrize("p", [0.1, 0.3, 0.5, 0.9])
@pytest.mark.parametrize("form", ["dense", "sparse", "accelerator"])
def test_the_smallest_units_get_twice_the_variance_of_standard_dropout(p, form, monkeypatch):
    if form == "accelerator":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    x = torch.cat([torch.ones(19), torch.tensor([1e-6])]).repeat(20_000, 1)
    masks = injected(nn.Dropout(p))(x.to_sparse() if form == "sparse" else x).to_dense() / x
    smallest = masks[:, -1]
    # A mask that is 1/q with chance q has the variance 1/q − 1.
    assert smallest.max() - 1 == pytest.approx(2 * p / (1 - p), rel=1e-3)
    assert 1 / masks.max() >= (1 - p) ** 2
    assert smallest.mean() == pytest.approx(1, abs=4 * (2 * p / (1 - p) / len(x)) ** 0.5)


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
    assert 0.3 < added / (p / (1 - p)) < 1.15


@pytest.mark.parametrize("sampler", ["multinomial", None])
@pytest.mark.parametrize("shape", [(1, 600), (600,), (1, 6, 10, 10)])
def test_a_single_row_gets_standard_dropout_and_that_is_said_once(sampler, shape):
    layer, x = EvolutionalDropout(0.4, sampler=sampler), torch.randn(shape)
    with pytest.warns(UserWarning, match="standard dropout on batches of a single row") as caught:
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


@pytest.mark.filterwarnings("error")
def test_an_epoch_s_last_batch_of_one_row_is_quiet():
    layer = injected(nn.Dropout(0.5))
    layer(torch.randn(2, 50))
    assert seeded_pass(layer, torch.randn(1, 50))[1].unique().tolist() == [0, 2]


@pytest.mark.parametrize("p", [0.3, 0.5, 0.7])
def test_small_columns_that_matter_are_learned_beside_large_ones_that_do_not(p):
    labels = torch.randint(2, (2000,))
    x = torch.cat(
        [labels[:, None] - 0.5 + 0.3 * torch.randn(2000, 8), 40 * torch.randn(2000, 8)], 1
    )

    def error(surgery):
        torch.manual_seed(1)
        surgery(model := nn.Sequential(nn.Dropout(p), nn.Linear(16, 2)))
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
        for batch in torch.randint(len(x), (200, 64)):
            optimizer.zero_grad()
            functional.cross_entropy(model(x[batch]), labels[batch]).backward()
            optimizer.step()
            decay.step()
        return model.eval()(x).argmax(1).ne(labels).float().mean()

    assert error(inject_evolutional_dropout) < error(lambda model: None) + 0.02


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
    twin = copy.deepcopy(injected(nn.Dropout(0.5), sampler="multinomial"))
    assert twin.sampler == "multinomial"
    stored = torch.load(FIXTURES / "evolutional-dropout-layer-v1.pt", weights_only=False)
    assert_same_masks(stored, EvolutionalDropout(0.1, sampler="multinomial"), torch.randn(8, 40))


def test_a_model_that_was_pickled_with_its_layers_exchanged_still_runs():
    stored = torch.load(FIXTURES / "evolutional-dropout-model-v2.pt", weights_only=False)
    expected = nn.Sequential(
        EvolutionalDropout(0.5, units="channel", sampler="bernoulli"),
        EvolutionalDropout(0.2, sampler="bernoulli"),
    )
    assert_same_masks(stored, expected, torch.randn(8, 6, 3, 3))
