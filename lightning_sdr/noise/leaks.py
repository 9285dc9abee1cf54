"""The two ways in which a draw could outlive its step: `state_dict` and derived weights."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lightning_sdr.noise import shards
from lightning_sdr.noise.bank import Bank
from lightning_sdr.noise.memory import untracked, view_like


def _own_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    return dict(chain(module._parameters.items(), module._buffers.items()))


class MeansInStateDict:
    """A `state_dict` post-hook that puts μ in place of a held draw.

    It sits on each module that owns such a tensor, so that a submodule's `state_dict` has it too.
    What a `state_dict` holds is μ, so what is loaded from one is taken for μ as well.
    """

    def __init__(
        self, model: nn.Module | None, banks: Sequence[Bank], hosts: Mapping[int, Tensor]
    ) -> None:
        self._places = {id(p): (bank, at) for bank in banks for at, p in enumerate(bank.parameters)}
        self._hosts = hosts
        ours = self._places.keys() | hosts.keys()
        modules = () if model is None else model.modules()
        owners = [m for m in modules if not ours.isdisjoint(map(id, _own_tensors(m).values()))]
        self._saving = [module._state_dict_hooks for module in owners]
        self._loading = [module._load_state_dict_post_hooks for module in owners]
        self._key = -id(self)  # Torch's own keys count up from 0.

    def __reduce__(self) -> tuple[Callable[..., "MeansInStateDict"], tuple[object, ...]]:
        # A copy of the model has other parameters, and must not drag our buffers along.
        return MeansInStateDict, (None, (), {})

    def install(self) -> None:
        # A handle for each of a thousand modules would cost as much as their draw.
        for tables, hook in (
            (self._saving, self._after_saving),
            (self._loading, self._after_loading),
        ):
            for table in tables:
                table[self._key] = hook
                table.move_to_end(self._key, last=False)  # type: ignore[attr-defined]

    def remove(self) -> None:
        for table in chain(self._saving, self._loading):
            table.pop(self._key, None)

    def _after_loading(self, module: nn.Module, _: object) -> None:
        for tensor in module.parameters(recurse=False):
            bank, at = self._places.get(id(tensor), (None, 0))
            if bank and bank.held:
                with untracked():
                    bank.adopt(at)

    def _after_saving(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, tensor in _own_tensors(module).items():
            # keep_vars=True asks for the live tensor.
            if tensor is None or state.get(prefix + key, tensor) is tensor:
                continue
            host = self._hosts.get(id(tensor), tensor)
            bank, at = self._places.get(id(host), (None, 0))
            if bank and bank.held:
                mean = bank.kept[at] if host is tensor else view_like(tensor, host, bank.kept[at])
                state[prefix + key] = shards.sharded_like(mean.clone(), tensor)


class DerivedWeights:
    """Pruning and the hook-based norms keep a `.weight` that the last forward pass computed."""

    def __init__(self, model: nn.Module) -> None:
        # The modules, not their hooks: pruning again replaces the hook.
        self._modules = [module for module in model.modules() if module._forward_pre_hooks]

    def refresh(self) -> None:
        for module in self._modules:
            for hook in module._forward_pre_hooks.values():
                if isinstance(hook, BasePruningMethod | WeightNorm):
                    hook(module, ())
                elif isinstance(hook, SpectralNorm):
                    weight = hook.compute_weight(module, do_power_iteration=False)
                    setattr(module, hook.name, weight)
