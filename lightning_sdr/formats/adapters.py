"""A model with `peft`'s adapters, seen as the plain model that merging gives."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import is_a
from lightning_sdr.noise.model import lora


def unmerged(model: nn.Module) -> list[str]:
    """Name the adapters that compute anything which the plain layers do not hold."""
    layers: Iterable[tuple[str, Any]] = model.named_modules()
    return [
        path
        for path, layer in layers
        if (is_a(layer, "PeftModel") and layer.active_peft_config.is_prompt_learning)
        or (is_a(layer, "BaseTunerLayer") and _adds_something(layer))
    ]


def check_merged(model: nn.Module) -> None:
    if paths := unmerged(model):
        raise RefusalError(
            f"The peft adapter at {paths[0]!r} is not part of the rounded weights. Train plain "
            "LoRA with merge_lora=True, and use that callback's save_pretrained; or call "
            "merge_and_unload() first, and the merged weights are rounded."
        )


def _adds_something(layer: Any) -> bool:
    if layer.merged:
        return False
    plain = is_a(layer, "LoraLayer") and not getattr(layer, "lora_variant", None)
    if not plain or any(getattr(up, "bias", None) is not None for up in layer.lora_B.values()):
        return True
    return bool(lora.delta(layer).any())


@contextmanager
def unwrapped_layers(model: nn.Module) -> Iterator[None]:
    """Put the layer that each of peft's wrappers runs in its place, for the length of the block."""
    with ExitStack() as undo:
        for parent in list(model.modules()):
            child: Any
            for name, child in list(parent._modules.items()):
                if is_a(child, "BaseTunerLayer"):
                    plain = child.get_base_layer()
                elif is_a(child, "ModulesToSaveWrapper"):
                    active = [] if child.disable_adapters else child.active_adapters
                    trained = [
                        child.modules_to_save[n] for n in active if n in child.modules_to_save
                    ]
                    plain = trained[0] if trained else child.original_module
                elif is_a(child, "TrainableTokensWrapper"):
                    plain = child.token_adapter.get_base_layer()
                else:
                    continue
                undo.callback(setattr, parent, name, child)
                setattr(parent, name, plain)
        yield
