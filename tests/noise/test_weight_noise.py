import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from lightning_sdr import Rounding, WeightNoise
from tests.helpers import FIXTURES, assert_same, snapshot
from tests.noise.support import assert_opened_whole, backward, draw, network


@pytest.mark.parametrize("seed", range(8))
def test_any_shape_layout_and_dtype_follows_the_rule_and_is_restored(seed):
    rng = random.Random(seed)
    shapes = [(), (1,), (3, 70_000), (300, 300), (6, 5, 3, 3), (0, 4), (17,), (4, 9)]
    model = nn.ParameterList()
    for shape in rng.sample(shapes, 6):
        values = torch.randn(shape).to(rng.choice([torch.float32, torch.float64, torch.bfloat16]))
        if values.dim() == 4:
            values = values.to(memory_format=torch.channels_last)
        elif values.dim() == 2:
            values = rng.choice([values, values.T, values[:, ::2]])
        model.append(nn.Parameter(values))
    noise = WeightNoise(
        model, beta=0.3, zeta=0.8, sigma_init=0.5, early_layer_factor=0.5, max_ratio=None
    )
    means = snapshot(model.named_parameters())

    drawn = draw(model, noise)
    assert_same(model.named_parameters(), means)
    for name, mean in means.items():
        if mean.numel() > 1000:
            epsilon = (drawn[name] - mean).float() / 0.5
            assert epsilon.std().item() == pytest.approx(1, abs=0.02)
            assert (epsilon == 0).float().mean() < 0.01

    for parameter in model:
        parameter.grad = torch.randn_like(parameter)
    noise.update()
    expected = {
        str(index): (0.4 if index < 3 else 0.8) * (0.5 + 0.3 * parameter.grad.abs().float())
        for index, parameter in enumerate(model)
        if parameter.numel()
    }
    assert_same(noise.sigma, expected)


def test_each_weight_is_drawn_with_its_own_sigma_and_independently():
    model = nn.Linear(400, 400, bias=False)
    noise = WeightNoise(model, max_ratio=None)
    state = noise.state_dict()
    state["sigma"]["weight"].copy_(torch.logspace(-2, 0, 400))
    noise.load_state_dict(state)
    first, second = ((draw(model, noise)["weight"] - model.weight).detach() for _ in range(2))
    torch.testing.assert_close(first.std(0), torch.logspace(-2, 0, 400), rtol=0.2, atol=0)
    rows = torch.cat([first, second]) / noise.sigma["weight"][0]
    assert (rows.corrcoef() - torch.eye(800)).abs().max() < 0.3


def test_an_exception_restores_the_means():
    model = network()
    means = snapshot(model.named_parameters())
    with pytest.raises(KeyboardInterrupt), WeightNoise(model, max_ratio=None).sampled():
        raise KeyboardInterrupt
    assert_same(model.named_parameters(), means)
    assert not model._state_dict_hooks


def test_a_nested_draw_is_refused_and_leaves_the_outer_one():
    model = network()
    noise = WeightNoise(model, max_ratio=None)
    with noise.sampled():
        outer = snapshot(model.named_parameters())
        with pytest.raises(RuntimeError, match="already held"), noise.sampled():
            pass
        assert_same(model.named_parameters(), outer)


def test_state_dict_gives_the_means_under_every_alias_and_keeps_them():
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    model[1].weight = model[0].weight
    means = snapshot(model.state_dict())
    noise = WeightNoise(model, max_ratio=None)
    with noise.sampled():
        saved = model.state_dict()
        assert not torch.equal(model[1].weight, means["1.weight"])
        assert_same(pickle.loads(pickle.dumps(model)).named_parameters(), model.named_parameters())
    backward(model, noise)
    noise.update()
    assert_same(saved, means)


def test_autocast_sees_each_draw_and_then_the_means():
    model, x = network(), torch.randn(4, 5)
    noise = WeightNoise(model, sigma_init=0.5)
    with torch.autocast("cpu", torch.bfloat16):
        before = model(x)
        with noise.sampled():
            noisy = model(x)
        assert torch.equal(model(x), before)
    assert not torch.equal(noisy, before)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    "derive",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
)
def test_derived_weights_do_not_keep_the_draw(derive):
    model = network()
    derive(model[0])
    backward(model, WeightNoise(model, sigma_init=0.1))
    left = model[0].weight.clone()
    model.eval()(torch.zeros(1, 5))
    assert torch.equal(left, model[0].weight)


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_one_non_finite_gradient_skips_the_whole_update(bad):
    model = network()
    noise = WeightNoise(model, max_ratio=None)
    before = snapshot(noise.sigma)
    backward(model, noise)
    model[2].bias.grad[0] = bad
    noise.update()
    assert_same(noise.sigma, before)


