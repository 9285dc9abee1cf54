"""What others write to a draw is applied to μ, and `exact()` shows μ inside a step."""

import copy
import math

import pytest
import torch
from torch import nn

from lightning_sdr import AbsoluteNoise, NoiseRule, RelativeNoise, Rounding, WeightNoise
from tests.helpers import assert_same, snapshot
from tests.noise.support import backward, network
from tests.rules import every_rule

WRITES = {
    "one element": lambda w: w[3, 2].add_(1),
    "last bit": lambda w: w[4].copy_(w[4].nextafter(w[4] + 1)),
    "two rows swap": lambda w: w[:2].copy_(w[:2].flip(0)),
    "two signs": lambda w: w[:2, 1].neg_(),
    "a column's signs": lambda w: w[:, 1].neg_(),
    "no net change": lambda w: w[0, :2].add_(torch.tensor([0.5, -0.5])),
}


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_mean_gains_what_the_draw_gained(rule, dtype):
    model = nn.Sequential(nn.Linear(7, 5), nn.Linear(8, 6), nn.Linear(3, 3)).to(dtype)
    noise, weight = WeightNoise(model, rule=rule, total_steps=9), model[1].weight
    for name, write in WRITES.items():
        before = snapshot(model.named_parameters())
        with noise.sampled():
            drawn = weight.detach().clone()
            write(weight.data)
            gained = weight.detach().double() - drawn.double()
            assert noise._step.engine.is_changed(None) == gained.any(), name
        expected = before.pop("1.weight")
        assert torch.equal(weight[gained == 0], expected[gained == 0]), name
        torch.testing.assert_close(weight.detach(), (expected + gained).to(dtype))
        assert all(torch.equal(model.get_parameter(key), it) for key, it in before.items())


def test_a_write_is_found_in_any_layout():
    conv = torch.randn(9, 4, 3, 3).to(memory_format=torch.channels_last)
    model = nn.ParameterList([conv, torch.randn(40, 7).T, torch.randn(30, 8)[:, ::2]])
    noise = WeightNoise(model, rule=RelativeNoise(0.5, per="channel"))
    for weight in model:
        expected = weight.detach().clone()
        expected[-1] += 1
        with noise.sampled():
            weight.data[-1] += 1
        torch.testing.assert_close(weight.detach(), expected)


def test_new_memory_masks_and_loaded_means():
    model = nn.Linear(4, 4)
    model.weight.data[0, 0] = -math.inf
    noise, expected = WeightNoise(model, rule=RelativeNoise(0.5)), snapshot(model.state_dict())
    with noise.sampled():
        model.load_state_dict(model.state_dict())
    assert_same(model.state_dict(), expected)
    with noise.sampled():
        model.weight.data = model.weight.data.clone()
        model.weight.data[0, 0], model.weight.data[1, 1] = 2.0, -math.inf
    expected["weight"][0, 0], expected["weight"][1, 1] = 2.0, -math.inf
    assert_same(model.state_dict(), expected)


def test_a_rule_that_cannot_repeat_its_draw_leaves_no_noise():
    class Counting(NoiseRule):
        calls = 0

        def perturb(self, weight, context):
            self.calls += 1
            return weight + self.calls

    model, rule = nn.Linear(4, 4, bias=False), Counting()
    expected = model.weight.detach() + 0.5
    with WeightNoise(model, rule=rule).sampled():
        model.weight.data += 0.5
    torch.testing.assert_close(model.weight.detach(), expected)
    assert rule.calls == 1


@every_rule
def test_exact_shows_the_means_and_then_the_same_draw(rule):
    model, x = network(), torch.randn(4, 5)
    twin, means = copy.deepcopy(model), snapshot(model.named_parameters())
    noise, other = (WeightNoise(each, rule=rule, total_steps=9) for each in (model, twin))
    with noise.sampled(), other.sampled():
        loss = model(x).square().sum()
        with noise.exact(), noise.exact():
            assert_same(model.named_parameters(), means)
        assert_same(model.named_parameters(), twin.named_parameters())
        (loss + twin(x).square().sum()).backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)
    with noise.exact():
        assert_same(model.named_parameters(), means)
    assert_same(model.named_parameters(), means)


def test_a_write_inside_exact_goes_to_the_mean_as_it_is():
    model = network()
    noise = WeightNoise(model, rule=AbsoluteNoise(0.1))
    with noise.sampled():
        added = model[0].weight.detach() - model.state_dict()["0.weight"]
        with noise.exact():
            model[0].weight.data.fill_(1)
        torch.testing.assert_close(model[0].weight.detach(), 1 + added)
    assert model[0].weight.eq(1).all()


