"""With several widths, each step is wholly that of its own width."""

import torch
from torch import nn

from lightning_sdr import Rounding, WeightNoise
from lightning_sdr.noise.context import Clock


def test_the_scale_gradient_follows_the_steps_width():
    layer, slope = nn.Linear(12, 5, bias=False), torch.randn(5, 12)

    def gradient(noise):
        layer.zero_grad()
        with noise.sampled():
            (layer.weight * slope).sum().backward()
        noise.update()
        noise.after_step()
        return layer.weight.grad

    widths = (4, 2, 3)
    expected = [gradient(WeightNoise(layer, rule=Rounding(b, scale_gradient=True))) for b in widths]
    in_turn = WeightNoise(layer, rule=Rounding(widths, scale_gradient=True))
    torch.testing.assert_close([gradient(in_turn) for _ in widths], expected)


def test_only_the_deployed_width_makes_batch_norms_statistics():
    rule = Rounding((2, 3, 4), deploy_bits=3)
    assert [rule.draws_as_deployed(Clock(0, step)) for step in range(3)] == [False, True, False]
