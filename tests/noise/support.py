"""Small models, draws and oracles for the tests of weight noise."""

import pytest
import torch
from scipy import stats
from torch import distributions, nn

from lightning_sdr import WeightNoise
from tests.helpers import snapshot


def network():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def backward(model, noise):
    model.zero_grad()
    with noise.sampled():
        model(torch.randn(4, 5)).square().sum().backward()


def draw(model, noise):
    with noise.sampled():
        return snapshot(model.named_parameters())


def epsilons(distribution, count=140_000, **options):
    model = nn.ParameterList([torch.zeros(count)])
    with WeightNoise(model, distribution=distribution, sigma_init=1.0, **options).sampled():
        return model[0].detach().clone()


LAWS = [
    ("gaussian", stats.norm()),
    ("uniform", stats.uniform()),
    ("gamma", stats.gamma(2)),
    ("beta", stats.beta(2, 5)),
    ("lognormal", stats.lognorm(0.5)),
    (distributions.Laplace(3.0, 2.0), stats.laplace()),
    (distributions.StudentT(torch.tensor([5.0])), stats.t(5)),
]


def by_torchao(weight, bits, group_size=None):
    pytest.importorskip("torchao")
    from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup, quantize_

    holder = nn.Module()
    holder.weight = nn.Parameter(weight.detach().contiguous())
    granularity = PerGroup(group_size) if group_size else PerAxis(0)
    config = IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), granularity)
    quantize_(nn.Sequential(holder), config, filter_fn=lambda module, _: module is holder)
    return holder.weight.dequantize().detach()


def assert_opened_whole(state, released):
    """All that a released state says of the rule and the run is still there.

    The epoch may have gained its fraction, and a tensor's state its new entries.
    """
    assert state["version"] == 3
    for key, value in released.items():
        if key == "sigma":
            torch.testing.assert_close(state[key], value, rtol=0, atol=0)
        elif key == "state":
            kept = {name: {k: state[key][name][k] for k in own} for name, own in value.items()}
            torch.testing.assert_close(kept, value, rtol=0, atol=0)
        elif key == "rule":
            assert state[key]["name"] == value["name"]
        elif key == "epoch":
            assert int(state[key]) == int(value)
        elif key not in ("version", "unbounded", "lingers", "settling_since"):
            assert state[key] == value, key
