"""Carries a run's rounding through its checkpoints, so that what was validated is what loads."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Callback

from lightning_sdr.callbacks.weight_noise import WeightNoiseCallback
from lightning_sdr.noise.rules.rounding import Rounding


def rounding_callbacks(callbacks: Iterable[Callback]) -> list[WeightNoiseCallback]:
    noises = [callback for callback in callbacks if isinstance(callback, WeightNoiseCallback)]
    return [callback for callback in noises if isinstance(callback.rule, Rounding)]


def record_rounding(checkpoint: dict[str, Any], callbacks: Iterable[Callback]) -> None:
    """Add the rounding callbacks' states to a save of weights alone, which has no callback's."""
    if "callbacks" not in checkpoint:
        rounding = rounding_callbacks(callbacks)
        checkpoint["callbacks"] = {one.state_key: one.state_dict() for one in rounding}
