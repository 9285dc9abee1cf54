from copy import deepcopy

import pytest
import torch
from torch import nn

from lightning_sdr.experiments.records import Probe
from lightning_sdr.experiments.run.scoring import add_noise, round_to_bits


def test_a_channel_of_zeros_stays_zero():
    layer = nn.Embedding(3, 4, padding_idx=0)
    round_to_bits(layer, Probe("test", bits=3, grid="signed"))
    assert layer.weight[0].eq(0).all()


def test_noise_is_relative_to_each_tensor_and_seeded():
    model = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200))
    model[1].weight.data *= 100
    first, again, other = (deepcopy(model) for _ in range(3))
    state = torch.get_rng_state()
    for copy, seed in ((first, 0), (again, 0), (other, 1)):
        add_noise(copy, 0.3, seed)
    for clean, noisy in zip(model, first, strict=True):
        size = (noisy.weight - clean.weight).norm() / clean.weight.norm()
        assert size.item() == pytest.approx(0.3, rel=0.02)
        assert torch.equal(noisy.bias, clean.bias)
    assert torch.equal(first[0].weight, again[0].weight)
    assert not torch.equal(first[0].weight, other[0].weight)
    assert torch.equal(state, torch.get_rng_state())
