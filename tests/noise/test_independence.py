"""Equal tensors get different random numbers, whichever way those are drawn."""

import pytest
import torch
from torch import distributions, nn

from lightning_sdr import AbsoluteNoise, NoiseRule, WeightNoise
from lightning_sdr.noise import epsilon
from tests.noise.support import draw

SIZE = 2000


def twins():
    return nn.ParameterList(torch.zeros(SIZE) for _ in range(2))


def assert_independent(*rows):
    correlations = torch.stack(rows).detach().corrcoef()
    assert (correlations - torch.eye(len(rows))).abs().max() < 4.5 / len(rows[0]) ** 0.5


class Random(NoiseRule):
    def initial_state(self, weight, context):
        return {"first": torch.randn_like(weight), "latest": torch.zeros_like(weight)}

    def perturb(self, weight, context):
        return torch.randn_like(weight)

    def update(self, weight, gradient, context):
        context.state["latest"].normal_()
        self.seen += [context.state["first"], context.state["latest"].clone()]

    def after_step(self, weight, context):
        return torch.randn_like(weight)

    def deploy(self, weight, context):
        return torch.randn_like(weight)


@pytest.mark.parametrize("law", ["gaussian", "uniform", distributions.Laplace(0.0, 1.0)])
def test_tensors_their_pieces_and_draws_are_independent(law, monkeypatch):
    monkeypatch.setattr(epsilon, "_CPU_PIECE", SIZE // 2)
    model = twins()
    noise = WeightNoise(model, rule=AbsoluteNoise(1.0, distribution=law))
    drawn = [weight for _ in range(2) for weight in draw(model, noise).values()]
    assert_independent(*(half for weight in drawn for half in weight.chunk(2)))


def test_each_method_of_a_rule_gets_its_own_numbers_for_each_tensor_and_step():
    model, rule, rows = twins(), Random(), []
    rule.seen = []
    noise = WeightNoise(model, rule=rule)
    for _ in range(2):
        rows += draw(model, noise).values()
        for weight in model:
            weight.grad = torch.ones_like(weight)
        noise.update()
        noise.after_step()
        rows += [weight.detach().clone() for weight in model]
    with noise.deployed():
        rows += [weight.detach().clone() for weight in model]
    assert len(rule.seen) == 8
    assert_independent(*rows, *rule.seen[:4], *rule.seen[5::2])


@pytest.mark.parametrize("sigma_init", ["reference", "half_xavier"])
def test_first_sigmas_are_independent(sigma_init):
    assert_independent(*WeightNoise(twins(), sigma_init=sigma_init, max_ratio=None).sigma.values())
