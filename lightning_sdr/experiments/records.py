"""What is stored: a fit's history, and a comparison's mark, its runs and its results."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.metrics import Mode
from lightning_sdr.experiments.options import RoundingGrid
from lightning_sdr.experiments.stored import Format, Json

HISTORY_FILE, COMPARISON_FILE = "history.json", "comparison.json"
# Histograms of log10 σ share these bins. The first also takes everything smaller, zero included.
LOG_SIGMA_LOW, LOG_SIGMA_HIGH, SIGMA_BINS = -12, 1, 65

# Bounded, so that a NaN or an infinity typed into a file is refused with its field's name.
Number = Annotated[float, Meta(ge=-1e308, le=1e308)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Share = Annotated[float, Meta(ge=0, le=1)]
# Each starts with the training batches and the epochs done. None stands for "not finite".
Point = tuple[Count, Number, Number | None]
Quantiles = tuple[Count, Number, Number | None, Number | None, Number | None]
# When, then the 5%, 50% and 95% quantiles of a layer's dropout probabilities.
Spread = tuple[Number, Number | None, Number | None, Number | None]
Split = Literal["test", "validation"]
Unit = Literal["epochs", "steps"]
Condition = Literal["final", "early_stopping", "refreshed", "bits", "weight_noise"]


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


class _Stored(Struct, frozen=True, omit_defaults=True):
    pass


class Started(_Stored, frozen=True):
    """Marks a folder as a comparison's, which can be resumed.

    `arguments` are those of the last command that worked in it, if any did.
    """

    arguments: list[str] = []


class Probe(_Stored, frozen=True):
    """One pass over a split. `weights` is "last", or a mode and a metric for the best by it."""

    split: Split
    weights: str = "last"
    refreshed: bool = False
    bits: int = 0
    group_size: int | None = None
    noise: float = 0.0
    draw: int = 0
    grid: RoundingGrid = "torchao"  # The only one of the second format.


class Score(_Stored, frozen=True):
    """`metrics` is None if the run diverged before it had such weights."""

    probe: Probe
    metrics: dict[str, Number | None] | None


class FinishedRun(_Stored, frozen=True):
    seed: int
    config: Json
    dropout_off: bool
    diverged: bool
    device: str
    history: History
    has_test: bool = True
    has_validation: bool = True
    has_batch_norm: bool = True
    seconds: Number = 0.0
    scores: list[Score] = []

    def applicable(self, probe: Probe) -> Probe:
        """Without BatchNorm there is nothing to refresh, and the plain pass serves."""
        return structs.replace(probe, refreshed=probe.refreshed and self.has_batch_norm)

    def metrics(self, probe: Probe) -> dict[str, float | None] | None:
        return next(one.metrics for one in self.scores if one.probe == self.applicable(probe))

    def score(self, probe: Probe, metric: str) -> float | None:
        """Return None if the run diverged."""
        metrics = self.metrics(probe)
        # An accuracy computed from outputs that overflowed is no score.
        return None if metrics is None or metrics.get("loss", 0) is None else metrics.get(metric)


class Scores(_Stored, frozen=True):
    """The seeds' scores, None where one diverged, and for all but the baseline a verdict."""

    values: list[Number | None]
    mean: Number | None
    sd: Number | None
    difference: Number | None = None
    interval: tuple[Number, Number] | None = None
    verdict: Annotated[str, Meta(pattern=r"^\w")] | None = None


class Measure(_Stored, frozen=True):
    split: Split | Literal["training"]
    metric: str
    mode: Mode
    condition: Condition
    level: int | Number | None
    arms: dict[str, Scores]
    grid: RoundingGrid | Literal["symmetric"] | None = None
    group_size: int | None = None

    def __post_init__(self) -> None:
        if self.level is None and self.condition in ("bits", "weight_noise"):
            raise RefusalError(f"`level` must be a number where `condition` is {self.condition}")


class Trial(_Stored, frozen=True):
    settings: Json
    score: Number | None


class StepsToTarget(_Stored, frozen=True):
    values: list[Count | None]
    median: Count | None


class ShorterRuns(_Stored, frozen=True):
    length: Count
    values: list[Number | None]
    mean: Number | None
    sd: Number | None


class Titration(_Stored, frozen=True):
    unit: Unit
    fewest: Count | None
    lengths: Annotated[list[ShorterRuns], Meta(min_length=1)]


