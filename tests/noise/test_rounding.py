"""`Rounding` against torchao itself, and the last step to a small model."""

import copy
import random

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_sdr import RelativeNoise, Rounding, WeightNoise, round_weights, to_torchao
from tests.helpers import assert_same, needs, snapshot
from tests.noise.support import backward, by_torchao, draw, network


def rounded(layer, *arguments, **options):
    return draw(layer, WeightNoise(layer, rule=Rounding(*arguments, **options)))["weight"]


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("group_size", [None, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_bit_equals_torchaos(bits, group_size, dtype):
    layers = [nn.Linear(520, 300), nn.Conv2d(16, 5, 3), nn.Embedding(9, 16, padding_idx=1)]
    layers.append(nn.Conv2d(16, 5, 3).to(memory_format=torch.channels_last))
    for layer in layers:
        weight = layer.to(dtype).weight.detach().normal_()
        weight[0], weight[2] = 0, weight[2] * 1e-3
        weight[3] = weight[3].mul(4).round() / 4  # Many land half-way between two levels.
        ours, theirs = (
            rounded(layer, bits, group_size=group_size),
            by_torchao(weight, bits, group_size),
        )
        assert torch.equal(ours, theirs)
        assert torch.equal(ours.signbit(), theirs.signbit())


@pytest.mark.parametrize("group_size", [None, 4])
def test_layers_that_lie_the_other_way(group_size):
    for layer in (Conv1D(500, 400), nn.ConvTranspose2d(8, 6, 3)):
        expected = by_torchao(layer.weight.transpose(0, 1), 3, group_size).transpose(0, 1)
        assert torch.equal(rounded(layer, 3, group_size=group_size), expected)
    grouped = nn.ConvTranspose2d(16, 6, 3, groups=2)
    blocks = [by_torchao(b.transpose(0, 1), 3, group_size) for b in grouped.weight.chunk(2)]
    assert torch.equal(
        rounded(grouped, 3, group_size=group_size), torch.cat(blocks, 1).transpose(0, 1)
    )


def test_other_convolutions_are_rounded_as_conv2d_is():
    for layer in (nn.Conv1d(8, 4, 3), nn.Conv3d(8, 4, 2)):
        expected = by_torchao(layer.weight.flatten(2)[..., None], 4, 4).view_as(layer.weight)
        assert torch.equal(rounded(layer, 4, group_size=4), expected)


def test_vectors_stay_exact_unless_asked_for():
    layer = nn.Linear(4, 12)
    assert torch.equal(draw(layer, WeightNoise(layer, rule=Rounding(2)))["bias"], layer.bias)
    drawn = draw(layer, WeightNoise(layer, rule=Rounding(2, min_dims=1)))
    assert torch.equal(drawn["bias"], by_torchao(layer.bias[None], 2)[0])


def test_tensors_that_the_group_size_does_not_divide_are_named():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Linear(8, 12), nn.Linear(12, 8))
    with pytest.raises(ValueError, match=r"'0\.weight' \(3\), '2\.weight' \(12\).*exclude"):
        WeightNoise(model, rule=Rounding(4, group_size=8))


def test_widths_take_turns_one_an_optimiser_step():
    model = network()
    noise = WeightNoise(model, rule=Rounding((4, 2, 3)))
    for bits in (4, 2, 3, 4):
        for _ in range(2):
            assert torch.equal(draw(model, noise)["0.weight"], by_torchao(model[0].weight, bits))
        backward(model, noise)
        torch.optim.SGD(model.parameters(), 0.01).step()
    expected = by_torchao(model[0].weight, 2)
    with noise.deployed():
        assert torch.equal(model[0].weight, expected)


@pytest.mark.parametrize("seed", range(6))
def test_the_scale_gradient_is_autograds(seed):
    bits, size = random.Random(seed).choice([2, 3, 4]), 4
    layer = nn.Linear(12, 5) if seed % 2 else Conv1D(5, 12)
    as_rows = (lambda weight: weight) if seed % 2 else torch.t
    layer.weight.detach()[0, :2] = 5.0  # Two weights that share the largest magnitude.
    slope = torch.randn_like(layer.weight)
    noise = WeightNoise(layer, rule=Rounding(bits, group_size=size, scale_gradient=True))
    with noise.sampled():
        (layer.weight * slope).sum().backward()
    noise.update()

    exact = layer.weight.detach().clone().requires_grad_()
    groups = as_rows(exact).reshape(5, -1, size)
    scale = groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 0.5)
    scaled = groups * (1 / scale)
    integers = scaled.round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    straight_through = (scaled + (integers - scaled).detach()) * scale
    (straight_through.flatten(1) * as_rows(slope)).sum().backward()
    torch.testing.assert_close(layer.weight.grad, exact.grad)
    assert not torch.allclose(exact.grad, slope)


def test_any_quantizer():
    def float8(weight):
        return weight.to(torch.float8_e4m3fn).to(weight.dtype)

    layer = nn.Linear(9, 9)
    expected = float8(layer.weight.detach())
    assert torch.equal(rounded(layer, quantizer=float8), expected)
    assert round_weights(layer, Rounding(quantizer=float8)) == ["weight"]
    assert torch.equal(layer.weight, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"bits": None},
        {"bits": 1},
        {"bits": 9},
        {"bits": 3.5},
        {"bits": "4"},
        {"bits": ()},
        {"bits": (2, 16)},
        {"bits": [2] * 65},
        {"group_size": 0, "bits": 4},
        {"deploy_bits": 5, "bits": (2, 4)},
        {"quantizer": 3},
        {"quantizer": torch.round, "bits": 4},
    ],
    ids="-".join,
)
def test_bad_input_names_its_argument(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        Rounding(**options)


def test_rounding_twice_moves_nothing_until_the_weights_change():
    layer = nn.Linear(8, 8)
    exact = snapshot(layer.state_dict())
    for _ in range(2):
        round_weights(layer, Rounding(2))
        assert torch.equal(layer.weight, by_torchao(exact["weight"], 2))
    layer.load_state_dict(exact)
    round_weights(layer, Rounding(2))
    assert torch.equal(layer.weight, by_torchao(exact["weight"], 2))


def test_a_failure_while_writing_leaves_the_exact_weights():
    model = network()
    before = snapshot(model.state_dict())
    with pytest.raises(RuntimeError):
        round_weights(model, Rounding(quantizer=lambda weight: weight.view(7, 5).round()))
    with pytest.raises(ValueError, match="one that rounds"):
        round_weights(model, RelativeNoise(0.1))
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("group_size", [None, 8])
@needs("torch", "2.6")
def test_torchaos_model_computes_what_was_trained(group_size):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    gpt = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, **sizes))
    encoder = nn.TransformerEncoderLayer(16, 2, 32)
    convnet = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ConvTranspose2d(8, 2, 3))
    convnet.to(memory_format=torch.channels_last)
    rule = Rounding((2, 3), group_size=group_size, deploy_bits=3)
    for model, inputs, packed in [
        (gpt, torch.randint(20, (1, 8)), "lm_head"),
        (encoder, torch.randn(3, 1, 16), "linear1"),
        (convnet, torch.randn(1, 8, 5, 5), "0"),
    ]:
        with WeightNoise(model.eval(), rule=rule).deployed():
            expected = model(inputs)[0].detach()
        floats = copy.deepcopy(model)
        round_weights(floats, rule)
        assert torch.equal(floats(inputs)[0], expected)
        to_torchao(model, rule)
        assert model.get_submodule(packed).weight.target_dtype == torch.int3
        torch.testing.assert_close(model(inputs)[0].detach(), expected)
