"""Putting a `Plan` together, and refusing one that is unfair or too large."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning_sdr._checks import check_choice
from lightning_sdr._errors import RefusalError
from lightning_sdr._names import some_names
from lightning_sdr.experiments.options import Options, RoundingGrid, Settings
from lightning_sdr.experiments.plan.arms import (
    CONTROL,
    ROUNDING,
    choose_arms,
    noisy_control,
    rounding,
)
from lightning_sdr.experiments.plan.changes import (
    Change,
    check_grid_size,
    grid_points,
    parse_changes,
)
from lightning_sdr.experiments.plan.factories import read_factories
from lightning_sdr.experiments.plan.placement import place
from lightning_sdr.experiments.plan.resolver import Resolver
from lightning_sdr.experiments.plan.settings import checked, read_configs
from lightning_sdr.experiments.run_spec import Arm, Plan
from lightning_sdr.experiments.stored import Json

MOST_RUNS = 20_000
# Every job is sent the settings, and needs only its own run of all this.
_HELD_BY_ARMS: Json = dict.fromkeys(("config", "model", "data", "trainer", "arms", "grid"))
Arms = dict[str, list[Arm]]


def _points(name: str, shared: object, own: object) -> list[Json]:
    owner = f"The grid of arm {name!r}"
    if isinstance(shared, Mapping) and isinstance(own, Mapping):
        return grid_points(owner, {**shared, **own})
    shared_points, own_points = grid_points("grid", shared), grid_points(owner, own)
    check_grid_size(owner, len(shared_points) * len(own_points))
    return [common | point for common in shared_points for point in own_points]


def _check_sizes(sizes: dict[str, int], settings: Settings) -> None:
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{name} {size}" for name, size in sizes.items())
        raise RefusalError(f"Every arm must be tuned over equally many settings, got {listed}.")
    final = len(settings.seeds) * (1 + len(settings.titrate))
    runs = sum(final + (size - 1) * settings.tuning_seeds for size in sizes.values())
    if runs > MOST_RUNS:
        raise RefusalError(
            f"The arms, seeds, grid and titrate come to {runs:,} runs, and at most {MOST_RUNS:,} "
            "are made."
        )


def _rounding_grid(arms: Arms) -> RoundingGrid:
    """Every arm is scored on one grid, which must be the one that any of them trains for."""
    trainers = {grid: name for name in arms for arm in arms[name] for grid in arm.rounding_grids}
    if len(trainers) > 1:
        raise RefusalError(
            f"bits scores all arms on one grid, but {trainers['signed']} trains for the signed "
            f"grid and {trainers['torchao']} for torchao's; give every Rounding the same grid."
        )
    return next(iter(trainers), "signed")


def _arms(
    written: dict[str, list[Change]], adds_rounding: bool, settings: Settings, resolver: Resolver
) -> Arms:
    grid = settings.grid
    shared_points = grid_points("grid", grid)
    for key in {key for point in shared_points for key in point}:
        if resolver.would_add_noise(key):
            raise RefusalError(
                f"A grid over {key} would add noise to the control too; give it as the grid of "
                "the arms that use it, in a config's compare: section."
            )
    points = {name: _points(name, grid, dict(arm).get("grid")) for name, arm in written.items()}
    first = next(iter(written))
    if adds_rounding:
        points.setdefault(ROUNDING, points[first])
    _check_sizes({name: len(tried) for name, tried in points.items()}, settings)

    def shared(point: Json) -> Json:
        return next((one for one in shared_points if one.items() <= point.items()), {})

    def at_each_point(name: str, changes: list[Change]) -> list[Arm]:
        return [resolver.arm(name, changes, point, shared(point)) for point in points[name]]

    arms = {name: at_each_point(name, changes) for name, changes in written.items()}
    if ROUNDING in points and ROUNDING not in arms:
        added = parse_changes(ROUNDING, rounding(settings, resolver, _rounding_grid(arms)))
        arms[ROUNDING] = at_each_point(ROUNDING, written[first] + added)
    for arm in arms.get(CONTROL, []):
        if method := resolver.noise_in(arm.run):
            raise noisy_control(method)
    for key in resolver.unused_flags:
        raise RefusalError(f"--{key} would change nothing: no arm uses that method.")
    for run in (arm.run for tried in arms.values() for arm in tried):
        if settings.titrate and settings.titrate[-1] >= run.length:
            raise RefusalError(
                f"titrate takes lengths below the full run's {run.length} {run.unit}, "
                f"got {settings.titrate[-1]}."
            )
    return arms


def _twins(arms: Arms, baseline: str) -> dict[str, str]:
    originals: dict[frozenset[str], str] = {}
    twins = {
        name: originals.setdefault(frozenset(arm.run.key for arm in arms[name]), name)
        for name in sorted(arms, key=lambda name: name != baseline)
    }
    return {name: original for name, original in twins.items() if name != original}


def _cautions(arms: Arms, settings: Settings, resolver: Resolver) -> list[str]:
    notes = [
        f"{name} trains for rounded weights, but without bits none are scored."
        for name, (arm, *_) in arms.items()
        if arm.rounding_grids and not settings.bits
    ]
    if settings.group_size and (uneven := resolver.inspect().uneven):
        notes.append(f"group_size does not fit {some_names(uneven)}, so those are not rounded.")
    if problems := resolver.identifier.problems:
        notes.append(f"Your code holds what cannot be stored ({problems[0]}), so no run is reused.")
    return notes


def make_plan(given: Mapping[str, Any]) -> Plan:
    """`given` holds the fields of `Options` that the user set."""
    given = {key: value for key, value in given.items() if value is not None}
    changes, objects = read_factories(Options(**given))
    base, stated = read_configs(given.get("config"), changes)
    if "metric" in given and given["metric"] != stated.get("metric"):
        stated = {key: value for key, value in stated.items() if key not in ("mode", "negligible")}
    settings = checked(Options(**stated | given))
    resolver = Resolver(base, objects, settings.group_size)
    notes: list[str] = []
    settings = place(settings, resolver.config["trainer"], notes)
    # `bits` adds an arm to the default ones, and to a recipe's, but not to those named beside it.
    named = "arms" in given or ("arms" in stated and "bits" not in given)
    written = choose_arms(stated.get("arms"), settings, resolver, notes)
    arms = _arms(written, bool(settings.bits) and not named, settings, resolver)
    baseline = settings.baseline or next(iter(arms))
    check_choice("baseline", baseline, arms)
    settings = replace(
        settings,
        baseline=baseline,
        rounding_grid=_rounding_grid(arms if settings.bits else {}),
        tuned=len(arms[baseline]) > 1,
        **_HELD_BY_ARMS,
    )
    factories = {key: "your factory" for key in ("model", "data") if key in given}
    notes += _cautions(arms, settings, resolver)
    return Plan(settings, resolver.config | factories, arms, _twins(arms, baseline), notes)
