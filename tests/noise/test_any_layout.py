"""Each rule against formulas for one channel or group at a time, on layers of random shapes."""

import copy
import random

import pytest
import torch
from torch import nn

from lightning_sdr import AnalogNoise, RelativeNoise, Rounding, WeightNoise
from tests.noise.support import by_torchao, draw


class Experts(nn.Module):
    def __init__(self, shape, is_transposed):
        super().__init__()
        self.stack, self.is_transposed = nn.Parameter(torch.randn(shape)), is_transposed


def mixed_model(rng):
    def size():
        return 4 * rng.randint(1, 6)

    layers = [
        *(nn.Linear(size(), rng.randint(1, 30)) for _ in range(4)),
        nn.Conv2d(size(), 5, 3).to(memory_format=torch.channels_last),
        nn.ConvTranspose2d(size(), 6, 2, groups=2),
        nn.Embedding(11, size(), padding_idx=3),
        Experts((3, size(), size()), rng.random() < 0.5),
    ]
    return nn.Sequential(*rng.sample(layers, len(layers)))


def output_channels(layer, tensor):
    """Yield a view of each output channel of a tensor like the weight, with its inputs last."""
    if isinstance(layer, nn.ConvTranspose2d):
        for block in tensor.chunk(layer.groups):
            yield from (block[:, output].movedim(0, -1) for output in range(block.shape[1]))
    elif isinstance(layer, Experts):
        yield from (row for each in (tensor.mT if layer.is_transposed else tensor) for row in each)
    else:
        yield from (channel.movedim(0, -1) for channel in tensor)


def matrices(model):
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            yield name, model[int(name.split(".")[0])], weight.detach()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("rule", "size"),
    [
        (RelativeNoise(0.2, per="channel"), lambda channel: channel.square().mean().sqrt()),
        (AnalogNoise(0.2), lambda channel: channel.abs().max()),
    ],
)
def test_sigma_follows_each_output_channel(rule, size, seed):
    model = mixed_model(random.Random(seed))
    sigma = WeightNoise(model, rule=rule).sigma
    for name, layer, weight in matrices(model):
        pairs = zip(*(output_channels(layer, t) for t in (weight, sigma[name])), strict=True)
        for channel, own in pairs:
            torch.testing.assert_close(own, 0.2 * size(channel).expand_as(own))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("per", ["channel", "tensor"])
def test_clipping_follows_the_standard_deviation(per, seed):
    model = mixed_model(random.Random(seed))
    expected = copy.deepcopy(model)
    WeightNoise(model, rule=AnalogNoise(0.1, clip=1.2, clip_per=per)).after_step()
    for _, layer, weight in matrices(expected):
        for part in output_channels(layer, weight) if per == "channel" else [weight]:
            part.clamp_(-1.2 * part.std(), 1.2 * part.std())
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("seed", range(3))
def test_groups_run_along_each_output_channels_inputs(seed):
    model = mixed_model(random.Random(seed))
    drawn = draw(model, WeightNoise(model, rule=Rounding(3, group_size=2)))
    for name, layer, weight in matrices(model):
        exact, ours = (
            torch.cat([channel.reshape(-1, 2) for channel in output_channels(layer, tensor)])
            for tensor in (weight, drawn[name])
        )
        assert torch.equal(ours, by_torchao(exact, 3))


def test_of_two_largest_weights_with_opposite_signs_the_first_sets_the_signed_scale():
    model = nn.ParameterList([torch.tensor([[1.0, -8, 8, 3], [1, 8, -8, 3], [0, 0, 0, 0]])])
    drawn = draw(model, WeightNoise(model, rule=Rounding(4, grid="signed")))["0"]
    assert drawn.tolist() == [[1, -8, 7, 3], [1, 8, -7, 3], [0, 0, 0, 0]]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("size", [None, 4])
def test_each_stacked_expert_is_rounded_as_its_linear_layer(is_transposed, size):
    model, rule = Experts((3, 8, 12), is_transposed), Rounding(3, group_size=size)
    drawn = draw(model, WeightNoise(model, rule=rule))["stack"]
    for ours, exact in zip(
        *((w.mT if is_transposed else w) for w in (drawn, model.stack)), strict=True
    ):
        alone = nn.ParameterList([exact.detach().clone()])
        assert torch.equal(ours, draw(alone, WeightNoise(alone, rule=rule))["0"])
