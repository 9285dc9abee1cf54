"""During a draw, a `state_dict` is μ: to read, to write to, and to load."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.memory import view_like
from lightning_sdr.noise.weight import Weight


class Holder(Protocol):
    def holds(self, weight: Weight) -> bool: ...

    def adopt(self, weight: Weight) -> None: ...


def _own_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    return dict(chain(module._parameters.items(), module._buffers.items()))


class StateDictHooks:
    """They sit on each module that owns a weight, so that a submodule's `state_dict` has them too.

    Args:
        hosts: By id, each tensor that lies within the memory of a weight, and that weight.
    """

    def __init__(
        self, model: nn.Module | None, weights: Sequence[Weight], hosts: Mapping[int, Tensor]
    ) -> None:
        self._weights = {id(weight.slot.parameter): weight for weight in weights}
        self._weights |= {key: self._weights[id(host)] for key, host in hosts.items()}
        modules = () if model is None else model.modules()
        ours = self._weights.keys()
        owners = [m for m in modules if not ours.isdisjoint(map(id, _own_tensors(m).values()))]
        self._saving = [module._state_dict_hooks for module in owners]
        self._loading = [module._load_state_dict_post_hooks for module in owners]
        self._key = -id(self)  # Torch's own keys count up from 0.
        self._holder: Holder | None = None
        # Each tensor that was handed out, with its weight and its memory during and after a draw.
        self._handed_out: Any = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[Callable[..., "StateDictHooks"], tuple[object, ...]]:
        # A copy of the model has other parameters, and must not drag our buffers along.
        return StateDictHooks, (None, (), {})

    def install(self, holder: Holder) -> None:
        self._holder = holder
        # Torch's handles for a thousand modules would cost as much as their draw on a GPU.
        for tables, hook in (
            (self._saving, self._after_saving),
            (self._loading, self._after_loading),
        ):
            for table in tables:
                table[self._key] = hook
                if len(table) > 1:
                    table.move_to_end(self._key, last=False)  # type: ignore[attr-defined]

    def remove(self) -> None:
        for table in chain(self._saving, self._loading):
            table.pop(self._key, None)
        self._holder = None

    def follow_means(self) -> None:
        """Point the tensors that were handed out at μ, which moves as a draw begins or ends."""
        for tensor, (weight, kept, live) in list(self._handed_out.items()):
            tensor.data = kept if self._holder and self._holder.holds(weight) else live

    def _after_saving(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, tensor in _own_tensors(module).items():
            weight, entry = self._weights.get(id(tensor)), state.get(prefix + key, tensor)
            # keep_vars=True asks for the live tensor.
            if tensor is None or entry is tensor or not (weight and self._holder):
                continue
            if self._holder.holds(weight):
                host, mean = weight.slot.parameter, weight.mean
                kept = mean if host is tensor else view_like(tensor, host, mean)
                state[prefix + key] = entry = shards.sharded_like(kept.detach(), tensor)
                if not weight.whole.unwraps:
                    live = shards.local(tensor).detach()
                    self._handed_out[shards.local(entry)] = weight, kept, live

    def _after_loading(self, module: nn.Module, _: object) -> None:
        for tensor in module.parameters(recurse=False):
            if (weight := self._weights.get(id(tensor))) and self._holder:
                self._holder.adopt(weight)
