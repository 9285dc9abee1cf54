"""A comparison's options, gathered from its configs and its caller, and checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from lightning_sdr._checks import check_choice, check_integer, check_number
from lightning_sdr.experiments.changes import Change, as_arguments, parse_changes
from lightning_sdr.experiments.metrics import bare_name, known_mode
from lightning_sdr.recipes import describe

_T = TypeVar("_T")
_DEFAULTS: dict[str, Any] = {
    "name": None,
    "configs": None,
    "arms": None,
    "baseline": None,
    "metric": "accuracy",
    "mode": None,
    "seeds": 5,
    "grid": None,
    "tuning_seeds": 1,
    "titrate": [],
    "bits": [],
    "weight_noise": [],
    "noise_draws": 3,
    "early_stopping": False,
    "validation_only": False,
}


@dataclass(frozen=True)
class Settings:
    name: str
    base: list[Change]
    arms: object
    recipe_arms: Mapping[str, object]
    overlays: list[str]
    baseline: str | None
    metric: str
    mode: str
    seeds: list[int]
    grid: object
    tuning_seeds: int
    titrate: list[int]
    bits: list[int]
    weight_noise: list[float]
    noise_draws: int
    early_stopping: bool
    validation_only: bool


def _sorted_set(value: Any, check: Callable[[Any], _T]) -> list[Any]:
    items: list[Any] = list(value) if isinstance(value, list | tuple | range) else [value]
    checked: set[Any] = set(map(check, items))
    return sorted(checked)


def _seeds(seeds: Any) -> list[int]:
    if not isinstance(seeds, list | tuple | range):
        return list(range(check_integer("seeds", seeds, 1)))
    checked = [check_integer("each of seeds", seed, 0) for seed in seeds]
    if not checked or len(set(checked)) < len(checked) or max(checked) >= 2**32:
        raise ValueError(f"seeds must be a count, or distinct seeds below 2**32, got {seeds!r}.")
    return checked


def _bits(value: object) -> int:
    bits = check_integer("each of bits", value, 2)
    check_number("each of bits", bits, 2, 24)
    return bits


def gather(config: object, given: Mapping[str, Any]) -> Settings:
    """Merge the defaults, the configs' `compare:` sections and the options `given`; later wins."""
    base = parse_changes("config", config)
    if not base:
        raise ValueError("compare needs a config, such as --config quickstart.")
    description = describe(as_arguments(base))
    name = description.name
    if beneath := parse_changes("compare.configs", description.compare.get("configs")):
        base = beneath + base
        description = describe(as_arguments(base))
    stated = {key: value for key, value in description.compare.items() if value is not None}
    for key in stated.keys() - _DEFAULTS.keys():
        nearest = get_close_matches(str(key), _DEFAULTS, n=1, cutoff=0)[0]
        raise ValueError(f"compare has no option {key!r}; the nearest is {nearest!r}.")
    given = {key: value for key, value in given.items() if value is not None}
    if "metric" in given and given["metric"] != stated.get("metric"):
        stated.pop("mode", None)
    options = _DEFAULTS | stated | given

    metric = bare_name(str(options["metric"]))
    mode = options["mode"] or known_mode(metric)
    if mode is None:
        raise ValueError(f"Say which way {metric!r} is better, with --mode min or --mode max.")
    check_choice("mode", mode, ("min", "max"))
    for flag in ("early_stopping", "validation_only"):
        check_choice(flag, options[flag], (True, False))
    seeds = _seeds(options["seeds"])
    tuning_seeds = check_integer("tuning_seeds", options["tuning_seeds"], 1)
    check_number("tuning_seeds", tuning_seeds, 1, len(seeds))
    name = str(options["name"] or name or "comparison")
    if Path(name).name != name:
        raise ValueError(f"name must be usable as a folder's name, got {name!r}.")
    return Settings(
        name=name,
        base=base,
        arms=options["arms"],
        recipe_arms=stated.get("arms") or {},
        overlays=description.overlays,
        baseline=None if options["baseline"] is None else str(options["baseline"]),
        metric=metric,
        mode=mode,
        seeds=seeds,
        grid=options["grid"],
        tuning_seeds=tuning_seeds,
        titrate=_sorted_set(options["titrate"], lambda n: check_integer("each of titrate", n, 1)),
        bits=_sorted_set(options["bits"], _bits)[::-1],
        weight_noise=_sorted_set(
            options["weight_noise"],
            lambda level: check_number("each of weight_noise", level, 0, open_low=True),
        ),
        noise_draws=check_integer("noise_draws", options["noise_draws"], 1),
        early_stopping=bool(options["early_stopping"]),
        validation_only=bool(options["validation_only"]),
    )
