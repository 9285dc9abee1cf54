"""What can be done with an input, which PyTorch's transforms and tensor subclasses restrict."""

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.autograd import forward_ad

_PLAIN_TYPES = (Tensor, nn.Parameter)
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY


def is_plain(x: Tensor) -> bool:
    """Say whether memory holds the values of `x`, and no compiler or transform is following it.

    Only then may kernels, in-place arithmetic and a hand-written backward replace `x * mask`.
    """
    return (
        not torch.compiler.is_compiling()
        and type(x) in _PLAIN_TYPES
        and torch._C._has_storage(x)
        and not (x._is_zerotensor() or x.is_neg())
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and torch._C._get_dispatch_mode(_PROXY_MODE) is None
    )


def is_whole_batch(x: Tensor) -> bool:
    """Say whether `x` is one rectangular batch, whose units can be measured and masked.

    A nested or distributed tensor is not, `vmap` hides part of the batch, and a tracer would
    record this batch's sizes as constants.
    """
    kind = type(x)
    if kind not in _PLAIN_TYPES and (
        not issubclass(kind, Tensor) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        return False
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return not (x.is_nested or is_traced or _may_be_under_vmap())


def _may_be_under_vmap() -> bool:
    if not torch._C._are_functorch_transforms_active():
        return False
    if torch.compiler.is_compiling():  # The compiler cannot ask which transforms are active.
        return True
    transforms = _functorch.get_interpreter_stack()
    return any(transform.key() == _functorch.TransformType.Vmap for transform in transforms)
