"""The rules with one σ for many weights, against closed forms, in a plain loop."""

import gc
import pickle

import pytest
import torch
from torch import nn

from lightning_sdr import (
    AbsoluteNoise,
    AnalogNoise,
    DeltaRule,
    NoiseRule,
    RelativeNoise,
    WeightNoise,
)
from tests.helpers import assert_same
from tests.noise.support import backward, draw, network
from tests.rules import every_rule


def rms(values):
    return values.square().mean().sqrt()


def channels(layer, weight):
    """Each output channel's weights, cut out by hand."""
    if not isinstance(layer, nn.ConvTranspose2d):
        return list(weight)
    return [block[:, out] for block in weight.chunk(layer.groups) for out in range(block.shape[1])]


@pytest.mark.parametrize(
    "layer",
    [
        nn.Linear(3000, 4),
        nn.Conv2d(300, 4, 3),
        nn.ConvTranspose2d(300, 4, 3),
        nn.ConvTranspose2d(600, 4, 3, groups=2),
    ],
)
@pytest.mark.parametrize(
    ("rule", "level"),
    [
        (AbsoluteNoise(0.3), lambda channel, whole: torch.tensor(0.3)),
        (RelativeNoise(0.2), lambda channel, whole: 0.2 * rms(whole)),
        (RelativeNoise(0.2, per="channel"), lambda channel, whole: 0.2 * rms(channel)),
        (AnalogNoise(0.05), lambda channel, whole: 0.05 * channel.abs().max()),
    ],
)
def test_sigma_and_the_noise_in_each_channel(layer, rule, level):
    mean = layer.weight.detach().normal_()
    for index, channel in enumerate(channels(layer, mean)):
        channel.mul_(-(3**index))
    noise = WeightNoise(layer, rule=rule)
    drawn = draw(layer, noise)
    parts = (
        channels(layer, each) for each in (mean, noise.sigma["weight"], drawn["weight"] - mean)
    )
    for channel, sigma, added in zip(*parts, strict=True):
        torch.testing.assert_close(sigma, level(channel, mean).expand_as(sigma))
        torch.testing.assert_close(rms(added), level(channel, mean), rtol=0.06, atol=0)
    assert torch.equal(drawn["bias"], layer.bias) != isinstance(rule, AbsoluteNoise)


