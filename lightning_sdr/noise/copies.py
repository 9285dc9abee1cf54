"""Proof that somebody saved a random draw, and has written it back over μ."""

import math

import torch
from torch import Tensor

from lightning_sdr.noise.memory import is_on_host
from lightning_sdr.noise.weights import Weights

# Chance alone gives that much proof less than once in 10¹³ checks.
_PROOF_NATS = 30


def holds_copy(weights: Weights, drawn: list[Tensor], means: list[Tensor]) -> bool:
    """Whether more weights equal their draw than an optimiser's step can explain.

    A step that lands near a random draw hits each of the floats there equally often. A copy hits
    the draw itself. This waits for the device.
    """
    precision = torch.finfo(weights.dtype).eps
    floats_a_side, counts = precision ** (-1 / 3), []
    for chunk in weights.chunks:
        draw = chunk.gather(drawn).clone()
        back = chunk.gather(means).sub(draw)
        miss = chunk.gather(weights.tensors).sub_(draw)
        if not is_on_host(miss) or ((miss == 0) & (back != 0)).any():
            window = draw.abs_().mul_(precision * floats_a_side)
            telling = back.abs() > 2 * window
            near = telling & (miss.abs() < window)
            # Steps of just the size of a noise of ±σ hit the draw's mirror image as often.
            hits = (near & (miss == 0)).sum() - 2 * (telling & (miss == 2 * back)).sum()
            counts.append(torch.stack([hits.clamp(min=0), near.sum()]))
    # Chernoff's bound on the binomial tail.
    return any(
        hits and hits * math.log(2 * floats_a_side * hits / (math.e * near)) > _PROOF_NATS
        for hits, near in (torch.stack(counts).tolist() if counts else ())
    )
