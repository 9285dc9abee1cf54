"""A comparison's options, gathered from its configs and its caller, and checked."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from lightning_sdr._checks import check_choice, check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.metrics import bare_name, known_mode
from lightning_sdr.experiments.options import FILE_KEYS, NAMES, SWITCHES, Options, Settings
from lightning_sdr.experiments.plan.changes import Change, parse_changes, shared_arguments
from lightning_sdr.experiments.stored import Json
from lightning_sdr.recipes import describe
from lightning_sdr.recipes.files import packaged_paths

MOST_SEEDS = 1000
MOST_LEVELS = 32
MOST_BITS = 8
_LARGEST = {"noise_draws": 100, "group_size": 2**20, "jobs": 256, "threads": 1024}


def as_name(what: str, name: object) -> str:
    if isinstance(name, bool | None) or not (text := str(name)).strip() or not text.isprintable():
        advice = "; in YAML, put it in quotes" * isinstance(name, bool | None)
        raise RefusalError(f"{what} must be one line of text, got {name!r}{advice}.")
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


def checked(options: Options) -> Settings:
    """Refuse an option that is wrong in itself, and give each its one form."""
    values = {name: value for name, value in vars(options).items() if value is not None}
    for name in values.keys() & SWITCHES:
        check_choice(name, values[name], (True, False))
        values[name] = bool(values[name])
    for name in values.keys() & _LARGEST:
        values[name] = check_integer(name, values[name], 1, _LARGEST[name])
    for name in values.keys() & {"name", "baseline", "metric"}:
        values[name] = as_name(name, values[name])
    if "negligible" in values:
        values["negligible"] = check_number("negligible", options.negligible, 0)
    if re.search(r"[/\\]", values["name"]) or len(values["name"].encode()) > 200:
        raise RefusalError(f"name must be usable as a folder's name, got {options.name!r}.")
    for name in values.keys() & {"output", "resume"}:
        if not isinstance(values[name], str | os.PathLike) or "://" in str(values[name]):
            raise RefusalError(f"{name} must be a local folder, got {values[name]!r}.")
        values[name] = Path(values[name]).expanduser()
    if not isinstance(slurm := values.pop("slurm"), bool | Mapping):
        raise RefusalError(f"slurm must be true, or a mapping of its parameters, got {slurm!r}.")
    if slurm is not False:
        values["slurm"] = {"job_name": "lightning-sdr", **({} if slurm is True else slurm)}
    metric, seeds = bare_name(values["metric"]), _seeds(options.seeds)
    if values.setdefault("mode", known_mode(metric)) is None:
        raise RefusalError(f"Say which way {metric!r} is better, with --mode min or --mode max.")
    check_choice("mode", values["mode"], ("min", "max"))
    bits = _levels("bits", options.bits, lambda name, n: check_integer(name, n, 2, MOST_BITS))
    if options.group_size and not bits:
        raise RefusalError("group_size needs bits, the widths to round to.")
    # A fixed number keeps sums in one order on every executor, and no thread waits for a busy core.
    threads = os.environ.get("OMP_NUM_THREADS", "")
    values.setdefault("threads", max(int(threads), 1) if threads.isdecimal() else 1)
    return replace(
        Settings(**values),
        metric=metric,
        seeds=seeds,
        tuning_seeds=check_integer("tuning_seeds", options.tuning_seeds, 1, len(seeds)),
        titrate=_levels("titrate", options.titrate, lambda name, n: check_integer(name, n, 1)),
        bits=bits,
        weight_noise=_levels(
            "weight_noise", options.weight_noise, lambda n, x: check_number(n, x, 0, open_low=True)
        ),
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


def read_configs(given: Mapping[str, Any]) -> tuple[list[Change], Json]:
    """Return the configs' changes, which all arms share, and the options that they state."""
    if "config" in given and given.keys() & {"model", "data"}:
        raise RefusalError("Give a config, or factories as model and data, but not both.")
    if "model" in given:
        return [], {"name": "comparison"}
    if "data" in given:
        raise RefusalError("data needs a model beside it: a function that makes your module.")
    papers = {name: ("config", str(path)) for name, path in paper_comparisons().items()}
    base = [
        papers.get(str(value), (key, value)) if key == "config" else (key, value)
        for key, value in parse_changes("config", given.get("config"))
    ]
    if not base:
        again = " Give resume with the arguments of that comparison." * ("resume" in given)
        raise RefusalError(
            f"compare needs a config, such as --config quickstart, or a model.{again}"
        )
    description = describe(shared_arguments(base))
    named = {"name": description.name}
    if beneath := parse_changes("compare.configs", description.compare.get("configs")):
        base = beneath + base
        description = describe(shared_arguments(base))
    # They hold options only, and their paths mean nothing in advice that is read elsewhere.
    base = [change for change in base if change not in papers.values()]
    stated = named | _stated(_with_names_as_spelled(description.compare, base))
    if given.get("metric", stated.get("metric")) != stated.get("metric"):
        stated = {key: value for key, value in stated.items() if key not in ("mode", "negligible")}
    return base, stated
