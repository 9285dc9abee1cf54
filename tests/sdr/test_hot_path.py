"""What keeps a step cheap, checked without a clock."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_sdr import AbsoluteNoise, AnalogNoise, RelativeNoise, Rounding, WeightNoise

OPTIONS = [{}, {"noise_ratio": 0.2}, {"distribution": "beta"}]
RULES = [AbsoluteNoise(0.1), RelativeNoise(0.1, per="channel"), AnalogNoise(0.1)]
RULES += [Rounding(3, group_size=4, scale_gradient=True)]
OPTIONS += [{"rule": rule} for rule in RULES]


def prepared(layers, width, device="cpu", **options):
    model = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(layers)))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    noise = WeightNoise(model, **options)
    step(noise)
    return noise


def step(noise, grad_scale=1.0):
    with noise.sampled():
        pass
    noise.update(grad_scale=grad_scale)
    noise.after_step()


@pytest.mark.parametrize("options", OPTIONS)
def test_no_value_is_read_back_from_the_device(options):
    with FakeTensorMode():
        noise = prepared(2, 8, **options)
        step(noise, torch.full((), 2.0))
        assert all(sigma.shape[0] == 8 for sigma in noise.sigma.values())


@pytest.mark.cuda
@pytest.mark.parametrize("options", OPTIONS)
def test_cuda_never_synchronises(options):
    noise = prepared(2, 8, "cuda", **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(noise)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(sigma.is_cuda for sigma in noise.sigma.values())


class LargestNewTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not (function.is_view or function._schema.is_mutable):
            results = result if isinstance(result, list | tuple) else [result]
            self.size = max([self.size, *(t.numel() for t in results if torch.is_tensor(t))])
        return result


@pytest.mark.parametrize("options", OPTIONS)
def test_a_step_allocates_nothing_of_the_models_size(options):
    noise = prepared(1, 2048, **options)
    with LargestNewTensor() as largest:
        step(noise)
    assert 0 < largest.size <= 2048**2 / 16
