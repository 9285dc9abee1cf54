"""From a comparison's settings to its arms, each with the runs that it may be tuned over."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning_sdr._checks import check_choice
from lightning_sdr.experiments.changes import Change, grid_points, parse_changes
from lightning_sdr.experiments.files import Json
from lightning_sdr.experiments.resolver import METHODS, Resolver
from lightning_sdr.experiments.runs import Run
from lightning_sdr.experiments.settings import Settings

CONTROL = "none"
_USUAL_OVERLAYS = ("dropout", "evolutional-dropout", "sdr")


@dataclass(frozen=True)
class Arm:
    name: str
    points: list[dict[str, Any]]
    candidates: list[Run]
    identical_to: str | None = None


def _noisy_control(method: str) -> ValueError:
    return ValueError(
        f"The config switches {method} on, so the control would have it too; leave it "
        "out of --config and name its overlay in --arms."
    )


def _written_arms(settings: Settings, resolver: Resolver) -> dict[str, object]:
    written = settings.arms or settings.recipe_arms
    if not written:
        usable = [*settings.overlays, *(["dropout"] if resolver.model_as_written else [])]
        written = [name for name in _USUAL_OVERLAYS if name in usable]
    if isinstance(written, Mapping):
        return {str(name): arm for name, arm in written.items()}
    names = [written] if isinstance(written, str) else written
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"arms must be a list of names or a mapping, got {written!r}.")
    known = settings.recipe_arms if isinstance(settings.recipe_arms, Mapping) else {}
    control = next(iter(known), CONTROL)
    for method in METHODS:  # A recipe may give its control any name.
        if resolver.config[method] is not None:
            raise _noisy_control(method)
    arms = {control: known.get(control)}
    for name in names:
        arms[name] = known.get(name, [] if name == CONTROL else name.split("+"))
    return arms


def _points(name: str, shared: object, own: object) -> list[dict[str, Any]]:
    if isinstance(shared, Mapping) and isinstance(own, Mapping):
        return grid_points(f"The grid of arm {name!r}", {**shared, **own})
    own_points = grid_points(f"The grid of arm {name!r}", own)
    return [common | point for common in grid_points("grid", shared) for point in own_points]


def plan_arms(settings: Settings) -> tuple[Json, list[Arm], str]:
    """Return the config that the arms share, the arms, and the baseline's name."""
    resolver = Resolver(settings)
    shared_points = grid_points("grid", settings.grid)
    for key in shared_points[0]:
        if resolver.would_add_noise(key):
            raise ValueError(
                f"A grid over {key} would add noise to the control too; give it as the grid of "
                "the arms that use it, in a config's compare: section."
            )
    planned: dict[str, tuple[list[Change], list[dict[str, Any]]]] = {}
    for name, written in _written_arms(settings, resolver).items():
        items = list(written) if isinstance(written, list | tuple) else [written]
        changes = parse_changes(f"Arm {name!r}", [item for item in items if item is not None])
        points = _points(name, settings.grid, dict(changes).get("grid"))
        planned[name] = [change for change in changes if change[0] != "grid"], points
    baseline = settings.baseline or next(iter(planned))
    check_choice("baseline", baseline, planned)
    if len({len(points) for _, points in planned.values()}) > 1:
        sizes = ", ".join(f"{name} {len(points)}" for name, (_, points) in planned.items())
        raise ValueError(f"Every arm must be tuned over equally many settings, got {sizes}.")

    def run_at(changes: list[Change], point: dict[str, Any]) -> Run:
        shared = next((one for one in shared_points if one.items() <= point.items()), {})
        return resolver.run([*changes, *point.items()], list(shared.items()))

    arms = {
        name: Arm(name, points, [run_at(changes, point) for point in points])
        for name, (changes, points) in planned.items()
    }
    for run in arms[CONTROL].candidates if CONTROL in arms else []:
        if method := resolver.noise_in(run):
            raise _noisy_control(method)
    for key in resolver.unused_flags:
        raise ValueError(f"--{key} would change nothing: no arm uses that method.")
    originals: dict[frozenset[str], str] = {}
    for name in sorted(arms, key=lambda name: name != baseline):
        original = originals.setdefault(frozenset(run.key for run in arms[name].candidates), name)
        if original != name:
            arms[name] = replace(arms[name], identical_to=original)
    return resolver.config, list(arms.values()), baseline
