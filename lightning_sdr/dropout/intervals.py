"""Draws for an accelerator, where each operation costs a launch and a search costs little.

Each unit owns an interval of the integers below `RANDOM_RANGE`. A draw takes a random integer and
searches for its interval. Integers make the law known exactly, and running sums deterministic.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# The range fits in an int32, because MPS draws its integers in that type.
RANDOM_RANGE = 2**30
_HALF_OF_THE_BITS = 2**15


def random_integers(shape: Sequence[int], device: torch.device) -> Tensor:
    """Return uniform integers below `RANDOM_RANGE`, from the global generator."""
    if torch.compiler.is_compiling():  # Compiled for MPS, `randint` has only a float32's bits.
        halves = torch.randint(_HALF_OF_THE_BITS, (2, *shape), device=device)
        return halves[0] * _HALF_OF_THE_BITS + halves[1]
    return torch.randint(RANDOM_RANGE, shape, device=device)


def interval_ends(probabilities: Tensor) -> Tensor:
    """Return where each unit's interval ends, for a vector that sums to 1 or is all 0.

    An interval is empty exactly if its probability is 0.
    """
    # The widths sum to less than the range, so stretching them to fill it leaves none empty.
    ends = (probabilities * (RANDOM_RANGE // 2)).ceil_().long().cumsum(0)
    return (ends * RANDOM_RANGE).floor_divide_(ends[-1].clamp(min=1))
