"""A comparison's options. The flags, the `compare:` keys and `compare`'s arguments are these."""

# `_option` returns a dataclass field.
# ruff: noqa: RUF009

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, TypeVar

_T = TypeVar("_T")
Place = Literal["python", "flag", "file"]
Written = str | os.PathLike[str] | Mapping[str, Any]
_EVERYWHERE: tuple[Place, ...] = ("python", "flag", "file")
_NOT_IN_FILES: tuple[Place, ...] = ("python", "flag")
_PYTHON: tuple[Place, ...] = ("python",)


def _option(default: _T, about: str, places: tuple[Place, ...] = _EVERYWHERE, **flag: Any) -> _T:
    """`flag` holds what argparse needs to read the option's words."""
    return field(default=default, metadata={"about": about, "places": places, "flag": flag})


@dataclass(frozen=True)
class Options:
    config: Written | Sequence[Written] | None = _option(
        None, "A config's name or path, a mapping of dotted overrides, or a list of those.", _PYTHON
    )
    _: KW_ONLY
    model: Callable[..., Any] | None = _option(
        None,
        "In place of a config: makes your LightningModule, once a run, after seeding.",
        _PYTHON,
    )
    data: Callable[..., Any] | None = _option(
        None, "Makes your LightningDataModule, or a (train, val, test) tuple of loaders.", _PYTHON
    )
    trainer: Mapping[str, Any] | None = _option(None, "The Trainer's arguments.", _PYTHON)
    arms: Sequence[str] | Mapping[str, Any] | None = _option(
        None,
        "Overlays to set beside the control (a+b stacks two), or a mapping from each arm's name to "
        "its overlays, overrides and callbacks.",
        nargs="+",
        metavar="NAME",
    )
    baseline: str | None = _option(
        None, "The arm to judge against; by default the first.", metavar="ARM"
    )
    metric: str = _option("accuracy", "The main metric, without its val/ or test/.")
    mode: str | None = _option(
        None, "min or max: which way is better, if the name does not tell.", choices=("min", "max")
    )
    negligible: float | None = _option(
        None,
        "The largest difference in the metric that does not matter; by default a thousandth of "
        "the baseline's score.",
        type=float,
        metavar="SIZE",
    )
    seeds: int | Sequence[int] = _option(
        5, "How many seeds, or which.", nargs="+", type=int, metavar="N"
    )
    grid: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]] | None = _option(
        None,
        "Values to try for each dotted key. Each arm keeps its best on validation data.",
        nargs="+",
        action="extend",
        metavar="KEY=A,B",
    )
    tuning_seeds: int = _option(
        1, "How many of the seeds try every setting.", type=int, metavar="N"
    )
    titrate: Sequence[int] = _option(
        (), "Shorter run lengths to try.", nargs="+", type=int, metavar="EPOCHS"
    )
    bits: Sequence[int] = _option(
        (),
        "Also score at these widths, of 2 to 8 bits, and add an arm that trains for them.",
        nargs="+",
        type=int,
    )
    group_size: int | None = _option(
        None, "Weights to a scale when rounding; by default a channel.", type=int, metavar="N"
    )
    weight_noise: Sequence[float] = _option(
        (),
        "Also score under Gaussian weight noise of these sizes, relative to the rms.",
        nargs="+",
        type=float,
        metavar="SIZE",
    )
    noise_draws: int = _option(3, "Draws of that noise for each run.", type=int, metavar="N")
    early_stopping: bool = _option(False, "Also score the weights that validated best.")
    validation_only: bool = _option(False, "Judge on validation data, and never read test data.")
    pretrained: bool | None = _option(
        None, "Whether the model starts from trained weights; by default this is detected."
    )
    keep_weights: bool = _option(True, "Store each run's weights, so that new scores need no run.")
    name: str | None = _option(None, "Names the results' folder; by default the configs' names.")
    output: str | os.PathLike[str] = _option(
        "comparisons", "The folder for runs and results.", _NOT_IN_FILES, metavar="DIR"
    )
    jobs: int | None = _option(
        None,
        "Runs at once, each in a process on one device; by default one for each GPU.",
        _NOT_IN_FILES,
        type=int,
        metavar="N",
    )
    threads: int | None = _option(
        None,
        "CPU threads for each run; by default OMP_NUM_THREADS, or 1.",
        _NOT_IN_FILES,
        type=int,
        metavar="N",
    )
    slurm: bool | Mapping[str, Any] = _option(
        False,
        "Run as Slurm job arrays, with any of submitit's parameters, such as partition=gpu.",
        _NOT_IN_FILES,
        nargs="*",
        metavar="KEY=VALUE",
    )
    quiet: bool = _option(False, "Print nothing.", _NOT_IN_FILES)


def option_names(place: Place) -> list[str]:
    return [option.name for option in fields(Options) if place in option.metadata["places"]]


def switch_names() -> list[str]:
    return [option.name for option in fields(Options) if option.type in (bool, bool | None)]
