"""Metric names as modules log them, and which way is better."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from lightning_sdr._errors import RefusalError

Mode = Literal["min", "max"]

_SPLIT = "(train|training|val|valid|validation|eval|test)"
# The first row that a name has a word of decides: `dice_loss` is a loss.
_WORDS: list[dict[Mode, str]] = [
    {
        "min": "loss error err nll mse mae rmse perplexity ece",
        "max": "accuracy acc top1 top5 f1 auc auroc r2 precision recall",
    },
    {"min": "wer cer ppl mape", "max": "bleu rouge iou miou dice psnr ssim mcc"},
]
_REVERSING = {"neg", "negative", "minus", "inv", "inverse", "reduction", "drop", "gain", "gap"}


def bare_name(name: str) -> str:
    """Drop the split from a name: `val/loss`, `test_loss` and `loss/val` are all `loss`."""
    name = re.sub(r"_epoch(?=$|/dataloader_idx_)", "", name)
    return re.sub(rf"^{_SPLIT}[/_.-]|[/_.-]{_SPLIT}$", "", name)


def names_test_data(name: str) -> bool:
    return bool(re.search(r"^test[/_.-]|[/_.-]test$", name.removesuffix("_epoch")))


def known_mode(name: str) -> Mode | None:
    """Return "min" or "max" where the metric's name leaves no doubt."""
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    for row in _WORDS:
        if modes := [mode for mode, known in row.items() if words & set(known.split())]:
            return modes[0] if len(modes) == 1 and not words & _REVERSING else None
    return None


def scalars(logged: Mapping[str, Any], split: str) -> dict[str, float]:
    """Return the numbers by bare name. Of two with one bare name, `split`'s own is kept."""
    names = sorted(logged, key=lambda name: names_test_data(name) == (split == "test"))
    return {
        bare_name(name): float(logged[name])
        for name in names
        if not hasattr(logged[name], "numel") or logged[name].numel() == 1
    }


def require(metric: str, logged: Collection[str], split: str) -> None:
    if metric not in logged:
        names = ", ".join(map(repr, logged)) or "nothing"
        raise RefusalError(
            f"metric {metric!r} is not logged on {split} data, where the model logs {names}; "
            f"name one of them as the metric, or log it in {split}_step."
        )


def merit(value: float | None, mode: Mode) -> float:
    """Return a number that is higher for a better `value`, and lowest for a missing one."""
    if value is None or value != value:
        return float("-inf")
    return value if mode == "max" else -value