def test_a_changed_draw_can_be_taken_back_after_exact():
    model = network()
    noise, means = WeightNoise(model, rule=Rounding(2)), snapshot(model.named_parameters())
    with noise.sampled():
        saved = model[0].weight.detach().clone()
        model[0].weight.data += 0.1
        with noise.exact():
            torch.testing.assert_close(model[0].weight.detach(), means["0.weight"] + 0.1)
        assert torch.equal(model[0].weight, saved + 0.1)
        model[0].weight.data.copy_(saved)
    assert_same(model.named_parameters(), means)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_plain_loop_that_writes_a_random_draw_back_is_stopped(dtype):
    model = nn.Linear(16, 16).to(dtype)
    noise, means = WeightNoise(model, rule=RelativeNoise(0.3)), snapshot(model.named_parameters())
    with noise.sampled():
        saved = model.weight.detach().clone()
    model.weight.data.copy_(saved)
    with pytest.raises(ValueError, match=r"'weight' got back.*noise\.exact"), noise.sampled():
        pass
    assert_same(model.named_parameters(), means)


@pytest.mark.parametrize("rule", [Rounding(2), Rounding(quantizer=lambda w: (w * 64).round() / 64)])
def test_rounded_values_that_are_written_back_are_the_users(rule):
    model = network()
    noise = WeightNoise(model, rule=rule)
    with noise.sampled():
        saved = snapshot(model.named_parameters())
    model.load_state_dict(saved)
    backward(model, noise)
    assert_same(model.named_parameters(), saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sigma", [1e-7, 1e-3, 0.3])
def test_steps_of_the_noises_own_size_prove_no_copy(dtype, sigma):
    model = nn.ParameterList([torch.randn(size).to(dtype) for size in (1, 2, 8, 100_000)])
    noise, steps = WeightNoise(model, rule=AbsoluteNoise(sigma)), []
    for _ in range(10):
        with noise.sampled():
            pass
        for weight in model:
            weight.data += sigma * torch.randn_like(weight)
        steps = snapshot(model.named_parameters())
    with noise.sampled():
        pass
    assert_same(model.named_parameters(), steps)


@every_rule
def test_what_is_loaded_inside_a_step_is_taken_for_the_mean(rule):
    model, other = network(), snapshot(network().state_dict())
    noise = WeightNoise(model, rule=rule, total_steps=9)
    with noise.sampled():
        model.load_state_dict(other)
    assert_same(model.state_dict(), other)
    with noise.sampled():  # But not the draw itself, as adversarial training may save it.
        model.load_state_dict(snapshot(model.named_parameters()))
    assert_same(model.state_dict(), other)
    assert not model[0]._load_state_dict_post_hooks


def test_a_graph_from_inside_exact_cannot_go_backward_through_the_draw():
    model = network()
    noise = WeightNoise(model, rule=RelativeNoise(0.3))
    with noise.sampled():
        with noise.exact():
            loss = model(torch.ones(5)).sum()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


class Walk(NoiseRule):
    min_dims = 2

    def initial_state(self, weight, context):
        return {"at": torch.zeros_like(weight)}

    def perturb(self, weight, context):
        return weight + context.state["at"].add_(torch.randn_like(weight))


@pytest.mark.parametrize("rule", [RelativeNoise(0.3), Rounding((3, 2)), Walk()])
@pytest.mark.parametrize("inside", ["sampled", "deployed"])
def test_the_same_draw_returns_whatever_was_held_inside_exact(rule, inside):
    model = network()
    noise = WeightNoise(model, rule=rule)
    with noise.sampled():
        drawn = snapshot(model.named_parameters())
        with torch.autocast("cpu"), noise.exact(), getattr(noise, inside)():
            pass
        assert_same(model.named_parameters(), drawn)


def test_steps_of_just_the_size_of_a_two_point_noise_prove_no_copy():
    model = nn.Linear(32, 32, bias=False)
    noise = WeightNoise(model, rule=AbsoluteNoise(1e-3, distribution="binomial"))
    with noise.sampled():
        pass
    stepped = model.weight.data.add_(1e-3 * torch.randn(32, 32).sign()).clone()
    with noise.sampled():
        pass
    assert torch.equal(model.weight, stepped)


def test_one_parameter_may_change_its_dtype_during_a_draw():
    model = network()
    noise, means = WeightNoise(model, rule=RelativeNoise(0.3)), snapshot(model.named_parameters())
    with noise.sampled():
        model[2].double()
    assert_same(model.float().named_parameters(), means)


def test_the_gradient_through_a_scale_follows_a_write_to_the_largest_weight():
    slope, gradients = torch.randn(4, 8), []
    for inside in (False, True):
        torch.manual_seed(0)
        layer = nn.Linear(8, 4, bias=False)
        noise = WeightNoise(layer, rule=Rounding(3, scale_gradient=True))
        layer.weight.data[0, 0] += 2.0 * (not inside)
        with noise.sampled():
            layer.weight.data[0, 0] += 2.0 * inside
            (layer.weight * slope).sum().backward()
        noise.update()
        gradients.append(layer.weight.grad)
    torch.testing.assert_close(*gradients)


def test_a_mask_that_bfloat16_rounds_down_is_still_one():
    model = nn.Linear(8, 8, bias=False).bfloat16()
    model.weight.data[0, 0] = -1e9
    with WeightNoise(model, rule=RelativeNoise(0.1)).sampled():
        assert model.weight.flatten()[1:].abs().max() < 1
