"""The shipped rules as Triton kernels, each of which serves a whole bank in one launch.

| Stage | Launches |
| --- | --- |
| Draw | `measure` or `sum_parts` if σ or a scale follows from the weights, and `keep_and_draw` |
| Restore | `restore` |
| σ update | the gradients' addresses, `inspect_gradients` and `update_sigmas` |
| `scale_gradient` | the gradients' addresses and `correct_gradients` |
| Clipping | `measure` or `sum_parts`, and `clip_weights` |

Nothing is atomic, so a seed gives the same run every time. Triton is imported at the first draw.
"""

from lightning_sdr._triton import wanted
from lightning_sdr.noise import shards
from lightning_sdr.noise.bank import Bank
from lightning_sdr.noise.kernels.bank import FusedBank
from lightning_sdr.noise.kernels.geometry import geometry_of
from lightning_sdr.noise.kernels.recipes import recipe_of
from lightning_sdr.noise.memory import is_real
from lightning_sdr.noise.presenter import Kind
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.selection import Slot


def kind_of(slot: Slot, rule: NoiseRule, overlaps: bool) -> Kind:
    """What the kernels cannot take is of another kind, and so leaves the rest to them."""
    kind = Kind.of(slot, rule, overlaps)
    recipe = recipe_of(rule, kind.dtype) if wanted(kind.device) else None
    if recipe is None or kind.staged or overlaps or (kind.shared_by and recipe.by_tensor):
        return kind
    # A shard is judged by the whole too, so that all processes make the same banks.
    tensors = slot.parameter, shards.local(slot.parameter)
    layout, group_size = slot.context.layout, getattr(rule, "group_size", None)
    fits = all(is_real(t) and geometry_of(t, layout, recipe, group_size) for t in tensors)
    return kind._replace(fused=fits)


def bank_of(kind: Kind, rule: NoiseRule, slots: list[Slot]) -> Bank:
    return (FusedBank if kind.fused else Bank)(kind, rule, slots)
