"""Shows a rule its weights as it needs them: plain, whole enough, merged, and without masks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_sdr._errors import RefusalError
from lightning_sdr.noise import lora, shards
from lightning_sdr.noise.memory import is_plain, is_real
from lightning_sdr.noise.rules.base import NoiseRule, seeded_for_all_processes
from lightning_sdr.noise.selection import Slot
from lightning_sdr.noise.weights import Weights, norms

# An entry this large, such as -inf, is a mask and no weight.
MASK_SIZE = 1e9


def mask_size(dtype: torch.dtype) -> float:
    return min(MASK_SIZE, torch.finfo(dtype).max / 2)


def masks(tensor: Tensor) -> Tensor:
    return (tensor.abs() < mask_size(tensor.dtype)).logical_not_()


def _with_masks(tensors: list[Tensor]) -> list[int]:
    """Return the positions of those that may have masks. This waits for the device."""
    sizes, limit = norms(tensors), mask_size(tensors[0].dtype) / 2
    return [
        at for at, size in enumerate(sizes.tolist() if is_real(sizes) else ()) if not size < limit
    ]


def plain_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class Kind(NamedTuple):
    """What the parameters of one bank share.

    Attributes:
        owners: Tells apart those that different optimisers step.
        wanders: They are an RNN's, which cuDNN's `flatten_parameters` moves at every call.
        overlaps: They share memory with other tensors.
        shared_by: The processes over which FSDP2 splits them.
        gathered: The rule needs more than this process's part.
        wrapped: They are of a tensor subclass that keeps its values elsewhere.
        staged: The name of a parameter that is alone in its bank, as the rule works on a copy.
        fused: The kernels can take them.
    """

    device: torch.device
    dtype: torch.dtype
    trained: bool
    owners: tuple[bool, ...]
    wanders: bool
    overlaps: bool
    shared_by: tuple[ProcessGroup, ...]
    gathered: bool
    wrapped: bool
    staged: str
    fused: bool = False

    @classmethod
    def of(cls, slot: Slot, rule: NoiseRule, overlaps: bool) -> "Kind":
        p, split = slot.parameter, shards.split_axes(slot.parameter)
        by_channel = rule.reach == "channel" and split == {0} and slot.context.layout.input_axis
        on_shards = rule.reach == "element" or by_channel or (rule.reach == "rms" and rule.batched)
        gathered = bool(split) and (not on_shards or slot.adapter is not None)
        wrapped = not is_plain(shards.local(p))
        staged = slot.name if gathered or wrapped or slot.adapter is not None else ""
        alike = (p.device, p.dtype, p.requires_grad, slot.owners, slot.wanders, overlaps)
        return cls(*alike, shards.shard_groups(p), gathered, wrapped, staged)


class Presenter:
    """Calls a rule's methods for one bank. They take that bank's tensors, or copies of some."""

    def __init__(self, kind: Kind, rule: NoiseRule, slots: list[Slot]) -> None:
        self._kind, self._rule, self._slots = kind, rule, slots
        self._contexts = [slot.context for slot in slots]
        self.kept = self._room_for_means()
        for slot in slots:
            self._prepare(slot)

    def _room_for_means(self) -> list[Tensor]:
        parts = [shards.local(slot.parameter).detach() for slot in self._slots]
        if not self._kind.wrapped:
            return list(map(torch.empty_like, parts))
        try:
            plain_copy(parts[0].copy_(kept := parts[0].clone()))
        except Exception as error:
            raise RefusalError(
                f"{self._kind.staged!r} is of the tensor subclass {type(parts[0]).__name__}, which "
                f"cannot be copied and restored ({error}); name it in exclude."
            ) from error
        return [kept]

    def _prepare(self, slot: Slot) -> None:
        """Make the rule's state, or bring it to the parameter's device and sharding."""
        parameter, context = slot.parameter, slot.context
        on_shards = bool(self._kind.shared_by) and not self._kind.gathered
        if slot.on_shards and not on_shards:
            slot.started = slot.on_shards = False
        context.padding_row = slot.padding_row
        if not slot.started and self._rule.uses("initial_state"):
            whole = shards.gathered(parameter.detach())
            whole = plain_copy(whole) if self._kind.wrapped else whole
            if _with_masks([whole]):
                whole = whole.masked_fill(masks(whole), 0)
            with seeded_for_all_processes("state", whole, context):
                context.state = dict(self._rule.initial_state(whole, context))
        slot.started = True
        context.state = {key: value.to(parameter.device) for key, value in context.state.items()}
        if on_shards and not slot.on_shards:
            context.state = {k: shards.shard_of(v, parameter) for k, v in context.state.items()}
            slot.on_shards = True
        if on_shards and slot.padding_row is not None:
            row = slot.padding_row - shards.first_local_row(parameter)
            context.padding_row = row if 0 <= row < len(shards.local(parameter)) else None

    def weights(self, tensors: list[Tensor]) -> Weights:
        return Weights(tensors, self._contexts, () if self._kind.gathered else self._kind.shared_by)

    def _whole(self, part: Tensor) -> Tensor:
        like = self._slots[0].parameter
        return shards.gathered(shards.sharded_like(part, like)) if self._kind.gathered else part

    def own_part(self, whole: Tensor) -> Tensor:
        return shards.shard_of(whole, self._slots[0].parameter) if self._kind.gathered else whole

    @contextmanager
    def _shown(self, weights: Weights, *, write: bool, merged: bool = True) -> Iterator[Weights]:
        """Yield `weights`, or copies of them. With `write`, changes to those are taken over."""
        sources, adapter, delta = weights.tensors, self._slots[0].adapter, None
        if self._kind.staged:
            sources, odd = [plain_copy(self._whole(sources[0]))], [0]
            if adapter is not None and merged:
                sources[0] += (delta := lora.delta(adapter))
        else:
            odd = _with_masks(sources)  # One may be set at any time.
        found = {at: masks(sources[at]) for at in odd}
        shown = [t.masked_fill(found[at], 0) if at in found else t for at, t in enumerate(sources)]
        yield Weights(shown, weights.contexts, weights.shared_by, weights.again) if odd else weights
        for at in odd if write else ():
            result = torch.where(found[at], sources[at], shown[at])
            weights.tensors[at].copy_(self.own_part(result if delta is None else result - delta))

    def perturb(self, weights: Weights, deployed: bool) -> None:
        rule = self._rule
        change = rule.deploy_all if deployed else rule.perturb_all

        def sparing_padding(shown: Weights) -> None:
            spared = shown if rule.spares_padding and not deployed else ()
            rows = [w[c.padding_row] for w, c in spared if c.padding_row is not None]
            before = [row.clone() for row in rows]
            change(shown)
            for row, values in zip(rows, before, strict=True):
                row.copy_(values)

        if rule.reach == "element" and rule.batched and not self._kind.staged:
            sparing_padding(weights)  # Noise leaves a mask a mask, and takes it no further.
        else:
            with self._shown(weights, write=True) as shown:
                sparing_padding(shown)

    def update(self, means: Weights, gradients: list[Tensor | None], scale: float | Tensor) -> None:
        dense = [None if g is None else self._whole(g).to_dense() for g in gradients]
        with self._shown(means, write=False) as shown:
            self._rule.update_all(shown, dense, scale)

    def correct_gradients(self, means: Weights, gradients: list[Tensor | None]) -> None:
        dense = [None if g is None or g.is_sparse else self._whole(g) for g in gradients]
        with self._shown(means, write=False) as shown:
            self._rule.correct_gradient_all(shown, dense)
        if self._kind.gathered and gradients[0] is not None and dense[0] is not None:
            gradients[0].copy_(self.own_part(dense[0]))

    def after_step(self, weights: Weights) -> None:
        with self._shown(weights, write=True, merged=False) as shown:
            self._rule.after_step_all(shown)

    def sigmas(self, means: Weights) -> tuple[Weights, list[Tensor | None]]:
        """Return μ and σ, both as the rule sees them."""
        with self._shown(means, write=False) as shown:
            return shown, list(self._rule.sigma_all(shown))
