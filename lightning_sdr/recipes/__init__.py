"""From config names, files and flags to a Trainer, a model and its data. Not public."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_sdr.recipes.building import Run as Run
    from lightning_sdr.recipes.building import build as build
    from lightning_sdr.recipes.errors import ConfigError as ConfigError
    from lightning_sdr.recipes.errors import UnsuitedOverlayError as UnsuitedOverlayError
    from lightning_sdr.recipes.packaged import overlay_names as overlay_names
    from lightning_sdr.recipes.packaged import recipe_names as recipe_names
    from lightning_sdr.recipes.resolving import resolve as resolve
    from lightning_sdr.recipes.stacking import Description as Description
    from lightning_sdr.recipes.stacking import describe as describe
else:
    from lightning_sdr._lazy import lazy_exports

    __all__, __getattr__, __dir__ = lazy_exports(__name__)