@pytest.mark.parametrize("per", ["channel", "tensor"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_analog_noise_clips_after_the_step(per, by_hand):
    layer = nn.Conv2d(20, 3, 3)
    layer.weight.detach().normal_()[1].mul_(4)
    noise = WeightNoise(layer, rule=AnalogNoise(0.05, clip=1.5, clip_per=per))
    with noise.sampled():
        layer(torch.randn(1, 20, 3, 3)).sum().backward()
    stepped = (layer.weight - layer.weight.grad).detach()
    if by_hand:
        layer.weight.detach().copy_(stepped)
        noise.after_step()
    else:
        torch.optim.SGD(layer.parameters(), 1.0).step()
    for ours, channel in zip(layer.weight, stepped, strict=True):
        bound = 1.5 * (channel if per == "channel" else stepped).std()
        torch.testing.assert_close(ours.detach(), channel.clamp(-bound, bound))


def test_clipping_spares_channels_without_spread_and_frozen_weights():
    model = nn.Sequential(nn.Linear(1, 3), nn.Linear(3, 2), nn.Linear(2, 9).requires_grad_(False))
    nn.init.ones_(model[1].weight)
    before = [parameter.clone() for parameter in model.parameters()]
    WeightNoise(model, rule=AnalogNoise(0.1, clip=1.1), frozen=True).after_step()
    assert all(map(torch.equal, model.parameters(), before))


def test_a_discarded_weight_noise_no_longer_follows_optimisers():
    model = network()
    backward(model, WeightNoise(model, rule=AnalogNoise(0.1, clip=1.1)))
    gc.collect()
    before = model[0].weight.clone()
    torch.optim.SGD(model.parameters(), 0.0).step()
    assert torch.equal(model[0].weight, before)


def test_a_ramp_follows_the_optimisers_steps():
    model = network()
    with pytest.raises(ValueError, match=r"ramp.*total_steps"):
        WeightNoise(model, rule=RelativeNoise(2.0, ramp=0.5))
    noise, ratios = WeightNoise(model, rule=RelativeNoise(2.0, ramp=0.5), total_steps=6), []
    for _ in range(5):
        backward(model, noise)
        backward(model, noise)
        ratios.append(noise.summary()["noise_to_weight"])
        torch.optim.SGD(model.parameters(), 0.01).step()
    assert ratios == pytest.approx([0.2, 0.65, 1.55, 2, 2], rel=1e-5)


@every_rule
def test_a_plain_loop_resumes_exactly(rule):
    def steps(model, noise):
        for _ in range(2):
            torch.manual_seed(0)
            backward(model, noise)
            noise.update()
            torch.optim.SGD(model.parameters(), 0.01).step()

    model, twin = network(), network()
    noise = WeightNoise(model, rule=rule, total_steps=8)
    steps(model, noise)
    torch.save(noise.state_dict(), "noise.pt")
    twin.load_state_dict(model.state_dict())
    resumed = WeightNoise(twin, rule=rule, total_steps=8, seed=9)
    resumed.load_state_dict(torch.load("noise.pt", weights_only=True))
    steps(model, noise)
    steps(twin, resumed)
    assert_same(twin.state_dict(), model.state_dict())


def test_a_pickled_weight_noise_still_follows_optimisers():
    model = network()
    model, noise = pickle.loads(pickle.dumps((model, WeightNoise(model, rule=AbsoluteNoise(0.1)))))
    backward(model, noise)
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert noise.state_dict()["steps"] == [1]


@pytest.mark.parametrize("paper", [{"beta": 0.05}, {"noise_ratio": 0.1}, {"ramp_epochs": 0}])
def test_a_rule_with_the_papers_arguments_is_an_error(paper):
    with pytest.raises(ValueError, match=f"rule cannot be combined with {next(iter(paper))}"):
        WeightNoise(network(), rule=DeltaRule(), **paper)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (AbsoluteNoise, {"sigma": -1}),
        (RelativeNoise, {"ratio": float("nan")}),
        (RelativeNoise, {"per": "row", "ratio": 0.1}),
        (RelativeNoise, {"ramp": 60, "ratio": 0.1}),
        (AnalogNoise, {"clip": 0.5, "ratio": 0.1}),
        (AnalogNoise, {"clip_per": "row", "ratio": 0.1}),
    ],
)
def test_bad_input_names_its_argument(rule, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        rule(**options)


def test_a_rules_own_sigma_keeps_its_shape_through_a_save():
    class PerRow(NoiseRule):
        def initial_state(self, weight, context):
            return {"sigma": torch.rand(len(weight))}

        def perturb(self, weight, context):
            weight.movedim(0, -1).add_(context.state["sigma"])

    model = nn.Linear(3, 5)
    first, second = (WeightNoise(model, rule=PerRow(), seed=seed) for seed in (0, 1))
    second.load_state_dict(first.state_dict())
    with first.sampled():
        expected = model.weight.clone()
    with second.sampled():
        assert torch.equal(model.weight, expected)


@pytest.mark.parametrize(
    "weight",
    [
        torch.tensor([1.0, 2, 1]).outer(torch.tensor([1.0, 2, 1])).view(1, 9) / 16,
        torch.tensor([[0.5, 0.6]]),
        torch.eye(16),
    ],
    ids=["blur", "two alike", "identity"],
)
def test_analog_noise_leaves_the_means_alone_by_default(weight):
    model = nn.ParameterList([weight.clone()])
    noise, optimizer = (
        WeightNoise(model, rule=AnalogNoise(0.03)),
        torch.optim.SGD(model.parameters(), 0.0),
    )
    for _ in range(5):
        with noise.sampled():
            model[0].sum().backward()
        optimizer.step()
    assert torch.equal(model[0], weight)
