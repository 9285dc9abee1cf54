"""Subclasses, shared memory, masks, and parameters that get no noise."""

import math

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from lightning_sdr import AbsoluteNoise, RelativeNoise, WeightNoise
from tests.helpers import assert_same, snapshot
from tests.noise.support import draw, network
from tests.rules import every_rule


def test_every_submodules_state_dict_has_the_means():
    model = nn.Sequential(network(), nn.Linear(3, 3))
    model[1].register_state_dict_post_hook(
        lambda _, state, prefix, __: state.update({"renamed": state.pop(f"{prefix}bias")})
    )
    expected = [snapshot(module.state_dict()) for module in model.modules()]
    with WeightNoise(model, max_ratio=None).sampled():
        for module, means in zip(model.modules(), expected, strict=True):
            assert_same(module.state_dict(), means)
        assert model.state_dict(keep_vars=True)["1.weight"] is model[1].weight


class Boxed(torch.Tensor):
    def __new__(cls, inner):
        box = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        box.inner = inner
        return box

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda box: box.inner, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return cls(result) if func is torch.ops.aten.detach.default else result


@every_rule
def test_a_wrapper_subclass_trains_as_a_plain_tensor(rule):
    plain, boxed = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    boxed.load_state_dict(means := snapshot(plain.state_dict()))
    for layer in boxed:
        layer.weight = nn.Parameter(Boxed(layer.weight.detach()))
    noises = [WeightNoise(model, rule=rule, total_steps=9) for model in (plain, boxed)]
    with noises[0].sampled(), noises[1].sampled():
        assert torch.equal(boxed[1].weight + 0, plain[1].weight)
        assert_same({name: value + 0 for name, value in boxed.state_dict().items()}, means)
    assert torch.equal(boxed[1].weight + 0, means["1.weight"])


def test_a_subclass_that_cannot_be_restored_is_named():
    class Sealed(Boxed):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.copy_.default:
                raise NotImplementedError
            return super().__torch_dispatch__(func, types, args, kwargs)

    model = nn.Linear(2, 2)
    model.weight = nn.Parameter(Sealed(model.weight.detach()))
    with pytest.raises(ValueError, match=r"'weight' is of the tensor subclass Sealed.*exclude"):
        draw(model, WeightNoise(model, max_ratio=None))


@pytest.mark.parametrize(
    "view", [lambda w: w, lambda w: w.T, lambda w: w[10:50], lambda w: w[:, 3]]
)
@pytest.mark.parametrize("options", [{}, {"include": "whole"}])
def test_memory_shared_through_data_gets_noise_once(view, options):
    model = nn.ParameterDict([("part", torch.empty(0)), ("whole", torch.randn(100, 100))])
    model["part"].data = view(model["whole"].data)
    model.register_buffer("row", model["whole"].data[7])
    means = snapshot(model.state_dict())
    with WeightNoise(model, rule=AbsoluteNoise(1.0), **options).sampled():
        assert (model["whole"] - means["whole"]).std().item() == pytest.approx(1, abs=0.03)
        assert view(model["whole"] - means["whole"]).std().item() == pytest.approx(1, abs=0.2)
        assert_same(model.state_dict(), means)
    assert_same(model.state_dict(), means)


@pytest.mark.parametrize("cuts", [(slice(0, 6), slice(4, 10)), (slice(0, 5), slice(5, 10))])
@pytest.mark.parametrize("axis", [0, 1])
def test_overlapping_and_interleaved_slices_are_restored(cuts, axis):
    fused = torch.randn(10, 10)
    model = nn.ParameterList(nn.Parameter(fused.transpose(0, axis)[cut]) for cut in cuts)
    before = fused.clone()
    with WeightNoise(model, rule=AbsoluteNoise(1.0)).sampled():
        assert fused.ne(before).all()
    assert torch.equal(fused, before)


@every_rule
@pytest.mark.parametrize("mask", [-math.inf, math.inf, math.nan, -1e9, torch.finfo().min])
def test_a_masked_entry_stays_and_does_not_spread(rule, mask):
    masked, zeroed = nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False)
    zeroed.weight.detach().copy_(masked.weight)[0, 1] = 0
    masked.weight.detach()[0, 1] = mask
    ours, expected = (
        draw(model, WeightNoise(model, rule=rule, total_steps=9))["weight"]
        for model in (masked, zeroed)
    )
    expected[0, 1] = mask
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("options", [{"noise_ratio": 0.3}, {"rule": RelativeNoise(0.3)}])
@pytest.mark.parametrize("mask", [-math.inf, -1e9])
def test_a_mask_that_arrives_during_the_run(options, mask):
    model = nn.Linear(6, 6, bias=False)
    noise = WeightNoise(model, **options)
    for _ in range(10):
        draw(model, noise)
    model.weight.data[0, 1] = mask
    draws = torch.stack([draw(model, noise)["weight"].flatten() for _ in range(100)])
    assert draws[:, 1].eq(mask).all()
    added = (draws - model.weight.flatten())[:, 2:].abs()
    assert 0 < added[-1].max() <= added.max() < 1
    assert noise.summary()["noise_to_weight"] == pytest.approx(0.3)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("complex", lambda: torch.ones(4, 4, dtype=torch.cfloat)),
        ("sparse", lambda: torch.eye(4).to_sparse()),
        ("sparse", lambda: torch.eye(4).to_sparse_csr()),
    ],
)
def test_a_parameter_that_gets_no_noise_is_named(kind, make):
    model = nn.Linear(4, 4)
    model.extra = nn.Parameter(make())
    with pytest.warns(UserWarning, match=f"'extra' alone.*{kind}"):
        noise = WeightNoise(model, max_ratio=None)
    with noise.sampled():
        assert torch.equal(model.state_dict()["extra"].to_dense(), make().to_dense())
    assert set(noise.sigma) == set(WeightNoise(model, exclude="extra").sigma) == {"weight", "bias"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_weight_observer_is_named():
    from torch.ao import quantization
    from torch.ao.nn import qat

    config = quantization.QConfig(nn.Identity, quantization.default_weight_fake_quant)
    model = nn.Sequential(qat.Linear(4, 4, qconfig=config), nn.Linear(4, 4))
    with pytest.warns(UserWarning, match=r"observers of '0'.*Rounding"):
        WeightNoise(model, max_ratio=None)
    assert set(WeightNoise(model, exclude="0.*").sigma) == {"1.weight", "1.bias"}
