"""From config names, files and flags to a Trainer, a model and its data. Not public."""

from lightning_sdr.recipes.building import Run, build
from lightning_sdr.recipes.errors import ConfigError, UnsuitedOverlayError
from lightning_sdr.recipes.files import overlay_names, recipe_names
from lightning_sdr.recipes.resolving import resolve
from lightning_sdr.recipes.stacking import Description, describe

__all__ = [
    "ConfigError",
    "Description",
    "Run",
    "UnsuitedOverlayError",
    "build",
    "describe",
    "overlay_names",
    "recipe_names",
    "resolve",
]
