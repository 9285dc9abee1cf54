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
    left_exact,
    noisy_control,
    rounding,
)
from lightning_sdr.experiments.plan.changes import (
    Change,
    check_grid_size,
    grid_points,
    parse_changes,
)
from lightning_sdr.experiments.plan.configs import Configs
from lightning_sdr.experiments.plan.factories import Factories
from lightning_sdr.experiments.plan.placement import place
from lightning_sdr.experiments.plan.settings import checked, read_configs
from lightning_sdr.experiments.plan.source import Source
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
    trainers = {
        grid: name for name in arms for arm in arms[name] for grid in arm.run.rounding_grids
    }
    if len(trainers) > 1:
        raise RefusalError(
            f"bits scores all arms on one grid, but {trainers['signed']} trains for the signed "
            f"grid and {trainers['torchao']} for torchao's; give every Rounding the same grid."
        )
    return next(iter(trainers), "signed")


def _arms(
    written: dict[str, list[Change]], adds_rounding: bool, settings: Settings, source: Source
) -> Arms:
    grid = settings.grid
    shared_points = grid_points("grid", grid)
    for key in {key for point in shared_points for key in point}:
        if source.would_add_noise(key):
            raise RefusalError(
                f"A grid over {key} would add noise to the control too; give it as the grid of "
                "the arms that use it, in a config's compare: section."
            )
    points = {name: _points(name, grid, dict(arm).get("grid")) for name, arm in written.items()}
    first = next(iter(written))
    if adds_rounding:
        points.setdefault(ROUNDING, points[first])
    _check_sizes({name: len(tried) for name, tried in points.items()}, settings)

    def at_each_point(name: str, changes: list[Change]) -> list[Arm]:
        return [source.arm(name, changes, point, at) for at, point in enumerate(points[name])]

    arms = {name: at_each_point(name, changes) for name, changes in written.items()}
    if ROUNDING in points and ROUNDING not in arms:
        added = parse_changes(ROUNDING, rounding(settings, source, _rounding_grid(arms)))
        arms[ROUNDING] = at_each_point(ROUNDING, written[first] + added)
    for arm in arms.get(CONTROL, []):
        if method := source.noise_in(arm.run.config):
            raise noisy_control(method)
    every = [arm for tried in arms.values() for arm in tried]
    for key in source.unused_flags(every):
        raise RefusalError(f"--{key} would change nothing: no arm uses that method.")
    for run in (arm.run for arm in every):
        if settings.titrate and settings.titrate[-1] >= run.length:
            raise RefusalError(
                f"titrate takes lengths below the full run's {run.length} {run.unit}, "
                f"got {settings.titrate[-1]}."
            )
    return arms


def _twins(arms: Arms, baseline: str) -> dict[str, str]:
    def known_by(name: str) -> frozenset[object]:
        return frozenset((arm.run.settings_key, *arm.objects) for arm in arms[name])

    originals: dict[object, str] = {}
    twins = {
        name: originals.setdefault(known_by(name), name)
        for name in sorted(arms, key=lambda name: name != baseline)
    }
    return {name: original for name, original in twins.items() if name != original}


def _cautions(arms: Arms, settings: Settings, source: Source) -> list[str]:
    notes = [
        f"{name} trains for rounded weights, but without bits none are scored."
        for name, (arm, *_) in arms.items()
        if arm.run.rounding_grids and not settings.bits
    ]
    if uneven := left_exact(settings, source):
        notes.append(f"group_size does not fit {some_names(uneven)}, so those are not rounded.")
    return notes + source.cautions()


def _source(given: Mapping[str, Any], base: list[Change]) -> Source:
    if "model" in given:
        return Factories(given["model"], given.get("data"), given.get("trainer", {}))
    return Configs(base, given.get("trainer", {}))


def make_plan(given: Mapping[str, Any]) -> Plan:
    """`given` holds the fields of `Options` that the user set."""
    given = {key: value for key, value in given.items() if value is not None}
    base, stated = read_configs(given)
    settings = checked(Options(**stated | given))
    source = _source(given, base)
    notes: list[str] = []
    settings = place(settings, source.shared.config["trainer"], notes)
    # `bits` adds an arm to the default ones, and to a recipe's, but not to those named beside it.
    named = "arms" in given or ("arms" in stated and "bits" not in given)
    written = choose_arms(stated.get("arms"), settings, source, notes)
    arms = _arms(written, bool(settings.bits) and not named, settings, source)
    baseline = settings.baseline or next(iter(arms))
    check_choice("baseline", baseline, arms)
    settings = replace(
        settings,
        baseline=baseline,
        rounding_grid=_rounding_grid(arms if settings.bits else {}),
        tuned=len(arms[baseline]) > 1,
        **_HELD_BY_ARMS,
    )
    notes += _cautions(arms, settings, source)
    return Plan(settings, source.shared.config, arms, _twins(arms, baseline), notes)
