"""Before a process trusts a variant's kernels on a device, they must agree with the plain form."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from lightning_sdr.noise.context import Clock, WeightContext
from lightning_sdr.noise.kernels.bank import FusedBank
from lightning_sdr.noise.kernels.variants import Variant
from lightning_sdr.noise.model.layout import Layout
from lightning_sdr.noise.model.selection import Slot
from lightning_sdr.noise.rules.absolute import AbsoluteNoise
from lightning_sdr.noise.rules.analog import AnalogNoise
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.delta import DeltaRule
from lightning_sdr.noise.rules.noise_ratio import NoiseRatio
from lightning_sdr.noise.rules.relative import RelativeNoise
from lightning_sdr.noise.rules.rounding import Rounding
from lightning_sdr.noise.weight import Weight


def _rule(variant: Variant) -> NoiseRule:
    if variant.draw == "torchao":
        return Rounding(3, group_size=variant.span, scale_gradient=True)
    if variant.draw == "signed":
        return Rounding(3, group_size=variant.span, grid="signed", scale_gradient=True)
    return {
        "own": DeltaRule(0.5, sigma_init=0.02),
        "own or rms": NoiseRatio(0.5, sigma_init=0.02, ratio=0.5, ramp_epochs=0),
        "constant": AbsoluteNoise(0.5),
        "rms": RelativeNoise(0.5),
        "channel rms": RelativeNoise(0.5, per="channel"),
        "channel max": AnalogNoise(
            0.5, clip=1.5, clip_per="tensor" if variant.clip == "tensor" else "channel"
        ),
    }[variant.draw]


def _weights(variant: Variant, device: torch.device) -> list[Weight]:
    """Return the same ones at each call, with tensors that take each of the kernels' paths."""
    rule, clock = _rule(variant), Clock(0, draw="check")
    generator = torch.Generator("cpu").manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, variant.dtype)

    unaligned = random(1 + 3 * 64 * 5)[1:].view(3, 64, 5)
    # The first is summed in two parts, and its second part is the larger.
    tensors = [random(137, 64), random(64, 40).T, unaligned, random(64)]
    tensors[0][128:] *= 8
    tensors[0][1, 2] = -torch.inf
    weights = []
    for at, tensor in enumerate(tensors[: 3 if rule.min_dims > 1 else None]):
        parameter = nn.Parameter(tensor)
        parameter.grad = torch.empty_like(tensor).copy_(random(*tensor.shape))
        layout = Layout(min(1, tensor.dim() - 1))
        context = WeightContext(str(at), tensor.shape, clock, early=at == 0, layout=layout)
        weights.append(Weight(Slot(parameter, context, padding_row=None if at else 3), rule))
    return weights


def _compare(what: str, ours: Tensor, plain: Tensor, tolerance: float) -> None:
    if not torch.allclose(ours.float(), plain.float(), tolerance, tolerance):
        raise ArithmeticError(f"{what} differs from the plain form's")


class _Twins:
    """The same weights twice: in a fused bank, and for the plain form."""

    def __init__(self, variant: Variant, device: torch.device) -> None:
        self.ours, self.plain = _weights(variant, device), _weights(variant, device)
        self.bank = FusedBank(variant, self.ours)
        self.slack = max(1e-5, 4 * torch.finfo(variant.dtype).eps)

    def agree(self, what: str, tolerance: float) -> None:
        for ours, theirs in zip(_tensors(self.ours), _tensors(self.plain), strict=True):
            _compare(what, ours, theirs, tolerance)
            ours.copy_(theirs)

    def check_draw(self, tolerance: float) -> None:
        self.bank.draw()
        for weight in self.plain:
            weight.keep()
            weight.perturb()
            weight.copy_draw()
        for ours, theirs in zip(self.ours, self.plain, strict=True):
            _compare("the draw", ours.live(), theirs.live(), tolerance)
        for weights in (self.ours, self.plain):
            weights[1].live()[5, 6] += 1
        if self.bank.changed() != {1}:
            raise ArithmeticError("a write to the draw was not found")
        self.bank.restore()
        for weight in self.plain:
            weight.absorb()
            weight.put_back()
        _compare("a write to the draw", self.ours[1].live(), self.plain[1].live(), self.slack)
        self.ours[1].live()[5, 6] = self.plain[1].live()[5, 6]
        self.agree("the restored μ", 0)

    def check_sigma(self) -> None:
        for weight in (*self.ours, *self.plain):
            weight.live().mul_(1.0625)
        self.bank.measure_step()
        self._update_fused()
        for weight in self.plain:
            weight.measure_step()
            weight.update(2.0)
        self.agree("the new σ, or the step's size,", 1e-5)
        for weights in (self.ours, self.plain):
            cast(Tensor, weights[0].gradient())[-1, -1] = torch.inf
        self._update_fused()
        self.agree("σ after an overflow", 0)

    def _update_fused(self) -> None:
        if (size := self.bank.gradient_size()) is not None:
            self.bank.update(2.0, size)


def _tensors(weights: list[Weight]) -> Iterable[Tensor]:
    for weight in weights:
        gradient = weight.gradient()
        yield from (weight.live(), *([] if gradient is None else [gradient]))
        yield from weight.context.state.values()


@torch.no_grad()
def check(variant: Variant, device: torch.device) -> None:
    """It launches, and so compiles, just the kernels that a run with this variant will."""
    twins = _Twins(variant, device)
    twins.check_draw(0 if variant.rounds else twins.slack)
    if variant.updates:
        twins.check_sigma()
        twins.check_draw(twins.slack)  # Only now are the bounds on σ at work.
    if variant.scale_gradient:
        twins.bank.correct_gradient()
        for weight in twins.plain:
            weight.correct_gradient()
        twins.agree("the scale's gradient", 4 * twins.slack)
    if variant.clip:
        twins.bank.after_step()
        for weight in twins.plain:
            weight.after_step()
        twins.agree("the clipping", twins.slack)
