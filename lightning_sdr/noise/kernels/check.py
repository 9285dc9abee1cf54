"""Before a process trusts a recipe's kernels on a device, they must agree with the torch form."""

from functools import cache, partial

import torch
from torch import Tensor, nn

from lightning_sdr._triton import Kernels
from lightning_sdr.noise.bank import Bank
from lightning_sdr.noise.context import Clock, WeightContext
from lightning_sdr.noise.kernels.recipes import Recipe
from lightning_sdr.noise.layout import Layout
from lightning_sdr.noise.presenter import Kind
from lightning_sdr.noise.rules.absolute import AbsoluteNoise
from lightning_sdr.noise.rules.analog import AnalogNoise
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.delta import DeltaRule
from lightning_sdr.noise.rules.noise_ratio import NoiseRatio
from lightning_sdr.noise.rules.relative import RelativeNoise
from lightning_sdr.noise.rules.rounding import Rounding
from lightning_sdr.noise.selection import Slot

_CLIP = 1.5


@cache
def kernels_for(recipe: Recipe) -> Kernels:
    return Kernels("weight noise", partial(check, recipe))


def _rule(recipe: Recipe) -> NoiseRule:
    if recipe.draw == "torchao":
        return Rounding(3, group_size=recipe.span, scale_gradient=recipe.scale_gradient)
    if recipe.draw == "signed":
        return Rounding(3, group_size=recipe.span, grid="signed", scale_gradient=True)
    return {
        "own": DeltaRule(0.5),
        "own or rms": NoiseRatio(0.5, ratio=0.5, ramp_epochs=0),
        "constant": AbsoluteNoise(0.5),
        "rms": RelativeNoise(0.5),
        "channel rms": RelativeNoise(0.5, per="channel"),
        "channel max": AnalogNoise(
            0.5, clip=_CLIP, clip_per="tensor" if recipe.clip == "tensor" else "channel"
        ),
    }[recipe.draw]


def _bank(recipe: Recipe, device: torch.device) -> Bank:
    """The same one at each call, with tensors that take each of the kernels' paths."""
    rule, clock, generator = _rule(recipe), Clock(0, draw="check"), torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, recipe.dtype)

    unaligned = random(1 + 3 * 64 * 5)[1:].view(3, 64, 5)
    weights = [random(33, 64), random(64, 40).T, unaligned, random(64)]
    weights[0][1, 2] = -torch.inf
    slots = []
    for at, weight in enumerate(weights[: 3 if rule.min_dims > 1 else None]):
        parameter = nn.Parameter(weight)
        parameter.grad = torch.empty_like(weight).copy_(random(*weight.shape))
        layout = Layout(min(1, weight.dim() - 1))
        context = WeightContext(str(at), weight.shape, clock, early=at == 0, layout=layout)
        slots.append(Slot(parameter, context, padding_row=None if at else 3))
    return Bank(Kind.of(slots[0], rule, False), rule, slots)


def _agree(what: str, ours: list[Tensor], theirs: list[Tensor], tolerance: float = 0) -> None:
    for left, right in zip(ours, theirs, strict=True):
        if not torch.allclose(left.float(), right.float(), tolerance, tolerance):
            raise ArithmeticError(f"{what} differs from the torch form's")


@torch.no_grad()
def check(recipe: Recipe, device: torch.device) -> None:
    """It launches, and so compiles, just the kernels that a run with this recipe will."""
    from lightning_sdr.noise.kernels.launcher import Launcher

    ours, theirs = _bank(recipe, device), _bank(recipe, device)
    launcher, slack = Launcher(ours, recipe), max(1e-5, 4 * torch.finfo(recipe.dtype).eps)
    live, oracle = ours.live().tensors, theirs.live().tensors
    weights, order = launcher.table_of(live), launcher.order()

    launcher.keep_and_draw(weights, order)
    theirs.keep()
    theirs.perturb(False)
    theirs.seal(False, False)
    _agree("the draw", live, oracle, 0 if recipe.rounds else slack)

    for tensors in (live, oracle):
        tensors[1][5, 6] += 1
    if launcher.changed(weights, order) != [1]:
        raise ArithmeticError("a write to the draw was not found")
    launcher.restore(weights, order)
    theirs.absorb()
    theirs.put_back()
    _agree("a write to the draw", live, oracle, slack)
    live[1][5, 6] = oracle[1][5, 6]
    _agree("the restored μ", live, oracle)

    if recipe.updates:
        gradients, overflow = launcher.inspect(weights, ours.gradients())
        launcher.update(gradients, 2.0, overflow)
        theirs.update(2.0, overflow.new_zeros(()))
        _agree("the new σ", _sigmas(ours), _sigmas(theirs), 1e-5)
    if recipe.scale_gradient:
        launcher.correct(weights, ours.gradients())
        theirs.correct_gradients()
        _agree("the scale's gradient", _gradients(ours), _gradients(theirs), slack)
    if recipe.clip:
        launcher.clip(weights, _CLIP)
        theirs.after_step()
        _agree("the clipping", live, oracle, slack)


def _sigmas(bank: Bank) -> list[Tensor]:
    return [sigma for slot in bank.slots for sigma in slot.context.state.values()]


def _gradients(bank: Bank) -> list[Tensor]:
    return [gradient for gradient in bank.gradients() if gradient is not None]
