"""The preprocessing that a timm model was trained with, known without downloading it."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from lightning_sdr._errors import RefusalError


@dataclass(frozen=True)
class Backbone:
    image_size: int
    fixed_size: bool
    crop_share: float
    crop_mode: str
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]


def import_timm() -> Any:
    try:
        import timm
    except ModuleNotFoundError:
        raise RefusalError("A backbone needs timm: pip install timm.") from None
    return timm


def find_backbone(name: str) -> Backbone:
    timm = import_timm()
    try:
        own = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        nearest = ", ".join(get_close_matches(name, timm.list_pretrained(), cutoff=0))
        raise RefusalError(f"backbone {name!r} is not one of timm's; nearest: {nearest}.") from None
    return Backbone(
        own.input_size[-1],
        own.fixed_input_size,
        own.crop_pct,
        own.crop_mode,
        own.interpolation,
        own.mean,
        own.std,
    )
