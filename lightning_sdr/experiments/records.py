"""What each stage hands to the next: a `Plan`, each arm's `Outcome`, and `Results`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.history import Band, Count, Histogram, History, Number, Spread
from lightning_sdr.experiments.metrics import Mode
from lightning_sdr.experiments.run_spec import RunSpec, Unit
from lightning_sdr.experiments.stored import Format, Json

Split = Literal["test", "validation"]
RoundingGrid = Literal["signed", "torchao"]
StateDict = dict[str, Any]
Condition = Literal["final", "early_stopping", "refreshed", "bits", "weight_noise"]


@dataclass(frozen=True)
class Arm:
    """One way to train, at one point of the arm's grid.

    Attributes:
        flags: The arguments with which `fit` gets the run's config.
        changes: The values that differ from the shared config's, by dotted key.
        callbacks: Those that the arm adds to the Trainer's, as objects or a config's entries.
        rounding_grids: What its `Rounding` rules round to.
    """

    name: str
    point: Json
    run: RunSpec
    flags: list[str]
    changes: Json
    callbacks: list[Any]
    rounding_grids: set[RoundingGrid]


@dataclass(frozen=True)
class Question:
    """What is measured on each finished run."""

    metric: str
    mode: Mode
    bits: list[int]
    group_size: int | None
    weight_noise: list[float]
    noise_draws: int
    early_stopping: bool
    validation_only: bool
    negligible: float | None
    needs_validation: bool
    rounding_grid: RoundingGrid = "signed"


@dataclass(frozen=True)
class Placement:
    """Where runs go. `slurm` holds submitit's parameters; `jobs` of 0 leaves it to Slurm."""

    jobs: int
    gpus: list[int]
    threads: int
    slurm: Json | None
    output: Path
    keep_weights: bool


@dataclass(frozen=True)
class Plan:
    """`arms` has each arm at every point of its grid. A twin equals another arm, and is not run."""

    name: str
    config: Json
    arms: dict[str, list[Arm]]
    twins: dict[str, str]
    baseline: str
    seeds: list[int]
    tuning_seeds: int
    titrate: list[int]
    question: Question
    placement: Placement
    notes: list[str]
    # Those in the user's code, which runs may use as logs.
    empty_lists: list[list[Any]]

    @property
    def distinct_arms(self) -> dict[str, list[Arm]]:
        return {name: tried for name, tried in self.arms.items() if name not in self.twins}

    @property
    def tuned(self) -> bool:
        return len(self.arms[self.baseline]) > 1


class _Stored(Struct, frozen=True, omit_defaults=True):
    pass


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
    # By the weights' name. None where the run diverged before it had them.
    checksums: dict[str, int | None] = {}
    scores: list[Score] = []
    # The stamp of each file and folder that it read, by path.
    inputs: dict[str, str] = {}

    def metrics(self, probe: Probe) -> dict[str, float | None] | None:
        return next(score.metrics for score in self.scores if score.probe == probe)


@dataclass(frozen=True)
class Outcome:
    """What one arm came to. Each list of runs has one for each seed."""

    arm: Arm
    runs: list[FinishedRun]
    tuning: list[tuple[Json, float | None]]
    titration: dict[int, list[FinishedRun]]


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


RUN = Format("lightning-sdr run", 3, FinishedRun, "delete its folder, and that run trains again")
RESULTS = Format(
    "lightning-sdr results",
    3,
    Results,
    "restore it, or compare again",
    {1: _name_the_first_grid, 2: _reword_training_loss},
)
