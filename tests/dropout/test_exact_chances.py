"""Boundaries that no sample is large enough to show."""

import pytest
import torch

from lightning_sdr.dropout import MultinomialDropout, dense
from lightning_sdr.dropout.intervals import RANDOM_RANGE


@pytest.mark.parametrize(
    ("n_units", "p", "k"), [(10, 0.9, 1), (10, 0.8, 2), (9, 0.25, 7), (9, 0.2, 7)]
)
def test_the_number_of_draws_is_the_nearest_whole_number(n_units, p, k):
    masks = MultinomialDropout(p)(torch.ones(200, n_units))
    assert masks[masks > 0].min() == pytest.approx(n_units / k)


def test_every_16_bit_word_together_gives_a_mean_of_exactly_one(monkeypatch):
    words = torch.arange(-(2**15), 2**15, dtype=torch.int16).repeat_interleave(4)
    monkeypatch.setattr(dense, "random_words", lambda *_: words)
    layer = MultinomialDropout(probabilities=[1e-9, 1e-4, 0.3, 0.7], k=1, sampler="bernoulli")
    masks = layer(torch.ones(2**16, 4, dtype=torch.float64))
    torch.testing.assert_close(masks.mean(0), torch.ones(4, dtype=torch.float64))


def test_on_an_accelerator_a_unit_is_kept_for_exactly_the_integers_below_its_threshold(monkeypatch):
    drawn = torch.tensor([0, 1, RANDOM_RANGE // 4 - 1, RANDOM_RANGE // 4])[:, None].expand(4, 3)
    monkeypatch.setattr(dense, "random_integers", lambda *_: drawn)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    layer = MultinomialDropout(probabilities=[1e-12, 1, 3], k=1, sampler="bernoulli")
    masks = layer(torch.ones(4, 3))
    assert masks[:, 0].tolist() == pytest.approx([5, 5, 0, 0])  # The floor is 1/5.
    assert masks[:, 1].tolist() == [4, 4, 4, 0]


def test_sparse_rows_keep_everything_when_there_are_more_draws_than_units():
    x = torch.ones(5, 3).to_sparse()
    assert MultinomialDropout(k=7, sampler="bernoulli")(x).to_dense().eq(1).all()
