"""Putting a `Plan` together, and refusing one that is unfair or too large."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_sdr._checks import check_choice
from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.plan.arms import CONTROL, choose_arms, noisy_control
from lightning_sdr.experiments.plan.changes import Change, check_grid_size, grid_points
from lightning_sdr.experiments.plan.placement import place
from lightning_sdr.experiments.plan.resolver import Resolver
from lightning_sdr.experiments.plan.settings import Settings, as_name, gather
from lightning_sdr.experiments.plan.usage import differences, shown, usage
from lightning_sdr.experiments.records import Arm, Candidate, Plan
from lightning_sdr.experiments.stored import Json

MOST_RUNS = 20_000


def _points(name: str, shared: object, own: object) -> list[Json]:
    owner = f"The grid of arm {name!r}"
    if isinstance(shared, Mapping) and isinstance(own, Mapping):
        return grid_points(owner, {**shared, **own})
    shared_points, own_points = grid_points("grid", shared), grid_points(owner, own)
    check_grid_size(owner, len(shared_points) * len(own_points))
    return [common | point for common in shared_points for point in own_points]


def _check_sizes(points: dict[str, list[Json]], settings: Settings) -> None:
    sizes = {name: len(tried) for name, tried in points.items()}
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{name} {size}" for name, size in sizes.items())
        raise RefusalError(f"Every arm must be tuned over equally many settings, got {listed}.")
    final = len(settings.seeds) * (1 + len(settings.titrate))
    runs = sum(final + (size - 1) * settings.options.tuning_seeds for size in sizes.values())
    if runs > MOST_RUNS:
        raise RefusalError(
            f"The arms, seeds, grid and titrate come to {runs:,} runs, and at most {MOST_RUNS:,} "
            "are made."
        )


def _candidate(changes: list[Change], point: Json, shared: Json, resolver: Resolver) -> Candidate:
    changes = [*(change for change in changes if change[0] != "grid"), *point.items()]
    run, stack = resolver.run(changes, list(shared.items()))
    for key in ("devices", "num_nodes"):
        if run.config["trainer"].get(key) != resolver.config["trainer"].get(key):
            raise RefusalError(f"compare trains each run on one device; no arm may set {key}.")
    changed = differences(run, changes, resolver)
    return Candidate(shown(point), run, changed, usage(run, stack, changed, resolver))


def _arms(settings: Settings, resolver: Resolver, notes: list[str]) -> dict[str, Arm]:
    grid = settings.options.grid
    shared_points = grid_points("grid", grid)
    for key in {key for point in shared_points for key in point}:
        if resolver.would_add_noise(key):
            raise RefusalError(
                f"A grid over {key} would add noise to the control too; give it as the grid of "
                "the arms that use it, in a config's compare: section."
            )
    written = choose_arms(settings, resolver, notes)
    points = {name: _points(name, grid, dict(arm).get("grid")) for name, arm in written.items()}
    _check_sizes(points, settings)

    def shared(point: Json) -> Json:
        return next((one for one in shared_points if one.items() <= point.items()), {})

    arms = {
        name: Arm(name, [_candidate(arm, point, shared(point), resolver) for point in points[name]])
        for name, arm in written.items()
    }
    for candidate in arms[CONTROL].candidates if CONTROL in arms else []:
        if method := resolver.noise_in(candidate.run):
            raise noisy_control(method)
    for key in resolver.unused_flags:
        raise RefusalError(f"--{key} would change nothing: no arm uses that method.")
    return arms


def _marking_twins(arms: dict[str, Arm], baseline: str) -> list[Arm]:
    originals: dict[frozenset[str], str] = {}
    marked = dict(arms)
    for name in sorted(arms, key=lambda name: name != baseline):
        keys = frozenset(candidate.run.key for candidate in arms[name].candidates)
        if (original := originals.setdefault(keys, name)) != name:
            marked[name] = replace(arms[name], identical_to=original)
    return list(marked.values())


def _output(output: Any) -> Path:
    if not isinstance(output, str | os.PathLike) or "://" in str(output):
        raise RefusalError(f"output must be a local folder, got {output!r}.")
    return Path(output).expanduser()


def _shown_config(resolver: Resolver) -> Json:
    if not resolver.has_factories:
        return resolver.config
    data = None if resolver.objects.data is None else "your factory"
    return resolver.config | {"model": "your factory", "data": data}


def make_plan(given: Mapping[str, Any]) -> Plan:
    """`given` holds the fields of `Options` that the user set."""
    settings = gather(given)
    options, resolver = settings.options, Resolver(settings)
    notes: list[str] = []
    placement = place(options, resolver.config["trainer"], notes)
    arms = _arms(settings, resolver, notes)
    baseline = next(iter(arms)) if options.baseline is None else options.baseline
    check_choice("baseline", baseline := as_name("baseline", baseline), arms)
    for run in (candidate.run for arm in arms.values() for candidate in arm.candidates):
        if settings.titrate and settings.titrate[-1] >= run.length:
            raise RefusalError(
                f"titrate takes lengths below the full run's {run.length} {run.unit}, "
                f"got {settings.titrate[-1]}."
            )
    for arm in arms.values() if not settings.question.bits else []:
        if "Rounding" in str(arm.candidates[0].changes):
            notes.append(
                f"{arm.name} trains for rounded weights, but without bits none are scored."
            )
    return Plan(
        name=settings.name,
        config=_shown_config(resolver),
        arms=_marking_twins(arms, baseline),
        baseline=baseline,
        seeds=settings.seeds,
        tuning_seeds=options.tuning_seeds,
        titrate=settings.titrate,
        question=settings.question,
        placement=placement,
        output=_output(options.output),
        keep_weights=bool(options.keep_weights),
        notes=notes,
    )
