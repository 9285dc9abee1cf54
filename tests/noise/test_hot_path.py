"""What keeps a step cheap, checked without a clock."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.bench_launches import five_shapes, step
from lightning_sdr import AbsoluteNoise, AnalogNoise, RelativeNoise, Rounding, WeightNoise
from tests.helpers import (
    Operations,
    assert_same,
    cuda_must_not_synchronise,
    on_accelerators,
    snapshot,
)

OPTIONS = [{}, {"noise_ratio": 0.2}, {"distribution": "beta"}]
RULES = [AbsoluteNoise(0.1), RelativeNoise(0.1, per="channel"), AnalogNoise(0.1)]
RULES += [AnalogNoise(0.1, clip=2.5), RelativeNoise(0.1)]
RULES += [Rounding(3, group_size=4, scale_gradient=True)]
RULES += [Rounding(3, grid=grid, scale_gradient=True) for grid in ("torchao", "signed")]
OPTIONS += [{"rule": rule} for rule in RULES]


def prepared(layers, width, device="cpu", **options):
    model = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(layers)))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    noise = WeightNoise(model, **options)
    step(noise)
    return noise


@pytest.mark.parametrize("options", OPTIONS)
def test_no_value_is_read_back_from_the_device(options):
    with FakeTensorMode():
        noise = prepared(2, 8, **options)
        step(noise, torch.full((), 2.0))
        assert all(sigma.shape[0] == 8 for sigma in noise.sigma.values())


@pytest.mark.parametrize("options", OPTIONS)
def test_the_operations_in_a_step_do_not_grow_with_the_layers(options):
    counts = []
    for layers in (10, 100):
        step(noise := WeightNoise(five_shapes(layers, "meta"), **options))
        with Operations() as operations:
            step(noise)
        assert not operations.waits
        counts.append(len(operations.launched))
    assert 0 < counts[0] == counts[1] <= 80


@pytest.mark.parametrize("options", OPTIONS)
def test_logging_sigma_does_not_grow_with_the_layers(options):
    counts = []
    for layers in (10, 40):
        (noise := WeightNoise(five_shapes(layers, "cpu"), **options)).summary()
        with Operations() as operations:
            noise.summary()
        counts.append(len(operations.launched))
    assert counts[0] == counts[1]


def test_bfloat16_weights_meet_only_their_own_dtype_in_a_fused_list():
    class Mixing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.__name__.startswith(("_foreach_add", "_foreach_mul")):
                kinds.append({t.dtype for tensors in args for t in tensors if torch.is_tensor(t)})
            return function(*args, **kwargs or {})

    noise, kinds = WeightNoise(nn.Linear(8, 8, device="meta", dtype=torch.bfloat16)), []
    with Mixing(), noise.sampled():
        pass
    assert set(map(len, kinds)) == {1}


@on_accelerators
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_accelerators_draw_has_its_sigma_and_leaves_nothing(device, dtype):
    model = nn.Linear(300, 300, device=device, dtype=dtype)
    exact = model.weight.clone()
    with WeightNoise(model, rule=AbsoluteNoise(0.1)).sampled():
        assert (model.weight - exact).float().std().item() == pytest.approx(0.1, rel=0.02)
    assert torch.equal(model.weight, exact)


@pytest.mark.cuda
def test_cudnn_may_move_an_rnns_weights():
    model = nn.LSTM(8, 8).cuda()
    noise, exact = WeightNoise(model), snapshot(model.named_parameters())
    for _ in range(8):
        with noise.sampled():
            model.flatten_parameters()
            model(torch.ones(3, 8, device="cuda"))[0].sum().backward()
    assert_same(model.named_parameters(), exact)


@pytest.mark.cuda
@pytest.mark.parametrize("options", OPTIONS)
def test_cuda_never_synchronises(options):
    noise = prepared(2, 8, "cuda", **options)
    with cuda_must_not_synchronise():
        step(noise)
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
