"""Each rule's batched form against its plain one, on models of random shapes and layouts."""

import copy
import random

import pytest
import torch
from torch import nn

from lightning_sdr import AnalogNoise, DeltaRule, RelativeNoise, Rounding, WeightNoise
from lightning_sdr.noise import chunks
from tests.helpers import assert_same
from tests.noise.support import draw

HOOKS = ("perturb", "deploy", "update", "correct_gradient", "after_step", "sigma")
RULES = [
    (DeltaRule, {"beta": 1.0}),
    (RelativeNoise, {"ratio": 0.2}),
    (RelativeNoise, {"ratio": 0.2, "per": "channel"}),
    (AnalogNoise, {"ratio": 0.1, "clip": 1.5}),
    (AnalogNoise, {"ratio": 0.1, "clip": 1.5, "clip_per": "tensor"}),
    *(
        (Rounding, {"bits": 3, "grid": grid, "group_size": size, "scale_gradient": True})
        for grid in ("torchao", "signed")
        for size in (None, 2)
    ),
]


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


def one_at_a_time(kind):
    """A subclass that overrides a method gets it called for each tensor."""

    def passing(hook):
        return lambda self, *arguments: getattr(kind, hook)(self, *arguments)

    own = [hook for hook in HOOKS if hook in vars(kind)]
    return type("Plain", (kind,), {hook: passing(hook) for hook in own})


@pytest.mark.parametrize(("kind", "options"), RULES)
@pytest.mark.parametrize(("seed", "scratch"), [(0, 30), (1, 500), (2, 2**17)])
def test_the_two_forms_agree(kind, options, seed, scratch, monkeypatch):
    monkeypatch.setattr(chunks, "_CPU_SCRATCH", scratch)
    first, seen = mixed_model(random.Random(seed)), []
    for rule in (kind(**options), one_at_a_time(kind)(**options)):
        model = copy.deepcopy(first)
        noise = WeightNoise(model, rule=rule, seed=0)
        drawn = draw(model, noise)
        for parameter in model.parameters():
            parameter.grad = parameter.detach().mul(77).sin()
        noise.update()
        noise.after_step()
        gradients = [parameter.grad for parameter in model.parameters()]
        seen.append([drawn, gradients, model.state_dict(), noise.sigma, noise.summary()])
        assert rule.batched == (type(rule) is kind)
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("law", ["gaussian", "gamma"])
def test_a_device_makes_the_same_epsilon_as_the_host(law, monkeypatch):
    monkeypatch.setattr(chunks, "_CPU_SCRATCH", 500)
    model = mixed_model(random.Random(0))
    expected = draw(model, WeightNoise(model, distribution=law))
    monkeypatch.setattr("lightning_sdr.noise.streams.is_on_host", lambda _: False)
    assert_same(draw(model, WeightNoise(model, distribution=law)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_device_finds_the_same_signed_grid_as_the_host(dtype, monkeypatch):
    model, rule = mixed_model(random.Random(0)).to(dtype), Rounding(4, group_size=2, grid="signed")
    for parameter in model.parameters():
        parameter.data.mul_(16).round_()  # Many ties between the signs.
    expected = draw(model, WeightNoise(model, rule=rule))
    monkeypatch.setattr("lightning_sdr.noise.grids.is_on_host", lambda _: False)
    assert_same(draw(model, WeightNoise(model, rule=rule)), expected)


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
