"""Metric names as modules log them, and which way is better."""

import re
from collections.abc import Mapping
from typing import Any

import torch

_SPLIT = "(train|training|val|valid|validation|test)"
_WORDS = {
    "min": {"loss", "error", "err", "nll", "mse", "mae", "rmse", "perplexity", "ece"},
    "max": {"accuracy", "acc", "top1", "top5", "f1", "auc", "auroc", "r2", "precision", "recall"},
}


def bare_name(name: str) -> str:
    """Drop the split from a name: `val/loss`, `test_loss` and `loss/val` are all `loss`."""
    return re.sub(rf"^{_SPLIT}[/_.-]|[/_.-]{_SPLIT}$", "", name.removesuffix("_epoch"))


def known_mode(name: str) -> str | None:
    """Return "min" or "max" where the metric's name leaves no doubt."""
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    modes = [mode for mode, known in _WORDS.items() if words & known]
    return modes[0] if len(modes) == 1 else None


def scalars(logged: Mapping[str, Any]) -> dict[str, float]:
    return {
        bare_name(name): float(value)
        for name, value in logged.items()
        if not isinstance(value, torch.Tensor) or value.numel() == 1
    }


def require(metric: str, scores: Mapping[str, object], split: str) -> None:
    if metric not in scores:
        logged = ", ".join(map(repr, scores)) or "nothing"
        raise ValueError(
            f"metric {metric!r} is not logged on {split} data, where the model logs {logged}; "
            "name one of them with --metric."
        )


def merit(value: float | None, mode: str) -> float:
    """Return a number that is higher for a better `value`, and lowest for a missing one."""
    if value is None or value != value:
        return float("-inf")
    return value if mode == "max" else -value
