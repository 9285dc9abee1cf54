"""Which parameters get noise, followed through freezing, pruning, tying and moves."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import AveragedModel

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import as_globs, is_a, matching, plain_name, some_names
from lightning_sdr.noise.context import Clock, WeightContext
from lightning_sdr.noise.model import lora, shards
from lightning_sdr.noise.model.layout import layout_of
from lightning_sdr.noise.rules.base import NoiseRule

Globs = str | Sequence[str] | None


@dataclass(eq=False)
class Slot:
    """One selected parameter.

    Attributes:
        started: Whether `context.state` has been made or loaded.
        on_shards: Whether that state is this process's part alone.
        in_rnn: cuDNN's `flatten_parameters` gives it new memory at every call.
        was_rounded: It was trained for a rule's deployed values, so freezing does not deselect it.
        adapter: The LoRA layer whose base it is, under `merge_lora`.
        observed: A quantisation observer reads it, and would record the draw.
    """

    parameter: nn.Parameter
    context: WeightContext
    names: list[str] = field(default_factory=list)
    padding_row: int | None = None
    started: bool = False
    on_shards: bool = False
    in_rnn: bool = False
    was_rounded: bool = False
    adapter: nn.Module | None = None
    observed: bool = False

    @property
    def name(self) -> str:
        return self.context.name

    def state_tensor(self, key: str) -> Tensor:
        """Return a tensor of the rule's state, sharded like the parameter if it is a part."""
        value = self.context.state[key]
        is_part = self.on_shards and value.dim() > 0
        return shards.sharded_like(value, self.parameter) if is_part else value


def unwrapped(model: nn.Module) -> nn.Module:
    """Look through DDP and Fabric, so that names and `state_dict` are the model's own."""
    if not isinstance(model, nn.Module):
        raise RefusalError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = vars(model).get(
        "_original_module", dict(model._modules.items()).get("_original_module")
    )
    return model if inner is None else unwrapped(inner)


def all_parameters(model: nn.Module, clock: Clock) -> list[Slot]:
    slots: dict[int, Slot] = {}
    averages: tuple[str, ...] = ()
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if isinstance(module, AveragedModel):
            averages += (prefix,)
        if prefix.startswith(averages):
            continue
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if not (parameter.is_floating_point() or parameter.is_complex()):
                continue
            unpruned = key.removesuffix("_orig")
            keys = (
                [unpruned, key]
                if unpruned != key and hasattr(module, f"{unpruned}_mask")
                else [key]
            )
            names = [plain_name(prefix + key) for key in keys]
            shape = torch.Size() if is_lazy(parameter) else parameter.shape
            slot = slots.setdefault(
                id(parameter), Slot(parameter, WeightContext(names[0], shape, clock))
            )
            slot.names += names
            slot.in_rnn |= isinstance(module, nn.RNNBase)
            slot.observed |= any(map(_observes_weights, module.named_children()))
            slot.context.layout = layout_of(module, path, shape)
            if unpruned == "weight" and isinstance(module, nn.Embedding | nn.EmbeddingBag):
                slot.padding_row = module.padding_idx
    return list(slots.values())


def input_widths(model: nn.Module) -> dict[str, int]:
    """Count the input channels of each matrix and kernel, which a group size must divide."""
    slots = [s for s in all_parameters(model, Clock(0)) if s.parameter.is_floating_point()]
    contexts = [slot.context for slot in slots if len(slot.context.shape) > 1]
    return {context.name: context.layout.inputs(context.shape) for context in contexts}


