"""Models for the kernels' tests, and the plain form on a CPU as their oracle."""

import pytest
import torch
from torch import nn

from lightning_sdr import (
    AbsoluteNoise,
    AnalogNoise,
    DeltaRule,
    RelativeNoise,
    Rounding,
    WeightNoise,
)
from lightning_sdr.noise.rules.noise_ratio import sdr_rule
from tests.kernels import torch_form

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
RULES = {
    "delta": DeltaRule(0.5, sigma_init=0.05, distribution="uniform"),
    "ratio": sdr_rule(noise_ratio=0.3, sigma_init="half_xavier"),
    "absolute": AbsoluteNoise(0.3, distribution="lognormal"),
    "relative": RelativeNoise(0.3),
    "per-channel": RelativeNoise(0.3, per="channel"),
    "analog": AnalogNoise(0.1, clip=1.5),
    "analog-tensor": AnalogNoise(0.1, clip=1.5, clip_per="tensor"),
    "torchao": Rounding((2, 8), scale_gradient=True),
    "signed": Rounding((4, 3), group_size=8, grid="signed", scale_gradient=True),
}


def rules(*names):
    names = names or tuple(RULES)
    return pytest.mark.parametrize("rule", [RULES[name] for name in names], ids=names)


class Conv1D(nn.Module):
    """Stores (input, output), as Hugging Face's layer of that name does."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))


def unaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def small(device):
    """One weight of two blocks, of which the second is short, and one more."""
    torch.manual_seed(1)
    return nn.ParameterList([torch.randn(33, 64), torch.randn(5, 8)]).to(device)


def fused_names(noise):
    """Name the parameters of each bank. Banks are made for a draw."""
    with noise.sampled():
        banks = noise._step.engine.banks
    return [[weight.context.name for weight in bank.weights] for bank in banks]


def twins(make, rule, device):
    """Return a model and its fused noise, and an oracle's pair, to be used in `torch_form`."""
    model, twin = make(device), make("cpu")
    noise = WeightNoise(model, rule=rule, seed=3)
    state = noise.state_dict()
    assert fused_names(noise)
    with torch_form():
        oracle = WeightNoise(twin, rule=rule, seed=3)
        oracle.load_state_dict(state)
        assert not fused_names(oracle)
    return (model, noise), (twin, oracle)


def on_cpu(tensors):
    return [None if t is None else t.detach().to_dense().to("cpu", copy=True) for t in tensors]


def assert_equal(actual, expected):
    torch.testing.assert_close(on_cpu(actual), on_cpu(expected), rtol=0, atol=0, equal_nan=True)


def assert_close(actual, expected, roundings=2):
    """The kernels add in another order, and torch may fuse a product into a sum."""
    for ours, theirs in zip(on_cpu(actual), on_cpu(expected), strict=True):
        slack = 0 if ours is None else max(1e-5, roundings * torch.finfo(ours.dtype).eps)
        torch.testing.assert_close(ours, theirs, rtol=slack, atol=slack, equal_nan=True)
