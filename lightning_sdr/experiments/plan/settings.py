"""A comparison's options, gathered from its configs and its caller, and checked."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from lightning_sdr._checks import check_choice, check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.metrics import Mode, bare_name, known_mode
from lightning_sdr.experiments.plan.changes import Change, as_arguments, parse_changes
from lightning_sdr.experiments.plan.factories import PLACEHOLDER, read_factories
from lightning_sdr.experiments.plan.options import FILE_KEYS, NAMES, SWITCHES, Options
from lightning_sdr.experiments.records import Question
from lightning_sdr.experiments.run_spec import Objects
from lightning_sdr.recipes import describe
from lightning_sdr.recipes.files import packaged_paths
from lightning_sdr.recipes.stacking import Stack

MOST_SEEDS = 1000
MOST_NOISE_DRAWS = 100
MOST_LEVELS = 32
MOST_BITS = 8
MOST_GROUP_SIZE = 2**20


@dataclass(frozen=True)
class Settings:
    """`arms_are_given` is false where `bits` may add an arm to those of a default or a recipe."""

    options: Options
    name: str
    base: list[Change]
    objects: Objects
    overlays: list[str]
    defines_sdr: bool
    recipe_arms: object
    arms_are_given: bool
    seeds: list[int]
    titrate: list[int]
    question: Question


def as_name(what: str, name: object) -> str:
    if isinstance(name, bool | None) or not (text := str(name)).strip() or not text.isprintable():
        raise RefusalError(f"{what} must be one line of text, got {name!r}.")
    return text


def _is_list(value: object) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | Mapping)


def _levels(name: str, value: Any, check: Callable[[str, object], Any]) -> list[Any]:
    items = value if _is_list(value) else [value]
    if len(items) > MOST_LEVELS:
        raise RefusalError(f"{name} takes at most {MOST_LEVELS} values, got {len(items):,}.")
    return sorted({check(f"each of {name}", item) for item in items})


def _seeds(seeds: Any) -> list[int]:
    if not _is_list(seeds):
        return list(range(check_integer("seeds", seeds, 1, MOST_SEEDS)))
    check_integer("The number of seeds", len(seeds), 1, MOST_SEEDS)
    checked = [check_integer("each of seeds", seed, 0, 2**32 - 1) for seed in seeds]
    if len(set(checked)) < len(checked):
        raise RefusalError(f"seeds must be a count, or distinct seeds, got {seeds!r}.")
    return checked


def _mode(options: Options, metric: str) -> Mode:
    mode = known_mode(metric) if options.mode is None else options.mode
    if mode is None:
        raise RefusalError(f"Say which way {metric!r} is better, with --mode min or --mode max.")
    check_choice("mode", mode, ("min", "max"))
    return "min" if mode == "min" else "max"


def _question(options: Options, titrate: list[int]) -> Question:
    metric = bare_name(as_name("metric", options.metric))
    bits = _levels("bits", options.bits, lambda name, n: check_integer(name, n, 2, MOST_BITS))
    if (group_size := options.group_size) is not None:
        group_size = check_integer("group_size", group_size, 1, MOST_GROUP_SIZE)
        if not bits:
            raise RefusalError("group_size needs bits, the widths to round to.")
    if (negligible := options.negligible) is not None:
        negligible = check_number("negligible", negligible, 0)
    return Question(
        metric=metric,
        mode=_mode(options, metric),
        bits=bits[::-1],
        group_size=group_size,
        weight_noise=_levels(
            "weight_noise", options.weight_noise, lambda n, x: check_number(n, x, 0, open_low=True)
        ),
        noise_draws=check_integer("noise_draws", options.noise_draws, 1, MOST_NOISE_DRAWS),
        early_stopping=bool(options.early_stopping),
        validation_only=bool(options.validation_only),
        negligible=negligible,
        needs_validation=bool(titrate or options.early_stopping or options.validation_only),
    )


def _with_names_as_spelled(section: dict[str, Any], base: list[Change]) -> dict[str, Any]:
    """YAML reads an arm called `1e-2` as 0.01 and `off` as false, so names are read as text."""
    spelled: dict[str, Any] = {}
    for source in (str(value) for key, value in base if key == "config"):
        inline = source.startswith("{")
        if inline or (source not in packaged_paths() and Path(source).expanduser().is_file()):
            text = source if inline else Path(source).expanduser().read_bytes()
            found = yaml.load(text, yaml.BaseLoader).get("compare")
            spelled |= found if isinstance(found, dict) else {}
    numbers = [key for key in ("name", "baseline") if isinstance(section.get(key), int | float)]
    names = {key: spelled[key] for key in numbers if key in spelled}
    arms, written = section.get("arms"), spelled.get("arms", ())
    if isinstance(arms, dict) and not all(isinstance(name, str) for name in arms):
        if len(arms) != len(written):
            raise RefusalError(f"YAML reads the arms' names as {list(arms)}; put them in quotes.")
        names["arms"] = dict(zip(written, arms.values(), strict=True))
    return section | names


def _stated(section: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options in the configs' `compare:` sections."""
    known = [*FILE_KEYS, "configs"]
    for key in section:
        if key in NAMES and key not in known:
            raise RefusalError(f"{key} cannot stand in a config's compare: section; pass it in.")
        if key not in known:
            nearest = get_close_matches(str(key), known, n=1, cutoff=0)[0]
            raise RefusalError(f"compare has no option {key!r}; the nearest is {nearest!r}.")
    return {key: value for key, value in section.items() if value is not None and key != "configs"}


