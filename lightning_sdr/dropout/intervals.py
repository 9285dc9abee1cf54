"""Draws for an accelerator, where each operation costs a launch and a search costs little.

Each unit owns an interval of the tickets, and a draw searches for its ticket's interval. Integers
make the law of the draws known exactly, and their running sums deterministic.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# MPS draws its integers as int32.
TICKETS = 2**30
_HALF_TICKET = 2**15


def random_tickets(shape: Sequence[int], device: torch.device) -> Tensor:
    """Return uniform integers below `TICKETS`, from the global generator."""
    if torch.compiler.is_compiling():  # Compiled for MPS, `randint` has only a float32's bits.
        halves = torch.randint(_HALF_TICKET, (2, *shape), device=device)
        return halves[0] * _HALF_TICKET + halves[1]
    return torch.randint(TICKETS, shape, device=device)


def interval_ends(probabilities: Tensor) -> Tensor:
    """Return where each unit's tickets end, for a vector that sums to 1 or is all 0.

    A unit gets none exactly if its probability is 0.
    """
    # Their total stays below `TICKETS`, so stretching them to it leaves no interval empty.
    ends = (probabilities * (TICKETS // 2)).ceil_().long().cumsum(0)
    return (ends * TICKETS).floor_divide_(ends[-1].clamp(min=1))
