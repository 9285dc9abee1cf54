"""Integers and scales in the `pack-quantized` format of `compressed-tensors`."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import is_a, some_names
from lightning_sdr._versions import require
from lightning_sdr.formats.integers import IntegerWeight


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
    model: Any, state: Mapping[str, Tensor | IntegerWeight]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors to store for a Hugging Face model, and its `quantization_config`."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    chosen, scheme = _choose(model, state)
    tensors = {}
    for name, entry in state.items():
        if name in ties and state.get(ties[name]) is entry:
            continue
        if (weight := chosen.get(name)) is None:
            for key, part in _as_loaded(model, name, values_of(entry)).items():
                tensors[key] = _narrowest(part.contiguous(), partial(_holds, part))
            continue
        scales = _as_stored(model, name, _stored_scales(weight))
        for key, integers in _as_stored(model, name, weight.integers.cpu()).items():
            tensors |= _packed(key, integers, scales[key], weight.bits)
    layers = [key.removesuffix(".weight_packed") for key in tensors if key.endswith("_packed")]
    group = {"targets": layers, "weights": scheme}
    return tensors, {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"format": "pack-quantized"}},
        "ignore": [],
        # A layer that stays packed has no `weight`, which `AutoModel` and peft both need.
        "dequantize": True,
    }


def check_loads(model: Any, state: Mapping[str, Tensor | IntegerWeight], folder: Path) -> None:
    """Refuse a folder from which `from_pretrained` does not get `state` back."""
    # FSDP2 gives a model a class of its own making.
    kind: Any = type(model).__bases__[-1] if is_a(model, "FSDPModule") else type(model)
    way_out = "Nothing was written; pass packed=False to store the rounded weights as floats."
    try:
        with torch.random.fork_rng(devices=[]):
            loaded = kind.from_pretrained(folder).state_dict()
    except Exception as error:
        raise RefusalError(
            f"transformers cannot load a packed {kind.__name__} ({error!r:.200}). {way_out}"
        ) from error
    wrong = []
    for name, entry in state.items():
        rounded = isinstance(entry, IntegerWeight)
        for key, expected in _as_loaded(model, name, values_of(entry)).items():
            got = loaded.get(key)
            if got is None or not _arrived(got.cpu(), expected, exactly=rounded):
                wrong.append(repr(key))
    if wrong:
        raise RefusalError(
            f"transformers would load other values for {some_names(wrong)} from a packed "
            f"{kind.__name__}. {way_out}"
        )


def _arrived(got: Tensor, expected: Tensor, *, exactly: bool) -> bool:
    """The loader gives a whole model one dtype, which must not move a rounded weight."""
    dtype = expected.dtype if exactly else got.dtype
    got, expected = got.to(dtype), expected.to(dtype)
    return torch.equal(got, expected) or torch.equal(got.nan_to_num(), expected.nan_to_num())


def values_of(entry: Tensor | IntegerWeight) -> Tensor:
    return entry.values().cpu() if isinstance(entry, IntegerWeight) else entry


def _choose(
    model: Any, state: Mapping[str, Tensor | IntegerWeight]
) -> tuple[dict[str, IntegerWeight], dict[str, Any]]:
    """Return the most weights that one scheme covers, and that scheme. The loader applies one."""
    covered: dict[str, dict[str, IntegerWeight]] = defaultdict(dict)
    for name, weight in state.items():
        if not isinstance(weight, IntegerWeight):
            continue
        parts = _as_stored(model, name, weight.integers.to("meta"))
        if all(key.endswith(".weight") and part.dim() == 2 for key, part in parts.items()):
            for scheme in _schemes(weight, flipped=_is_split_on_loading(model, name)):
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


def _schemes(weight: IntegerWeight, *, flipped: bool) -> Iterator[dict[str, Any]]:
    """Yield each way in which the format can describe this weight's groups."""
    common = {"num_bits": weight.bits, "type": "int", "symmetric": True}
    if flipped or weight.input_axis == weight.integers.dim() - 1:
        if weight.scales.shape[weight.input_axis] == 1:
            yield common | {"strategy": "channel"}
        yield common | {"strategy": "group", "group_size": weight.group_size}
    elif weight.input_axis == 0:  # GPT-2's Conv1D.
        if weight.scales.shape[0] == 1:
            yield common | {"strategy": "channel"}
        yield common | {"strategy": "block", "block_structure": [weight.group_size, 1]}


def _is_split_on_loading(model: Any, name: str) -> bool:
    """From a packed folder, transformers builds these stacked experts as one MLP each."""
    path, _, key = name.rpartition(".")
    return key.endswith("_proj") and is_a(model.get_submodule(path), "Llama4TextExperts")


def _as_loaded(model: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return the tensors that stand for this one in the loaded model."""
    if not _is_split_on_loading(model, name):
        return {name: tensor}
    experts, _, stacked = name.rpartition(".")
    layers = stacked.removesuffix("_proj").split("_")
    return {
        f"{experts}.{number}.{layer}_proj.weight": part
        for number, expert in enumerate(tensor)
        for layer, part in zip(layers, expert.T.chunk(len(layers)), strict=True)
    }


def _as_stored(model: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Split stacked experts into the layers that a checkpoint has for them."""
    from transformers.core_model_loading import revert_weight_conversion

    if tensor.dim() != 3 or name.endswith(".weight") or _is_split_on_loading(model, name):
        return _as_loaded(model, name, tensor)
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


def _stored_scales(weight: IntegerWeight) -> Tensor:
    """Return the smallest exact scales. The loader multiplies in the dtype that they have."""
    values = weight.values().cpu()

    def serves(scales: Tensor) -> bool:
        scales = scales.repeat_interleave(weight.group_size, weight.input_axis)
        return torch.equal((weight.integers.cpu() * scales).to(values.dtype), values)

    return _narrowest(weight.scales.to(values), serves)


def _packed(name: str, integers: Tensor, scales: Tensor, bits: int) -> dict[str, Tensor]:
    from compressed_tensors.compressors.pack_quantized import pack_to_int32

    return {
        f"{name}_packed": pack_to_int32(integers.contiguous(), bits),
        f"{name}_scale": scales.clone(memory_format=torch.contiguous_format),
        f"{name}_shape": torch.tensor(integers.shape),
    }