class Band(_Stored, frozen=True):
    """A curve's mean over the seeds and, if there are several, their range."""

    x: list[Number]
    mean: list[Number]
    low: list[Number] | None = None
    high: list[Number] | None = None

    def __post_init__(self) -> None:
        parts = [self.x, self.mean, *([self.low, self.high] if self.low or self.high else [])]
        if len({len(part or []) for part in parts}) > 1:
            raise RefusalError("`x`, `mean`, `low` and `high` must be equally long")


class Histogram(_Stored, frozen=True):
    start: Number
    width: Share
    shares: list[Share]


class ArmResult(Struct, frozen=True):
    name: str
    identical_to: str | None = None
    changes: Json = {}
    dropout_off: bool = False
    usage: str = ""
    runs: list[str] = []
    device: str = ""
    steps: Count = 0
    seconds_per_epoch: Number | None = None
    chosen: Json | None = None
    tuning: list[Trial] = []
    steps_to_target: StepsToTarget | None = None
    titration: Titration | None = None
    axis: Literal["epoch", "step"] = "epoch"
    curves: dict[str, Band] = {}
    sigma: dict[str, Histogram] = {}
    probabilities: dict[str, Annotated[list[Spread], Meta(min_length=1)]] = {}


class Advice(_Stored, frozen=True):
    """A few sentences, and the lines that train `arm` if they recommend one."""

    text: str
    arm: str | None = None
    usage: str = ""


class Results(_Stored, frozen=True, kw_only=True):
    """The first of `measures` is the main one."""

    name: str
    advice: list[Advice] = []
    notes: list[str] = []
    baseline: str
    metric: str
    mode: Mode
    seeds: Annotated[list[int], Meta(min_length=1)]
    tuning_seeds: int
    noise_draws: int
    confidence: Annotated[float, Meta(gt=0, lt=1)]
    negligible: Number | None = None
    # Until the fourth version, BatchNorm's statistics were measured before the rounding.
    norms_follow_rounding: bool = False
    target: Number | None
    versions: dict[str, str]
    config: Json
    measures: Annotated[list[Measure], Meta(min_length=1)]
    arms: list[ArmResult]

    @property
    def distinct_arms(self) -> list[ArmResult]:
        return [arm for arm in self.arms if arm.identical_to is None]

    def __post_init__(self) -> None:
        names = [arm.name for arm in self.distinct_arms]
        if self.baseline not in names:
            raise RefusalError(f"`baseline` must be one of `arms`, {names}, got {self.baseline!r}")
        rows: dict[str, Scores | ShorterRuns] = {}
        for index, measure in enumerate(self.measures):
            if sorted(measure.arms) != sorted(names):
                raise RefusalError(
                    f"`measures[{index}].arms` must have an entry for each of {names}"
                )
            rows |= {f"measures[{index}].arms.{name}": row for name, row in measure.arms.items()}
        for index, arm in enumerate(self.arms):
            for place, shorter in enumerate(arm.titration.lengths if arm.titration else []):
                rows[f"arms[{index}].titration.lengths[{place}]"] = shorter
        for where, row in rows.items():
            if len(row.values) != len(self.seeds):
                raise RefusalError(f"`{where}.values` must have a score for each of `seeds`")


def _name_the_first_grid(results: Results) -> Results:
    measures = [
        structs.replace(measure, grid="symmetric") if measure.condition == "bits" else measure
        for measure in results.measures
    ]
    return structs.replace(results, measures=measures)


def without_praise(measure: Measure) -> Measure:
    """A lower training loss is no better: the arm that overfits has it."""
    words: dict[str | None, str] = {"better": "lower", "worse": "higher"}
    arms = {
        name: structs.replace(scores, verdict=words.get(scores.verdict, scores.verdict))
        for name, scores in measure.arms.items()
    }
    return structs.replace(measure, arms=arms) if measure.split == "training" else measure


def _reword_training_loss(results: Results) -> Results:
    return structs.replace(results, measures=list(map(without_praise, results.measures)))


HISTORY = Format("lightning-sdr history", 1, History, "restore it, or fit again")
COMPARISON = Format("lightning-sdr comparison", 1, Started, "compare again without resume")
RUN = Format("lightning-sdr run", 3, FinishedRun, "delete its folder, and that run trains again")
RESULTS = Format(
    "lightning-sdr results",
    4,
    Results,
    "restore it, or compare again",
    {1: _name_the_first_grid, 2: _reword_training_loss},
)
