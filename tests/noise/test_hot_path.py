"""What keeps a step cheap, checked without a clock."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.bench_calls import calls_in_a_step
from lightning_sdr import AbsoluteNoise, AnalogNoise, RelativeNoise, Rounding, WeightNoise
from lightning_sdr.noise.step import FIRST_STEPS
from tests.helpers import assert_same, cuda_must_not_synchronise, on_accelerators, snapshot

OPTIONS = [{}, {"noise_ratio": 0.2}, {"distribution": "beta"}]
RULES = [AbsoluteNoise(0.1), RelativeNoise(0.1, per="channel"), AnalogNoise(0.1)]
RULES += [AnalogNoise(0.1, clip=2.5), RelativeNoise(0.1)]
RULES += [Rounding(3, group_size=4, scale_gradient=True)]
RULES += [Rounding(3, grid=grid, scale_gradient=True) for grid in ("torchao", "signed")]
OPTIONS += [{"rule": rule} for rule in RULES]


def step(noise):
    with noise.sampled():
        pass
    noise.update()
    noise.after_step()


def prepared(layers, width, device="cpu", **options):
    """Return noise that is past its first steps."""
    model = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(layers)))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    noise = WeightNoise(model, **options)
    for _ in range(FIRST_STEPS + 1):
        step(noise)
    return noise


def test_a_reader_can_follow_an_ordinary_step():
    functions = calls_in_a_step()
    assert ("noise/epsilon.py", "add_noise") in functions
    assert len({file for file, _ in functions}) <= 16


@pytest.mark.parametrize("options", OPTIONS)
def test_nothing_depends_on_the_default_device(options):
    found = []
    for default in ("cpu", "meta"):  # The second stands for CUDA beside a model on the CPU.
        torch.manual_seed(0)
        noise = prepared(2, 8, **options)
        with torch.device(default):
            step(noise)
            with noise.sampled(), noise.exact():
                found.append([noise.summary(), noise.sigma, noise.state_dict()["sigma"]])
    torch.testing.assert_close(*found)


def test_a_draw_is_not_captured_in_a_cuda_graph(monkeypatch):
    noise = prepared(1, 8)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ValueError, match=r"CUDA graph.*same noise"), noise.sampled():
        pass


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
    noise, exact = WeightNoise(model, max_ratio=None), snapshot(model.named_parameters())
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
def test_a_step_allocates_nothing_larger_than_one_tensor(options):
    noise = prepared(4, 64, **options)
    with LargestNewTensor() as largest:
        step(noise)
    assert 0 < largest.size <= 64**2
