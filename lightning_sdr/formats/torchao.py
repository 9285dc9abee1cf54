"""A model whose weights are torchao's integer tensors."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import is_a, some_names
from lightning_sdr._versions import require
from lightning_sdr.formats.floats import round_weights
from lightning_sdr.formats.integers import IntegerWeight, integer_weights
from lightning_sdr.noise.model.selection import Globs
from lightning_sdr.noise.rules.base import NoiseRule

_FORWARDS = (nn.Linear.forward, nn.Conv2d.forward, nn.Embedding.forward)


def to_torchao(
    model: nn.Module, rule: NoiseRule, *, include: Globs = None, exclude: Globs = None
) -> nn.Module:
    """Round `model` in place, with torchao's integer tensors as weights, and return it.

    It computes what `round_weights` would make of it; after an error it is unchanged. The weights
    of `Linear`, `Conv2d` and `Embedding` become integers, which can be read but not written. Any
    other selected parameter holds its rounded values as floats, also in a subclass of those layers
    that has its own `forward`. A Hugging Face model's own `save_pretrained` then writes floats.
    """
    check_installed()
    weights = integer_weights(model, rule, include=include, exclude=exclude)
    if any(isinstance(weight.parameter, DTensor) for weight in weights):
        raise RefusalError(
            "to_torchao cannot convert a sharded model; load its checkpoint in one process first."
        )
    owners = defaultdict(list)
    for module in model.modules():
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners[id(parameter)].append((module, key))
    swaps = [
        (owners[id(weight.parameter)], integers)
        for weight in weights
        if all(_takes_integers(*owner) for owner in owners[id(weight.parameter)])
        and (integers := _as_parameter(weight)) is not None
    ]
    round_weights(model, rule, include=include, exclude=exclude)
    for places, integers in swaps:
        for module, key in places:
            setattr(module, key, integers)
    model.register_load_state_dict_pre_hook(_refuse_floats)
    for module in model.modules():
        if is_a(module, "PreTrainedModel"):
            vars(module)["save_pretrained"] = partial(_save_floats, module)
    return model


def check_installed() -> None:
    require("torch", "2.6", "to_torchao")
    try:
        import lightning_sdr.formats._torchao_tensor  # noqa: F401
    except ImportError as error:
        raise ImportError("to_torchao needs torchao; install it, or use round_weights.") from error


def is_integers(tensor: object) -> bool:
    return is_a(tensor, "IntxUnpackedToInt8Tensor")


def held_integers(model: nn.Module) -> list[IntegerWeight]:
    """Return the records of the weights that `to_torchao` has converted."""
    names: dict[Any, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if is_a(parameter, "ReadableIntegers"):
            names[parameter].append(name)
    widths = {getattr(torch, f"int{bits}", None): bits for bits in range(2, 9)}
    return [
        IntegerWeight(own, p, p.qdata, p.scale, widths[p.target_dtype], p.block_size[1], 1)
        for p, own in names.items()
    ]


def _takes_integers(module: nn.Module, key: str) -> bool:
    """Whether the layer would also run on torchao's own tensor, as it must once it is reloaded."""
    # Attention never calls its output layer, and `max_norm` writes to the weight.
    unusual = is_a(module, "NonDynamicallyQuantizableLinear") or getattr(module, "max_norm", None)
    return key == "weight" and type(module).forward in _FORWARDS and not unusual


def _as_parameter(weight: IntegerWeight) -> nn.Parameter | None:
    """Return None if torchao's arithmetic cannot give exactly the rounded values."""
    from lightning_sdr.formats._torchao_tensor import ReadableIntegers

    dtype = weight.parameter.dtype
    if dtype == torch.float64:
        return None
    scales = weight.scales.to(dtype).contiguous()
    blocks = tuple(
        size // count for size, count in zip(weight.integers.shape, scales.shape, strict=True)
    )
    zeros, width = torch.zeros_like(scales, dtype=torch.int8), getattr(torch, f"int{weight.bits}")
    tensor = ReadableIntegers(
        weight.integers.contiguous(), scales, zeros, width, blocks, dtype, None
    )
    if not torch.equal(tensor.dequantize(), weight.values()):
        return None
    return nn.Parameter(tensor, requires_grad=False)


def _refuse_floats(
    model: nn.Module, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any], *_: object
) -> None:
    """Stop `load_state_dict` before it has written anything."""
    floats = [
        repr(name)
        for name, parameter in model.named_parameters(prefix.removesuffix("."))
        if is_integers(parameter) and not is_integers(state.get(name, parameter))
    ]
    if floats and not metadata.get("assign_to_params_buffers"):
        raise RefusalError(
            f"to_torchao has made integers of {some_names(floats)}, and floats cannot be loaded "
            "into them; load the checkpoint before to_torchao, or into a new model."
        )


def _save_floats(
    model: Any, *args: Any, state_dict: Mapping[str, Tensor] | None = None, **kwargs: Any
) -> Any:
    """The model's own `save_pretrained`, whose files cannot hold torchao's tensors."""
    state: dict[str, Any] = dict(state_dict or model.state_dict())
    integers = {name: tensor for name, tensor in state.items() if is_integers(tensor)}
    # By address, so that tied weights stay one tensor.
    floats = {tensor.qdata.data_ptr(): tensor.dequantize() for tensor in integers.values()}
    state |= {name: floats[tensor.qdata.data_ptr()] for name, tensor in integers.items()}
    return type(model).save_pretrained(model, *args, state_dict=state, **kwargs)
