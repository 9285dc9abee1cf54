"""A comparison's options. The flags, the `compare:` keys and `compare`'s arguments are these."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from lightning_sdr.experiments.metrics import Mode

RoundingGrid = Literal["signed", "torchao"]
Written = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Options:
    """Train each arm with the same seeds, judge it against the baseline, and give advice.

    An option that is left out, or None, comes from the configs' `compare:` section, or else from
    its default.

    Args:
        config: A config's name or path, a mapping of dotted overrides, or a list of those.
        model: In place of a config: makes your LightningModule, once a run, after seeding.
        data: Makes your LightningDataModule, or a (train, val, test) tuple of loaders.
        trainer: The Trainer's arguments.
        arms: Overlays to set beside the baseline (a+b stacks two), or a mapping from each arm's
            name to its overlays, overrides and callbacks.
        baseline: The arm to judge against; by default the first.
        metric: The main metric, without its val/ or test/.
        mode: min or max: which way is better, if the name does not tell.
        negligible: The largest difference in the metric that does not matter; by default a
            thousandth of the baseline's score, or for an accuracy a hundredth of its error if less.
        seeds: How many seeds, or which.
        grid: Values to try for each dotted key, or a list of whole settings. Each arm keeps its
            best on validation data. An arm's own grid multiplies this one, and holds its method's
            keys.
        tuning_seeds: How many of the seeds try every setting. They count among the final ones.
        titrate: Shorter run lengths to try, in epochs, or in steps if the Trainer has max_steps.
            Learning-rate drops move along only if the model takes them from the Trainer.
        bits: Also score at these widths, of 2 to 8 bits, and add an arm that trains for them.
        group_size: Weights to a scale when rounding; by default a channel.
        weight_noise: Also score under Gaussian noise of these sizes, times each matrix's rms.
        noise_draws: Draws of that noise for each run. All arms get the same ones.
        early_stopping: Also score the weights that validated best.
        validation_only: Judge on validation data, and never read test data.
        pretrained: Whether the model starts from trained weights; by default, whether most of
            them come out equal under two seeds.
        keep_weights: Store each run's weights, so that a resume can add scores without training.
        name: Names the comparison's folder; by default the configs' names.
        output: The folder in which each comparison gets a new folder of its own.
        resume: An earlier comparison's folder, in which only the runs that it lacks are trained.
            A run is known by its settings, arm and seed, so you vouch for the code and the data.
        jobs: Runs at once, each in a process on one device; by default one for each GPU.
        threads: CPU threads for each run; by default OMP_NUM_THREADS, or 1. At one value, CPU
            scores are the same however the runs are spread.
        slurm: Run as Slurm job arrays, with any of submitit's parameters, such as partition=gpu.
        quiet: Print nothing.
    """

    config: Written | Sequence[Written] | None = None
    _: KW_ONLY
    model: Callable[..., Any] | None = None
    data: Callable[..., Any] | None = None
    trainer: Mapping[str, Any] | None = None
    arms: Sequence[str] | Mapping[str, Any] | None = None
    baseline: str | None = None
    metric: str = "accuracy"
    mode: str | None = None
    negligible: float | None = None
    seeds: int | Sequence[int] = 5
    grid: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]] | None = None
    tuning_seeds: int = 1
    titrate: Sequence[int] = ()
    bits: Sequence[int] = ()
    group_size: int | None = None
    weight_noise: Sequence[float] = ()
    noise_draws: int = 3
    early_stopping: bool = False
    validation_only: bool = False
    pretrained: bool | None = None
    keep_weights: bool = True
    name: str | None = None
    output: str | os.PathLike[str] = "comparisons"
    resume: str | os.PathLike[str] | None = None
    jobs: int | None = None
    threads: int | None = None
    slurm: bool | Mapping[str, Any] = False
    quiet: bool = False


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """The options once they are checked and filled in, and what follows from them.

    `jobs` of 0 leaves the number to Slurm, and `slurm` is empty for runs on this machine. Once
    the comparison has its own folder, that is `output`.
    """

    name: str = ""
    baseline: str = ""
    mode: Mode = "max"
    seeds: Sequence[int] = ()
    output: Path = Path()
    resume: Path | None = None
    jobs: int = 0
    threads: int = 1
    slurm: Mapping[str, Any] = field(default_factory=dict)
    gpus: Sequence[int] = ()
    rounding_grid: RoundingGrid = "signed"
    tuned: bool = False

    @property
    def needs_validation(self) -> bool:
        return bool(self.tuned or self.titrate or self.early_stopping or self.validation_only)


NAMES = [option.name for option in fields(Options)]
FLAGS = NAMES[NAMES.index("arms") :]
FILE_KEYS = FLAGS[: FLAGS.index("output")]
SWITCHES = [option.name for option in fields(Options) if option.type in (bool, bool | None)]