def test_grad_scale_is_divided_out_and_a_missing_gradient_is_zero():
    model = network()
    noise = WeightNoise(model, sigma_init=0.1, early_layer_factor=1, max_ratio=None)
    noise.update()
    assert noise.sigma["0.bias"].eq(0.1).all()
    model[2].bias.grad = torch.full((3,), -2048.0)
    noise.update(grad_scale=1024)
    torch.testing.assert_close(noise.sigma["2.bias"], torch.full((3,), 0.7 * (0.1 + 0.05 * 2)))
    torch.testing.assert_close(noise.sigma["0.bias"], torch.full((7,), 0.07))


def test_draws_follow_the_seed_and_leave_the_global_generator_alone():
    model = network()
    state = torch.get_rng_state()
    first, again, other = (
        draw(model, WeightNoise(model, seed=seed, max_ratio=None)) for seed in (1, 1, 2)
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(first, again)
    assert not torch.equal(first["0.weight"], other["0.weight"])
    torch.manual_seed(2)
    assert_same(draw(model, WeightNoise(model, max_ratio=None)), other)


def test_state_and_pickles_continue_exactly():
    model = network()
    noise = WeightNoise(model, max_ratio=None)
    backward(model, noise)
    noise.update(epoch=3)
    torch.save(noise.state_dict(), "noise.pt")
    twin = copy.deepcopy(model)
    loaded = WeightNoise(twin, seed=99, max_ratio=None)
    loaded.load_state_dict(torch.load("noise.pt", weights_only=True))
    pickled = pickle.loads(pickle.dumps((model, noise)))
    expected = draw(model, noise)
    assert_same(draw(twin, loaded), expected)
    assert_same(draw(*pickled), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["sigma"].pop("2.bias"), r"lacks the parameter '2\.bias'"),
        (lambda state: state["sigma"].update(head=torch.ones(1)), "has 'head'"),
        (lambda state: state["sigma"].update({"2.bias": torch.ones(9)}), r"'2\.bias' has shape"),
        (lambda state: state.update(version=99), "version 99, newer.*upgrade"),
        (lambda state: state.pop("version"), "no version"),
    ],
)
def test_state_that_does_not_fit_is_named_and_changes_nothing(change, message):
    noise = WeightNoise(network(), max_ratio=None)
    before = snapshot(noise.sigma)
    state = WeightNoise(network(), sigma_init=1.0).state_dict()
    change(state)
    with pytest.raises(ValueError, match=message):
        noise.load_state_dict(state)
    assert_same(noise.sigma, before)


def test_format_1_opens():
    state = torch.load(FIXTURES / "weight_noise_v1.pt", weights_only=True)
    model = network()
    model[0].bias.requires_grad_(False)
    noise = WeightNoise(model, max_ratio=None)
    noise.load_state_dict(state)
    again = noise.state_dict()
    assert_opened_whole(again, state)


def test_summary_is_over_all_weights():
    model = network()
    noise = WeightNoise(model, max_ratio=None)
    sigma = torch.cat([s.flatten() for s in noise.sigma.values()])
    mean = nn.utils.parameters_to_vector(model.parameters()).detach()
    expected = {
        "zeta": 0.7,
        "sigma_mean": sigma.mean().item(),
        "noise_to_weight": (sigma.norm() / mean.norm()).item(),
    }
    assert noise.summary() == pytest.approx(expected, rel=1e-5)
    with noise.sampled():
        assert noise.summary() == pytest.approx(expected, rel=1e-5)


def test_fabric():
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", precision="bf16-mixed")
    plain = network()
    model, optimizer = fabric.setup(plain, torch.optim.SGD(plain.parameters(), 0.1))
    noise = WeightNoise(model, include="0.*", sigma_init=0.1, early_layer_factor=1, max_ratio=None)
    means = snapshot(plain.named_parameters())
    with noise.sampled():
        fabric.backward(model(torch.randn(4, 5)).square().sum())
        assert_same(model.state_dict(), means)
    noise.update()
    optimizer.step()
    assert_same(
        noise.sigma, {n: 0.7 * (0.1 + 0.05 * p.grad.abs()) for n, p in plain[:1].named_parameters()}
    )
    torch.testing.assert_close(plain[0].bias, means["0.bias"] - 0.1 * plain[0].bias.grad)


def test_a_rules_format_1_keeps_its_turn():
    model = nn.Linear(3, 2)
    resumed = WeightNoise(model, rule=Rounding((2, 3, 4)))
    resumed.load_state_dict(torch.load(FIXTURES / "weight_noise_rule_v1.pt", weights_only=True))
    assert_same(draw(model, resumed), draw(model, WeightNoise(model, rule=Rounding(3))))
