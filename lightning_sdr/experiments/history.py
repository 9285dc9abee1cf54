"""What one fit recorded while it trained: history.json, and the thinned forms that are drawn."""

from typing import Annotated

from msgspec import Meta, Struct

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.stored import Format

HISTORY_FILE = "history.json"
# Histograms of log10 σ share these bins. The first also takes everything smaller, zero included.
LOG_SIGMA_LOW, LOG_SIGMA_HIGH, SIGMA_BINS = -12, 1, 65

# Bounded, so that a NaN or an infinity typed into a file is refused with its field's name.
Number = Annotated[float, Meta(ge=-1e308, le=1e308)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Share = Annotated[float, Meta(ge=0, le=1)]
# Each starts with the training batches and the epochs done. None stands for "not finite".
Point = tuple[Count, Number, Number | None]
Quantiles = tuple[Count, Number, Number | None, Number | None, Number | None]


class History(Struct):
    steps: Count
    epochs: Number
    seconds: Number
    curves: dict[str, Annotated[list[Point], Meta(min_length=1)]]
    sigma: dict[str, Annotated[list[Share], Meta(min_length=SIGMA_BINS, max_length=SIGMA_BINS)]]
    probabilities: dict[str, Annotated[list[Quantiles], Meta(min_length=1)]]
    test: dict[str, Number | None]

    def validation_curve(self, metric: str) -> list[Point]:
        # A validation_step that is also the test_step logs under the test's name.
        return self.curves.get(f"val/{metric}") or self.curves.get(f"test/{metric}") or []


class Band(Struct, frozen=True, omit_defaults=True):
    """A curve's mean over the seeds and, if there are several, their range."""

    x: list[Number]
    mean: list[Number]
    low: list[Number] | None = None
    high: list[Number] | None = None

    def __post_init__(self) -> None:
        parts = [self.x, self.mean, *([self.low, self.high] if self.low or self.high else [])]
        if len({len(part or []) for part in parts}) > 1:
            raise RefusalError("`x`, `mean`, `low` and `high` must be equally long")


class Histogram(Struct, frozen=True, omit_defaults=True):
    start: Number
    width: Share
    shares: list[Share]


# When, then the 5%, 50% and 95% quantiles of a layer's dropout probabilities.
Spread = tuple[Number, Number | None, Number | None, Number | None]


HISTORY = Format("lightning-sdr history", 1, History, "restore it, or fit again")
