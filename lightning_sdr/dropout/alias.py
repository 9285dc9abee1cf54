"""Walker's alias method in integers, with no loop over units: a CPU's fastest way to draw.

A draw is one random word. Its low bits choose a bucket, and its high bits choose between the
bucket's own unit and one other, the alias. Integers make the law of the draws known exactly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Up to this many units, 31 bits resolve the mean probability to one part in 8,192 or better.
_MOST_UNITS_FOR_INT32 = 2**18


class AliasTable(NamedTuple):
    """Unit i is drawn with probability exactly `numerators[i] / 2**bits`.

    There is one entry for each bucket. Its high bits hold the largest value of a word's high bits
    that draws the bucket's own unit, or −1 if none does. Its low bits are alias XOR bucket.
    """

    numerators: Tensor
    entries: Tensor
    bits: int


def random_words(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return integers whose every bit is random, from the global generator."""
    words = (count * dtype.itemsize + 7) // 8
    if torch.compiler.is_compiling():  # Dynamo cannot trace `random_`.
        bits = torch.randint(-(2**31), 2**31, (2 * words,), device=device).int()
    else:
        bits = torch.empty(words, dtype=torch.int64, device=device).random_(-(2**63), None)
    return bits.view(dtype)[:count]


def _numerators(probabilities: Tensor, live: Tensor, total: int) -> Tensor:
    """Round to integers that sum to `total`, of which each live unit gets at least 1."""
    fine = (probabilities * 2.0**62).long()
    numerators = fine.floor_divide_(fine.sum().floor_divide_(total - len(fine)).add_(1))
    # Rounding down leaves at least 1 for each unit, which is spread evenly over the live ones.
    rank = live.cumsum(0)
    spare = (rank * torch.rsub(numerators.sum(), total)).floor_divide_(rank[-1])
    return numerators.add_(spare.diff(prepend=spare.new_zeros(1)))


def alias_table(probabilities: Tensor, live: Tensor) -> AliasTable:
    """Build the table for a vector that sums to 1. Exactly the `live` units can be drawn."""
    n_units = len(probabilities)
    bits, dtype = (31, torch.int32) if n_units <= _MOST_UNITS_FOR_INT32 else (42, torch.int64)
    n_buckets = 2
    while n_buckets < n_units:  # Under torch.compile, a size may have no `bit_length`.
        n_buckets *= 2
    capacity = 2**bits // n_buckets
    numerators = _numerators(probabilities, live, 2**bits)

    # Lay the shortfalls end to end, and the surpluses too. A short bucket is filled by the unit
    # whose surplus lies where its shortfall begins. A unit that so gives more than its surplus
    # is short by the overshoot, and is filled by the next unit with a surplus.
    balance = torch.constant_pad_nd(numerators, (0, n_buckets - n_units)) - capacity
    surplus = balance.relu()
    shortfall = surplus - balance
    surplus_end, shortfall_end = surplus.cumsum(0), shortfall.cumsum(0)
    reached = shortfall_end.index_select(0, torch.searchsorted(shortfall_end, surplus_end))
    gives = surplus.bool()
    begin = torch.where(gives, surplus_end, shortfall_end - shortfall)
    given_away = torch.where(gives, reached, shortfall_end).sub_(begin)
    alias = torch.searchsorted(surplus_end, begin, right=True)

    # A full bucket's alias is never used, and may lie past the end.
    low_bits = (alias ^ torch.arange(n_buckets, device=alias.device)) & (n_buckets - 1)
    entries = low_bits.add_(torch.rsub(given_away, capacity - 1), alpha=n_buckets)
    return AliasTable(numerators, entries.to(dtype), bits)


def look_up(table: AliasTable, words: Tensor) -> Tensor:
    """Return the unit that each random word draws. `words` is overwritten."""
    low = len(table.entries) - 1
    buckets = words & low
    entries = table.entries.index_select(0, buckets)
    # The sign of this difference, shifted into every bit, selects the alias. `torch.where` would
    # take several times as long.
    to_alias = entries - words.bitwise_and_(2**table.bits - 1 - low)
    to_alias.bitwise_right_shift_(8 * words.dtype.itemsize - 1)
    return buckets.bitwise_xor_(entries.bitwise_and_(to_alias).bitwise_and_(low))
