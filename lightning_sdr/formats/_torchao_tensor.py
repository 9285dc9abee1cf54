"""torchao's integer tensor, able to stand wherever a weight can.

torchao's own knows three layers' operations, fails on any other, and drops a bias that is given by
keyword. Nothing tells how a model's code reads its weights, so this one serves every reading.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from torchao.quantization import IntxUnpackedToInt8Tensor

from lightning_sdr._errors import RefusalError

_ATEN = torch.ops.aten
_COPIES = (_ATEN.detach.default, _ATEN.clone.default, _ATEN.alias.default)
_LAYERS = (functional.linear, functional.conv2d, functional.embedding)
_READ_ONLY = "After to_torchao a weight is integers, and cannot be changed."


def _on_floats(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(IntxUnpackedToInt8Tensor, lambda t: t.dequantize(), (args, kwargs))
    return function(*args, **kwargs)


class ReadableIntegers(IntxUnpackedToInt8Tensor):  # type: ignore[misc]
    to = Tensor.to

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LAYERS:  # Kept whole, for torch.export's patterns.
            return _on_floats(func, args, kwargs or {})
        if func is torch._has_compatible_shallow_copy_type:  # Asked by a module's `to`.
            return False
        if func is Tensor.__setitem__ and isinstance(args[0], cls):
            raise RefusalError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if func.is_view and torch.is_inference_mode_enabled() and not first.is_inference():
            with torch.inference_mode(False):  # A view must be of its base's kind.
                return cls.__torch_dispatch__(func, types, args, kwargs)
        if func in _COPIES:
            return super().__torch_dispatch__(func, types, args[:1], {})
        if func is _ATEN._to_copy.default and kwargs.get("dtype") in (None, first.dtype):
            return first._apply_fn_to_data(lambda part: part.to(kwargs.get("device"), copy=True))
        if func._schema.is_mutable and isinstance(first, cls):
            if func is not _ATEN.copy_.default or not isinstance(args[1], IntxUnpackedToInt8Tensor):
                raise RefusalError(_READ_ONLY)
            first.plain().copy_(cls.plain(args[1]))
            return first
        return _on_floats(func, args, kwargs)

    def plain(self) -> Any:
        """Return torchao's own tensor, on the same memory."""
        parts = [*self.tensor_data_names, *self.tensor_attribute_names]
        return IntxUnpackedToInt8Tensor(*(getattr(self, name) for name in parts))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds torchao's own tensor, and opens without this package."""
        plain = self.plain()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return (torch.nn.Parameter(plain, False) if is_parameter else plain).__reduce_ex__(protocol)
