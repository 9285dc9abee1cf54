"""What the kernels must be compiled for, to stand in for a built-in rule."""

from typing import NamedTuple

import torch

from lightning_sdr.noise.context import Clock
from lightning_sdr.noise.rules.absolute import AbsoluteNoise
from lightning_sdr.noise.rules.analog import AnalogNoise
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.delta import DeltaRule
from lightning_sdr.noise.rules.noise_ratio import NoiseRatio
from lightning_sdr.noise.rules.relative import RelativeNoise
from lightning_sdr.noise.rules.rounding import Rounding

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SPANS = (8, 16, 32, 64)


class Variant(NamedTuple):
    """A rule's numbers are no part of it, so changing them compiles nothing.

    Attributes:
        draw: Where σ comes from: each weight's "own", "own or rms", one "constant", the tensor's
            "rms", the "channel rms" or the "channel max". Or else the grid, "torchao" or "signed".
        span: How many weights of a group one program reads at a time.
        clip: Whether weights are clipped by "channel" or by "tensor".
    """

    dtype: torch.dtype
    draw: str
    span: int = _SPANS[-1]
    clip: str | None = None
    scale_gradient: bool = False

    @property
    def rounds(self) -> bool:
        return self.draw in ("torchao", "signed")

    @property
    def by_group(self) -> bool:
        return self.rounds or self.draw in ("channel rms", "channel max")

    @property
    def by_tensor(self) -> bool:
        return self.draw in ("rms", "own or rms")

    @property
    def updates(self) -> bool:
        return self.draw in ("own", "own or rms")


def variant_of(rule: NoiseRule, dtype: torch.dtype) -> Variant | None:
    """A subclass may change anything, and a user's law has its own sampler, so they get none."""
    if dtype not in DTYPES or not isinstance(getattr(rule, "distribution", ""), str):
        return None
    if type(rule) is Rounding and rule.quantizer is None:
        span = next((s for s in _SPANS if rule.group_size and s >= rule.group_size), _SPANS[-1])
        return Variant(dtype, rule.grid, span, scale_gradient=rule.scale_gradient)
    if type(rule) is AnalogNoise:
        return Variant(dtype, "channel max", clip=rule.clip_per if rule.clip else None)
    if type(rule) is RelativeNoise:
        return Variant(dtype, "rms" if rule.per == "tensor" else "channel rms")
    draw = {DeltaRule: "own", NoiseRatio: "own or rms", AbsoluteNoise: "constant"}.get(type(rule))
    return Variant(dtype, draw) if draw else None


def strength_of(rule: NoiseRule, clock: Clock) -> float:
    """Return the one number that the draw's kernel takes from the rule."""
    if isinstance(rule, Rounding):
        return float(2 ** (rule.bits_at(clock) - 1))
    if isinstance(rule, RelativeNoise | NoiseRatio):
        return rule.ratio_at(clock)
    if isinstance(rule, AnalogNoise):
        return rule.ratio
    return rule._sigma if isinstance(rule, AbsoluteNoise) else 0.0
