"""The built-in rules as Triton kernels, each of which serves a whole bank of weights in one launch.

| Stage | Launches |
| --- | --- |
| Draw | `measure` or `sum_parts` if σ or a scale follows from the weights, and `keep_and_draw` |
| Restore | `find_changes` if the user's code follows backward, and `restore` |
| σ update | the gradients' addresses, `inspect_gradients` and `update_sigmas` |
| The size of a step | `measure_steps`, and `sum_steps` if a tensor has several parts |
| `scale_gradient` | the gradients' addresses and `correct_gradients` |
| Clipping | `measure` or `sum_parts`, and `clip_weights` |

`noise_ratio` takes one more launch if a bias has over 8,192 entries.

Nothing is atomic, so a seed gives the same run every time. Triton is imported at the first draw.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import torch

from lightning_sdr._triton import Kernels, wanted
from lightning_sdr.noise.kernels.geometry import geometry_of
from lightning_sdr.noise.kernels.variants import Variant, variant_of
from lightning_sdr.noise.model.memory import untracked
from lightning_sdr.noise.weight import Weight

if TYPE_CHECKING:
    from lightning_sdr.noise.kernels.bank import FusedBank


def _check(variant: Variant, device: torch.device) -> None:
    from lightning_sdr.noise.kernels.check import check

    check(variant, device)


@cache
def kernels_for(variant: Variant) -> Kernels:
    return Kernels("weight noise", partial(_check, variant))


def fitting_variant(weight: Weight) -> Variant | None:
    """Return the kernels that can take this weight, if any can."""
    variant = variant_of(weight.rule, weight.mean.dtype)
    if variant is None or weight.whole.is_needed or (weight.shared_by and variant.by_tensor):
        return None
    return variant if geometry_of(weight.live(), weight, variant) else None


@untracked()
def fused_banks(
    weights: Sequence[Weight], optimizers: Collection[frozenset[int]]
) -> "list[FusedBank]":
    """Group the weights that the kernels can take, so that no optimiser steps a part of a bank."""
    alike: dict[tuple[Variant, torch.device, object], list[Weight]] = defaultdict(list)
    for weight in weights:
        if wanted(device := weight.mean.device) and (variant := fitting_variant(weight)):
            owners = tuple(id(weight.slot.parameter) in ids for ids in optimizers)
            alike[variant, device, (weight.is_trained, owners)].append(weight)
    usable = [(key[0], some) for key, some in alike.items() if kernels_for(key[0]).usable(key[1])]
    if not usable:
        return []
    from lightning_sdr.noise.kernels.bank import FusedBank

    return [FusedBank(variant, some) for variant, some in usable]
