"""A Hugging Face model's folder, with rounded weights."""

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import is_a, plain_name, some_names
from lightning_sdr._output import staging
from lightning_sdr.formats import adapters, packing
from lightning_sdr.formats.floats import in_float32
from lightning_sdr.formats.integers import IntegerWeight, integer_weights
from lightning_sdr.formats.torchao import held_integers
from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.selection import Globs
from lightning_sdr.noise.rules.base import NoiseRule


def save_pretrained(
    model: nn.Module,
    rule: NoiseRule,
    folder: str | os.PathLike[str],
    *,
    packed: bool = True,
    include: Globs = None,
    exclude: Globs = None,
) -> None:
    """Write a Hugging Face model with its weights rounded, for `from_pretrained` to load.

    The model is left as it was. With several processes, the first one writes and the others do not
    wait for it; all must call this if the model is sharded.

    Args:
        model: A Hugging Face model, or a module in which exactly one has selected weights.
        rule: The `Rounding` that it was trained with.
        folder: A new or empty one. Add the tokenizer afterwards.
        packed: Store integers in the format of `compressed-tensors`, which covers linear layers,
            embeddings and most stacked experts. Other rounded weights are stored as floats, and so
            is the smaller part of a model that mixes those layers with GPT-2's `Conv1D`.
            The folder is loaded once as a check, and refused if its weights do not arrive.
            False stores everything in float32, for other converters.
        include: Globs of the parameters to round, frozen ones too; by default all matrices.
        exclude: Globs of those to leave exact.
    """
    adapters.check_merged(model)  # First: the rule may not fit an adapter's own weights.
    weights = integer_weights(model, rule, include=include, exclude=exclude)
    write_folder(model, weights, folder, packed=packed)


def write_folder(
    model: nn.Module, weights: list[IntegerWeight], folder: str | os.PathLike[str], *, packed: bool
) -> None:
    """`save_pretrained`, for these records and whatever `to_torchao` has converted."""
    if packed:
        packing.check_installed()
    adapters.check_merged(model)
    weights = weights + held_integers(model)
    owner = _owner(model, weights)
    with adapters.unwrapped_layers(owner):
        _save(owner, weights, Path(folder), packed)


def _save(owner: Any, weights: list[IntegerWeight], folder: Path, packed: bool) -> None:
    state = _rounded_state(owner, weights)
    if shards.rank() > 0:
        return
    with staging(folder) as staged:
        if packed:
            _write(owner, staged, *packing.pack(owner, state))
            packing.check_loads(owner, state, staged)
        else:
            wide = {id(entry): in_float32(packing.values_of(entry)) for entry in state.values()}
            _write(owner, staged, {name: wide[id(entry)] for name, entry in state.items()}, None)


def _outermost_models(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    if is_a(module, "PreTrainedModel"):
        yield plain_name(path), module
    else:
        for name, child in module.named_children():
            yield from _outermost_models(child, f"{path}.{name}" if path else name)


def _owner(model: nn.Module, weights: Sequence[IntegerWeight]) -> Any:
    """Return the outermost Hugging Face model that has rounded weights."""
    selected = {id(weight.parameter) for weight in weights}
    owners = {
        module: repr(path)
        for path, module in _outermost_models(model)
        if not selected.isdisjoint(map(id, module.parameters()))
    }
    if not owners:
        raise RefusalError(
            f"save_pretrained needs a Hugging Face model with rounded weights, and "
            f"{type(model).__name__} holds none; use round_weights or to_torchao."
        )
    if len(owners) > 1:
        raise RefusalError(
            f"A folder holds one Hugging Face model, but {some_names(owners.values())} all have "
            "rounded weights; call save_pretrained(model, rule, folder) for each."
        )
    (owner,) = owners
    if getattr(owner, "hf_quantizer", None) is not None:
        raise RefusalError("The model was loaded quantised; save_pretrained needs its floats.")
    return owner


@torch.no_grad()
def _rounded_state(
    model: nn.Module, weights: Sequence[IntegerWeight]
) -> dict[str, Tensor | IntegerWeight]:
    """Return the whole state, with a record for each rounded weight. Tied names share an entry."""
    by_id = {id(weight.parameter): weight for weight in weights}
    live = {plain_name(name): t for name, t in model.state_dict(keep_vars=True).items()}
    entries = {
        key: by_id[key] if key in by_id else shards.gathered(tensor).detach().cpu()
        for key, tensor in {id(tensor): tensor for tensor in live.values()}.items()
    }
    return {name: entries[id(tensor)] for name, tensor in live.items()}


def _write(
    model: Any, folder: Path, state: Mapping[str, Tensor], quantization: dict[str, Any] | None
) -> None:
    # Packed tensors keep the model's own names: the loader cannot split or join them.
    naming = {"save_original_format": False} if quantization else {}
    # Saving edits the config, and of a model that was given adapters it writes those alone.
    own = model.config, model._hf_peft_config_loaded
    model.config, model._hf_peft_config_loaded = copy.deepcopy(model.config), False
    try:
        model.save_pretrained(folder, state_dict=dict(state), **naming)
    finally:
        model.config, model._hf_peft_config_loaded = own
    file = folder / "config.json"
    config = json.loads(file.read_text(encoding="utf-8"))
    if quantization:
        config["quantization_config"] = quantization
    else:
        config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32")
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
