"""Proof that somebody saved a random draw, and has written it back over μ."""

import math

import torch
from torch import Tensor

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import some_names
from lightning_sdr.noise.engine import Engine
from lightning_sdr.noise.model.memory import untracked

# Chance alone gives that much proof less than once in 10¹³ checks.
_PROOF_NATS = 30


@untracked()
def refuse(engine: Engine) -> None:
    """Put μ back and stop, if the latest draw has ended and been written back. This waits."""
    if engine.is_deployed or engine.rule.uses("deploy"):
        return  # A point of the grid is a value that anyone may write.
    banks, weights = engine.reached(None)
    spent = [(w, w.drawn) for w in weights if not w.held and w.drawn is not None]
    # The kernels keep no copy of a draw, but their checksums tell a tensor that holds all of one.
    spent += [(weight, weight.live()) for bank in banks for weight in bank.holding_spent_draw()]
    spent = [(w, drawn) for w, drawn in spent if w.is_random and not w.whole.unwraps]
    if names := [repr(w.context.name) for w, drawn in spent if _is_copy(w.values(), drawn, w.mean)]:
        for weight, drawn in spent:  # All of them, as a small tensor cannot prove it by itself.
            weight.live().copy_(torch.where(weight.values() == drawn, weight.mean, weight.live()))
        raise RefusalError(
            f"{some_names(names)} got back values that were saved during the step, when they held "
            "weight noise; that would leave the noise in the model. Save them inside "
            "`with callback.exact():`, or `with noise.exact():` in a plain loop."
        )


def _is_copy(weight: Tensor, drawn: Tensor, mean: Tensor) -> bool:
    """Whether more weights equal their draw than an optimiser's step from `mean` can explain.

    A step that lands near a random draw hits each of the floats there equally often. A copy hits
    the draw itself. This waits for the device.
    """
    # Few weights are candidates after an ordinary step, and booleans take little memory.
    if not (weight == drawn).logical_and_(drawn != mean).any():
        return False
    precision = torch.finfo(drawn.dtype).eps
    floats_a_side = precision ** (-1 / 3)
    window = drawn.abs().mul_(precision * floats_a_side)
    back, miss = mean - drawn, weight - drawn
    telling = back.abs() > 2 * window
    near = telling & (miss.abs() < window)
    # If the noise is ±σ and the steps are too, μ + σ is hit by chance. Then μ − σ is hit as
    # often, so hits there are counted against the proof.
    hits = int((near & (miss == 0)).sum()) - 2 * int((telling & (miss == 2 * back)).sum())
    if hits <= 0:
        return False
    # Chernoff's bound on the binomial tail.
    return hits * math.log(2 * floats_a_side * hits / (math.e * int(near.sum()))) > _PROOF_NATS
