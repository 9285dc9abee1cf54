"""Pruning and the hook-based norms keep the `.weight` that the last forward pass computed."""

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


def hooked_modules(model: nn.Module) -> list[nn.Module]:
    """Return the modules and not their hooks, as pruning again replaces the hook."""
    return [module for module in model.modules() if module._forward_pre_hooks]


def recompute_weight(module: nn.Module) -> None:
    """Without this, a weight that was computed from a draw would outlive it."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod | WeightNorm):
            hook(module, ())
        elif isinstance(hook, SpectralNorm):
            setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))
