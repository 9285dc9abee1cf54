"""Integers and scales in the `pack-quantized` format of `compressed-tensors`."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_sdr._errors import RefusalError
from lightning_sdr._versions import require
from lightning_sdr.formats.integers import IntegerWeight

# By default transformers leaves a layer without its `weight` until the whole model is first called.
# These architectures bear that, and their float16 scales are then widened before they multiply.
# Any other is told to unpack while loading, which multiplies in the dtype of the stored scales.
LOADED_PACKED = ("llama", "mistral", "qwen2", "qwen3")


def check_installed() -> None:
    try:
        import compressed_tensors  # noqa: F401
    except ImportError as error:
        raise ImportError(
            'Packing needs the extra: pip install "lightning-sdr[compressed-tensors]". '
            "packed=False works without it."
        ) from error
    require("transformers", "5.27", "Packing")


def pack(
    model: Any, state: Mapping[str, Tensor], rounded: Mapping[str, IntegerWeight]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors to store for a Hugging Face model, and its `quantization_config`."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    chosen, scheme = _choose(model, rounded)
    plain_layers = all(
        isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Linear) for name in chosen
    )
    stays_packed = (
        model.config.model_type in LOADED_PACKED
        and model.can_generate()
        and plain_layers
        and chosen.keys().isdisjoint([*ties, *ties.values()])
    )
    tensors = {}
    for name, tensor in state.items():
        if name in ties and state.get(ties[name]) is tensor:
            continue
        if (weight := chosen.get(name)) is None:
            tensors[name] = _narrowest(tensor, partial(_holds, tensor))
            continue
        scales = _stored_scales(weight, tensor, widened=stays_packed)
        parts = zip(
            _as_stored(model, name, weight.integers.cpu()).items(),
            _as_stored(model, name, scales).values(),
            strict=True,
        )
        for (key, integers), part_scales in parts:
            tensors |= _packed(key, integers, part_scales, weight.bits)
    layers = [key.removesuffix(".weight_packed") for key in tensors if key.endswith("_packed")]
    group = {"targets": layers, "weights": scheme}
    return tensors, {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"format": "pack-quantized"}},
        "ignore": [],
        "dequantize": not stays_packed,
    }


def _choose(
    model: Any, rounded: Mapping[str, IntegerWeight]
) -> tuple[dict[str, IntegerWeight], dict[str, Any]]:
    """Return the most weights that one scheme covers, and that scheme. The loader applies one."""
    covered: dict[str, dict[str, IntegerWeight]] = defaultdict(dict)
    for name, weight in rounded.items():
        parts = _as_stored(model, name, weight.integers.to("meta"))
        if all(key.endswith(".weight") and part.dim() == 2 for key, part in parts.items()):
            for scheme in _schemes(weight):
                covered[json.dumps(scheme)][name] = weight
    if not covered:
        raise RefusalError(
            "The packed format holds the weights of linear layers, embeddings and experts, and "
            "none of those is rounded; include some, or pass packed=False."
        )

    def size(key: str) -> int:
        return sum({id(w): w.integers.numel() for w in covered[key].values()}.values())

    best = max(covered, key=size)
    return covered[best], json.loads(best)


def _schemes(weight: IntegerWeight) -> Iterator[dict[str, Any]]:
    """Yield each way in which the format can describe this weight's groups."""
    common = {"num_bits": weight.bits, "type": "int", "symmetric": True}
    if weight.input_axis == weight.integers.dim() - 1:
        if weight.scales.shape[-1] == 1:
            yield common | {"strategy": "channel"}
        yield common | {"strategy": "group", "group_size": weight.group_size}
    elif weight.input_axis == 0:  # GPT-2's Conv1D.
        if weight.scales.shape[0] == 1:
            yield common | {"strategy": "channel"}
        yield common | {"strategy": "block", "block_structure": [weight.group_size, 1]}


def _as_stored(model: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Split stacked experts into the layers that a checkpoint has for them."""
    from transformers.core_model_loading import revert_weight_conversion

    if tensor.dim() != 3 or name.endswith(".weight"):
        return {name: tensor}
    return dict(revert_weight_conversion(model, {name: tensor}))


def _holds(tensor: Tensor, narrow: Tensor) -> bool:
    return torch.equal(narrow.to(tensor), tensor)


def _narrowest(tensor: Tensor, serves: Callable[[Tensor], bool]) -> Tensor:
    if tensor.is_floating_point() and tensor.element_size() > 2:
        for dtype in (torch.float16, torch.bfloat16):
            if serves(narrow := tensor.to(dtype)):
                return narrow
    # A copy, since safetensors refuses tensors that share memory.
    return tensor.clone()


def _stored_scales(weight: IntegerWeight, values: Tensor, *, widened: bool) -> Tensor:
    """Return the smallest scales from which the loader computes exactly `values`."""

    def serves(scales: Tensor) -> bool:
        scales = scales.repeat_interleave(weight.group_size, weight.input_axis)
        scales = scales.to(values.dtype) if widened else scales
        return torch.equal((weight.integers.cpu() * scales).to(values.dtype), values)

    return _narrowest(weight.scales.to(values), serves)


def _packed(name: str, integers: Tensor, scales: Tensor, bits: int) -> dict[str, Tensor]:
    from compressed_tensors.compressors.pack_quantized import pack_to_int32

    return {
        f"{name}_packed": pack_to_int32(integers, bits),
        f"{name}_scale": scales.clone(),
        f"{name}_shape": torch.tensor(integers.shape),
    }
