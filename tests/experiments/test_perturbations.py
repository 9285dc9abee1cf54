from copy import deepcopy

import pytest
import torch
from torch import nn

from lightning_sdr.experiments.run.perturbations import add_noise, round_to_bits


@pytest.mark.parametrize("bits", [9, 12])
@pytest.mark.parametrize(
    ("make", "axis"),
    [
        (lambda: nn.Linear(30, 5), 0),
        (lambda: nn.Conv2d(4, 6, 3), 0),
        (lambda: nn.ConvTranspose2d(4, 6, 3), 1),
    ],
)
def test_rounding_past_eight_bits_equals_torchs_own_per_channel_quantizer(make, axis, bits):
    layer = make()
    weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    top = 2 ** (bits - 1) - 1
    scales = weight.transpose(0, axis).flatten(1).abs().amax(1) / top
    zeros = torch.zeros(len(scales), dtype=torch.int32)
    round_to_bits(layer, bits, None)
    expected = torch.fake_quantize_per_channel_affine(weight, scales, zeros, axis, -top, top)
    torch.testing.assert_close(layer.weight, expected)
    assert torch.equal(layer.bias, bias)


def test_a_channel_of_zeros_stays_zero():
    layer = nn.Embedding(3, 4, padding_idx=0)
    round_to_bits(layer, 9, None)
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
