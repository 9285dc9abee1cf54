"""The two ways in which a draw could outlive its step: `state_dict` and derived weights."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lightning_sdr.sdr import shards
from lightning_sdr.sdr.bank import Bank


class MeansInStateDict:
    """A `state_dict` post-hook that puts μ in place of a held draw, under every alias."""

    def __init__(self, banks: Sequence[Bank] = ()) -> None:
        self._banks = banks

    def __reduce__(self) -> tuple[Callable[[], "MeansInStateDict"], tuple[()]]:
        # A copy of the model has other parameters, and must not drag our buffers along.
        return MeansInStateDict, ()

    def __call__(self, module: nn.Module, state: dict[str, Any], *_: object) -> None:
        means = {
            (shards.local(parameter).data_ptr(), parameter.shape): (kept, parameter)
            for bank in self._banks
            if bank.held
            for parameter, kept in zip(bank.parameters, bank.kept, strict=True)
            if kept.numel()
        }
        copies: dict[int, Tensor] = {}
        for key, value in state.items():
            # keep_vars=True asks for the live parameter.
            if not isinstance(value, Tensor) or isinstance(value, nn.Parameter) or value.is_sparse:
                continue
            if found := means.get((shards.local(value).data_ptr(), value.shape)):
                kept, parameter = found
                if id(kept) not in copies:
                    copies[id(kept)] = shards.sharded_like(kept.clone(), parameter)
                state[key] = copies[id(kept)]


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
