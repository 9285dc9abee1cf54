"""Which arms a comparison has, as each one's changes to the shared config."""

from collections.abc import Mapping
from typing import Any

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.plan.changes import Change, parse_changes
from lightning_sdr.experiments.plan.resolver import NO_DROPOUT, Resolver
from lightning_sdr.experiments.plan.settings import as_name
from lightning_sdr.formats.floats import exactly
from lightning_sdr.recipes.parser import METHODS
from lightning_sdr.recipes.stacking import is_pretrained

CONTROL, AS_IS, ROUNDING, OWN_NOISE = "none", "as is", "rounding", "own-noise"
MOST_ARMS = 50
_USUAL_OVERLAYS = ("dropout", "evolutional-dropout", "sdr", "sdr-sustained")
# Noise that is sized for random weights would wipe out what trained ones know.
_FOR_TRAINED_WEIGHTS: dict[str, dict[str, float]] = {
    "sdr-reference": {"sdr.sigma_init": 0.0},
    "sdr-sustained": {"sdr.sigma_init": 0.0, "sdr.noise_ratio": 0.1},
}


def noisy_control(method: str) -> RefusalError:
    return RefusalError(
        f"The config switches {method} on, so the control would have it too; leave it "
        "out of --config and name its overlay in --arms."
    )


def _usual_names(resolver: Resolver) -> list[str]:
    usable = [*resolver.overlays, *(["dropout"] if resolver.model_as_written else [])]
    names = [name for name in _USUAL_OVERLAYS if name in usable]
    if not resolver.has_factories:
        return names
    # The first arm has the model's own dropout, so the other side of that question is added.
    if resolver.inspect().dropout != {}:
        return [NO_DROPOUT if name == "dropout" else name for name in names]
    return [name for name in names if "dropout" not in name]


def _unless_flagged(values: Mapping[str, object], resolver: Resolver) -> dict[str, object]:
    return {key: value for key, value in values.items() if key not in dict(resolver.flags)}


def rounding(settings: Settings, resolver: Resolver, grid: str = "signed") -> list[Any]:
    """Return the arm, as a user would write it, that trains for the weights that are scored."""
    bits, group_size = settings.bits, settings.group_size
    rule = {"class_path": "lightning_sdr.Rounding", "init_args": {"bits": bits[0]}}
    values = {
        "rule.bits": bits if len(bits) > 1 else bits[0],
        "rule.group_size": group_size,
        "rule.grid": grid,
        "exclude": group_size and exactly(resolver.inspect().uneven),
        "frozen": resolver.is_own_model and resolver.inspect().has_frozen,
    }
    flags = {f"weight_noise.{key}": value for key, value in values.items() if value}
    # The overlay would also thaw a backbone, and rounding would get the credit for that.
    thaws = is_pretrained(resolver.config["model"]["class_path"])
    by_overlay = ROUNDING in resolver.overlays and not thaws
    start = ROUNDING if by_overlay else {"weight_noise": {"rule": rule}}
    return [start, _unless_flagged(flags, resolver)]


def _named_arms(
    names: list[str], stated: object, settings: Settings, resolver: Resolver, notes: list[str]
) -> dict[str, Any]:
    for method in METHODS:  # A recipe may give its control any name.
        if resolver.config.get(method) is not None:
            raise noisy_control(method)
    known = stated if isinstance(stated, Mapping) else {}
    control = next(iter(known), AS_IS if resolver.has_factories else CONTROL)
    arms: dict[str, Any] = {control: known.get(control)}
    for name in names:
        if name in known or name in (CONTROL, control):
            arms[name] = known.get(name)
            continue
        arms[name] = []
        for part in name.split("+"):
            rounds = part == ROUNDING and settings.bits
            arms[name] += rounding(settings, resolver) if rounds else [part]
            if part in _FOR_TRAINED_WEIGHTS and resolver.starts_trained(settings.pretrained):
                arms[name].append(_unless_flagged(_FOR_TRAINED_WEIGHTS[part], resolver))
                notes.append(
                    f"The model starts from trained weights, so {name} got gentler noise than a "
                    "new model would (the option pretrained decides this)."
                )
    return arms


def choose_arms(
    stated: object, settings: Settings, resolver: Resolver, notes: list[str]
) -> dict[str, list[Change]]:
    """Return each arm's changes. A name may be that of an arm which the configs have `stated`."""
    written: Any = settings.arms or _usual_names(resolver)
    if isinstance(written, str | list | tuple):
        names = [written] if isinstance(written, str) else written
        if all(isinstance(name, str) for name in names):
            written = _named_arms(list(names), stated, settings, resolver, notes)
    if not isinstance(written, Mapping):
        raise RefusalError(f"arms must be a list of names or a mapping, got {written!r}.")
    if len(written) > MOST_ARMS:
        raise RefusalError(f"arms takes at most {MOST_ARMS} arms, got {len(written):,}.")
    arms = {
        as_name("An arm's name", name): parse_changes(f"Arm {name!r}", arm)
        for name, arm in written.items()
    }
    if resolver.own_noise:
        arms.setdefault(OWN_NOISE, next(iter(arms.values())) + resolver.own_noise)
        notes.append(f"The noise among your Trainer's callbacks is only in the arm {OWN_NOISE}.")
    return arms