class Selection:
    """The checked `include`, `exclude`, `frozen` and `merge_lora`, for one rule."""

    def __init__(
        self,
        rule: NoiseRule,
        include: Globs,
        exclude: Globs,
        frozen: bool,
        merge_lora: bool = False,
    ) -> None:
        if not isinstance(rule, NoiseRule):
            raise RefusalError(
                f"rule must be a NoiseRule, such as RelativeNoise(0.1), got {rule!r}."
            )
        self.rule = rule
        self.include = as_globs("include", include)
        self.exclude = as_globs("exclude", exclude)
        self.frozen, self.merge_lora = bool(frozen), bool(merge_lora)

    def _is_wanted(self, slot: Slot) -> bool:
        also = self.frozen or slot.was_rounded or slot.adapter is not None
        return slot.parameter.requires_grad or also

    def is_active(self, slot: Slot) -> bool:
        """Whether the parameter is perturbed as things stand."""
        parameter = slot.parameter
        dense = not is_lazy(parameter) and parameter.layout == torch.strided
        wanted = self._is_wanted(slot) and not slot.observed
        if self.rule.uses("deploy") and is_a(parameter, "IntxUnpackedToInt8Tensor"):
            return False  # torchao has already rounded it.
        return wanted and dense and parameter.numel() > 0 and parameter.dim() >= self.rule.min_dims

    def _matches(self, model: nn.Module, clock: Clock, *, required: bool) -> list[Slot]:
        slots = all_parameters(model, clock)
        names = [name for slot in slots for name in slot.names]
        if self.merge_lora:
            layers, adapters_own = lora.adapters(model)
            if required and not layers:
                raise RefusalError("merge_lora=True needs a model with peft's LoRA layers.")
            slots = [slot for slot in slots if id(slot.parameter) not in adapters_own]
            for slot in slots:
                slot.adapter = layers.get(id(slot.parameter))

        def named_by(argument: str, globs: list[str]) -> set[str]:
            return matching(argument, globs, names, "parameter", required=required)

        included = set(names) if self.include is None else named_by("include", self.include)
        excluded = named_by("exclude", self.exclude or [])
        return [
            slot
            for slot in slots
            if included.intersection(slot.names)
            and excluded.isdisjoint(slot.names)
            and (is_lazy(slot.parameter) or slot.parameter.dim() >= self.rule.min_dims)
        ]

    def apply(self, model: nn.Module, clock: Clock, previous: list[Slot] | None) -> list[Slot]:
        """Return the matching parameters in registration order, each with the state it had."""
        # Only the first selection must match: a run may later remove what a glob named.
        matches = self._matches(model, clock, required=previous is None)
        slots = [slot for slot in matches if slot.parameter.is_floating_point()]
        if previous is None:
            if not slots:
                dims = f" of {self.rule.min_dims} or more dimensions" if self.rule.min_dims else ""
                raise RefusalError(
                    f"include={self.include} and exclude={self.exclude} leave none of the model's "
                    f"real floating-point parameters{dims} for weight noise; select at least one."
                )
            for slot in slots[: len(slots) // 2]:
                slot.context.early = True
            return slots
        by_identity = {id(slot.parameter): slot for slot in previous}
        by_name = {slot.name: slot for slot in previous}
        for slot in slots:
            if old := by_identity.get(id(slot.parameter), by_name.get(slot.name)):
                slot.context.early, slot.was_rounded = old.context.early, old.was_rounded
                if old.context.shape == slot.context.shape or not old.context.shape:
                    slot.context.state = old.context.state
                    slot.started, slot.on_shards = old.started, old.on_shards
        return slots

    def check_disjoint(self, ours: list[Slot], others: Iterable[list[Slot]]) -> None:
        taken = {id(slot.parameter) for theirs in others for slot in theirs}
        for slot in ours:
            if id(slot.parameter) in taken:
                raise RefusalError(
                    f"Two weight-noise callbacks both select {slot.name!r}; give them include or "
                    "exclude globs that do not overlap."
                )

    def warn_of_gaps(self, model: nn.Module) -> None:
        """Say what was selected but will not be trained as the user expects."""
        for message in self._gaps(model, self._matches(model, Clock(0), required=False)):
            shards.warn_once(message)

    def _gaps(self, model: nn.Module, slots: list[Slot]) -> Iterator[str]:
        wanted = list(filter(self._is_wanted, slots))
        odd = {
            "complex": [repr(s.name) for s in wanted if s.parameter.is_complex()],
            "sparse": [repr(s.name) for s in wanted if s.parameter.layout != torch.strided],
        }
        for kind, names in odd.items():
            if names:
                yield (
                    f"Weight noise leaves {some_names(names)} alone, as it does all {kind} "
                    "parameters; name them in exclude to silence this."
                )
        for glob in self.include or ["*"]:
            hits = [
                any(matching("include", [glob], slot.names, "", required=False) for slot in some)
                for some in (slots, wanted)
            ]
            if hits == [True, False]:
                subject = f"include glob {glob!r} matches" if self.include else "The selection has"
                yield (
                    f"{subject} only frozen parameters, which get no noise until they are "
                    "unfrozen; pass frozen=True to perturb them as they are."
                )
        selected = {id(slot.parameter) for slot in wanted}
        owners = {
            repr(plain_name(path)): module
            for path, module in model.named_modules()
            if not selected.isdisjoint(map(id, module.parameters(recurse=False)))
        }
        derived = [name for name, module in owners.items() if _derives_its_weight(module)]
        if derived and self.rule.uses("deploy"):
            yield (
                f"The weights of {some_names(derived)} are computed from other parameters, so "
                "they will not lie on the grid; remove the parametrisation, or exclude them."
            )
        if observed := {repr(s.name.rpartition(".")[0]): None for s in wanted if s.observed}:
            yield (
                f"The quantisation observers of {some_names(observed)} would record the draw, so "
                "those layers get none; exclude them, or train for quantisation with Rounding."
            )


def _derives_its_weight(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks.values()
    normed = any(is_a(hook, "WeightNorm") or is_a(hook, "SpectralNorm") for hook in hooks)
    return normed or is_a(module, "ParametrizationList")


def _observes_weights(child: tuple[str, nn.Module]) -> bool:
    name, module = child
    return "weight" in name and (is_a(module, "FakeQuantizeBase") or is_a(module, "ObserverBase"))