def paper_comparisons() -> dict[str, Path]:
    folder = packaged_paths()["quickstart"].with_name("papers")
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _finding_papers(change: Change) -> Change:
    key, value = change
    path = paper_comparisons().get(str(value)) if key == "config" else None
    return (key, str(path)) if path else change


def gather(given: Mapping[str, Any]) -> Settings:
    """Merge the defaults, the configs' `compare:` sections and the options `given`; later wins."""
    given = {key: value for key, value in given.items() if value is not None}
    base, objects = read_factories(Options(**given))
    base = [*map(_finding_papers, parse_changes("config", given.get("config"))), *base]
    if not base:
        raise RefusalError("compare needs a config, such as --config quickstart, or a model.")
    description = describe(as_arguments(base))
    name = "comparison" if PLACEHOLDER in base else description.name
    if beneath := parse_changes("compare.configs", description.compare.get("configs")):
        base = beneath + base
        description = describe(as_arguments(base))
    # They hold options only, and their paths mean nothing in advice that is read elsewhere.
    papers = [("config", str(path)) for path in paper_comparisons().values()]
    base = [change for change in base if change not in papers]
    stated = _stated(_with_names_as_spelled(description.compare, base))
    if "metric" in given and given["metric"] != stated.get("metric"):
        stated = {key: value for key, value in stated.items() if key not in ("mode", "negligible")}
    options = Options(**stated | given)

    for switch in SWITCHES:
        check_choice(switch, getattr(options, switch), (True, False, None))
    seeds = _seeds(options.seeds)
    check_integer("tuning_seeds", options.tuning_seeds, 1, len(seeds))
    titrate = _levels("titrate", options.titrate, lambda name, n: check_integer(name, n, 1))
    name = name if options.name is None else as_name("name", options.name)
    if re.search(r"[/\\]", name) or len(name.encode()) > 200:
        raise RefusalError(f"name must be usable as a folder's name, got {name!r}.")
    return Settings(
        options=options,
        name=name,
        base=base,
        objects=objects,
        overlays=description.overlays,
        defines_sdr=bool(Stack(as_arguments(base)).extras["overlays"].get("sdr")),
        recipe_arms=stated.get("arms"),
        arms_are_given="arms" in given or ("arms" in stated and "bits" not in given),
        seeds=seeds,
        titrate=titrate,
        question=_question(options, titrate),
    )
