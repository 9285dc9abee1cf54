"""The signed grid, against llama.cpp's `gguf` package and a loop written from its definition."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from lightning_sdr import Rounding, round_weights
from lightning_sdr.formats.integers import integer_weights

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
every_width = pytest.mark.parametrize("bits", range(2, 9))


def layer_of(weight):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight.clone())
    return layer


def rounded(weight, bits=4):
    round_weights(layer := layer_of(weight), Rounding(bits, group_size=32, grid="signed"))
    return layer.weight.detach()


def awkward_groups(dtype=torch.float32, powers=(-12, 3.5)):
    """Rows of every size, with ties for the largest weight and weights between two levels."""
    weight = torch.randn(1200, 32)
    weight[::2] = weight[::2].mul(4).round().clamp(-8, 8) / 8
    weight[::4, 5], weight[::4, 9] = 1.0, -1.0
    weight[::8] *= -1
    weight[1::6] *= 10 ** torch.empty(200, 1).uniform_(*powers)
    weight[::6] *= 2.0 ** torch.randint(-30, 10, (200, 1))
    weight[3], weight[5], weight[9, 1:], weight[11] = 0.0, -0.0, 0.0, 0.3
    return weight.to(dtype)


def test_4_bits_in_groups_of_32_are_q4_0():
    gguf = pytest.importorskip("gguf")
    weight, kind = awkward_groups(), gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(weight.numpy(), kind)
    assert np.array_equal(rounded(weight), gguf.dequantize(blocks, kind))
    (record,) = integer_weights(layer_of(weight), Rounding(4, group_size=32, grid="signed"))
    assert np.array_equal(record.scales, blocks[:, :2].copy().view(np.float16))
    again = gguf.dequantize(gguf.quantize(rounded(weight).numpy(), kind), kind)
    assert np.array_equal(again, rounded(weight))


@every_width
def test_each_width_follows_the_definition(bits):
    # Few digits and powers of two keep the loop's doubles equal to float32.
    weight, top = torch.randint(-255, 256, (40, 32)) / 256, 2 ** (bits - 1)
    weight[:20, 7], weight[10:, 20] = 1.0, -1.0
    for group, got in zip(weight.tolist(), rounded(weight, bits).tolist(), strict=True):
        scale = max(group, key=abs) / -top
        assert got == [min(math.floor(value / scale + 0.5), top - 1) * scale for value in group]


@every_width
@every_dtype
def test_rounding_twice_changes_nothing(dtype, bits):
    once = rounded(awkward_groups(dtype), bits)
    assert once.isfinite().all()
    assert torch.equal(rounded(once, bits), once)


@every_width
@every_dtype
def test_the_record_is_the_same_before_and_after_rounding(dtype, bits):
    weight, rule = awkward_groups(dtype), Rounding(bits, group_size=32, grid="signed")
    for start in (weight, rounded(weight, bits)):
        (record,) = integer_weights(layer_of(start), rule)
        assert torch.equal(record.values(), rounded(weight, bits))
        assert torch.equal(record.scales.half().float(), record.scales)
        top = 2 ** (bits - 1)
        assert set(record.integers.unique().tolist()) <= set(range(-top, top))


@every_width
@every_dtype
def test_groups_beyond_the_scales_range_stay_finite_and_settle(dtype, bits):
    limits = torch.finfo(dtype)
    sizes = torch.tensor([limits.tiny / 4, limits.tiny, 1e-7, 3e4, min(limits.max / 2.1, 1e8)])
    weight = (torch.rand(5, 32).mul(2).sub(1) * sizes[:, None]).to(dtype)
    once = rounded(weight, bits)
    assert once.isfinite().all()
    assert torch.equal(rounded(once, bits), once)
