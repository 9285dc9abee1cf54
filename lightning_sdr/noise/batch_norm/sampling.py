"""How far to trust statistics that were measured on few rows."""

import torch
from torch import Tensor

# A measurement on this many rows is always taken whole.
_ENOUGH_ROWS = 256
# In multiples of what chance explains: below the first a difference is ignored, and from the
# second on it is taken whole.
_DOUBTFUL, _CERTAIN = 2, 10
_FEW_ROWS = 16


def row_moments(inputs: Tensor) -> Tensor:
    """Return each row's mean, and its mean square about the batch's mean, for each channel."""
    values = inputs.detach().float().reshape(*inputs.shape[:2], -1)
    squares = (values - values.mean((0, 2), keepdim=True)).square()
    return torch.stack([values.mean(2), squares.mean(2)], 1)


def best_guess(measured: list[Tensor], rows: list[Tensor], running: list[Tensor]) -> list[Tensor]:
    """Move the running mean and variance towards the measured ones, as far as those prove.

    The running averages rest on more batches, so they are better unless they are biased. Sizes
    are mean squared changes in the layer's normalised output. `rows` are from `row_moments`.
    """
    moments = torch.cat(rows)
    if len(moments) >= _ENOUGH_ROWS:
        return measured
    variance = (measured[1] + running[1]).float() / 2 + 1e-12
    units = torch.stack([variance, 4 * variance**2])
    distance = ((torch.stack(measured) - torch.stack(running)) ** 2 / units).mean()
    # A single row shows no spread, so take that of independent normal values.
    chance = (moments.var(0) / units).mean() / len(moments) if len(moments) > 1 else 0.75
    # Few rows also show their own spread badly, as in Student's t.
    chance = chance * (1 + _FEW_ROWS / len(moments))
    share = ((distance / chance - _DOUBTFUL) / (_CERTAIN - _DOUBTFUL)).nan_to_num(1).item()
    if share >= 1:
        return measured
    return [old.lerp(new, max(0, share)) for old, new in zip(running, measured, strict=True)]
