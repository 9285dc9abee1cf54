"""Which arms a comparison has, as each one's changes to the shared config."""

from collections.abc import Mapping
from typing import Any

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import some_names
from lightning_sdr.experiments.plan.changes import Change, parse_changes
from lightning_sdr.experiments.plan.resolver import NO_DROPOUT, Resolver
from lightning_sdr.experiments.plan.settings import Settings, as_name
from lightning_sdr.noise.deploy import exactly
from lightning_sdr.recipes.parser import METHODS

CONTROL, AS_IS, ROUNDING, OWN_NOISE = "none", "as is", "rounding", "own-noise"
MOST_ARMS = 50
_USUAL_OVERLAYS = ("dropout", "evolutional-dropout", "sdr", "sdr-sustained")
# A first σ that is sized for random weights would wipe out what trained ones know.
_FOR_TRAINED_WEIGHTS: dict[str, dict[str, float]] = {
    "sdr": {"sdr.sigma_init": 0.0},
    "sdr-reference": {"sdr.sigma_init": 0.0},
    "sdr-sustained": {"sdr.sigma_init": 0.0, "sdr.noise_ratio": 0.1},
}
# Below this rate, as in a BERT, multinomial masks are several times as noisy as the model's own.
_LOW_RATE = 0.3
_FOR_LOW_RATES = {"evolutional_dropout.sampler": "bernoulli"}


def noisy_control(method: str) -> RefusalError:
    return RefusalError(
        f"The config switches {method} on, so the control would have it too; leave it "
        "out of --config and name its overlay in --arms."
    )


def _usual_names(settings: Settings, resolver: Resolver) -> list[str]:
    usable = [*settings.overlays, *(["dropout"] if resolver.model_as_written else [])]
    names = [name for name in _USUAL_OVERLAYS if name in usable]
    if not resolver.has_factories:
        return names
    # The first arm has the model's own dropout, so the other side of that question is added.
    if resolver.dropout_rates() != {}:
        return [NO_DROPOUT if name == "dropout" else name for name in names]
    return [name for name in names if "dropout" not in name]


def _rounding(settings: Settings, resolver: Resolver) -> list[Change]:
    """Return the callback that trains for the widths that are scored, if there are any."""
    bits = [width for width in settings.question.bits[::-1] if width <= 8]
    if not bits:
        return []
    rule = {"bits": bits if len(bits) > 1 else bits[0], "group_size": settings.question.group_size}
    arguments = {
        "rule": {"class_path": "lightning_sdr.Rounding", "init_args": rule},
        "exclude": exactly(resolver.uneven_weights()) or None,
        # Every arm is validated, tuned and drawn at its exact weights.
        "evaluate_rounded": False,
    }
    callback = {"class_path": "lightning_sdr.WeightNoiseCallback", "init_args": arguments}
    return [("trainer.callbacks+", callback)]


def rounding_outside(change: Change) -> list[Change]:
    """If `_rounding` made `change`, return it for a plain fit, which should evaluate rounded."""
    match change:
        case "trainer.callbacks+", {
            "init_args": {
                "rule": {"class_path": "lightning_sdr.Rounding", "init_args": rule},
                "exclude": exclude,
                "evaluate_rounded": False,
                **others,
            }
        } if not others:
            flags = {"rule": "Rounding", **{f"rule.{key}": rule[key] for key in rule}}
            flags["exclude"] = exclude
            return [(f"weight_noise.{key}", value) for key, value in flags.items() if value]
    return []


def _has_low_rates(resolver: Resolver) -> bool:
    rates = resolver.dropout_rates() if resolver.has_factories else None
    return bool(rates and min(rates.values()) < _LOW_RATE)


def _unless_flagged(settings: Mapping[str, object], resolver: Resolver) -> dict[str, object]:
    return {key: value for key, value in settings.items() if key not in dict(resolver.flags)}


def _named_arms(
    names: list[str], settings: Settings, resolver: Resolver, notes: list[str]
) -> dict[str, Any]:
    for method in METHODS:  # A recipe may give its control any name.
        if resolver.config.get(method) is not None:
            raise noisy_control(method)
    known = settings.recipe_arms if isinstance(settings.recipe_arms, Mapping) else {}
    control = next(iter(known), AS_IS if resolver.has_factories else CONTROL)
    rounding = _rounding(settings, resolver)
    arms: dict[str, Any] = {control: known.get(control)}
    eased = []
    for name in names:
        if name in known or name in (CONTROL, control):
            arms[name] = known.get(name)
            continue
        arms[name] = []
        for part in name.split("+"):
            arms[name].append(dict(rounding) if part == ROUNDING and rounding else part)
            if part == "evolutional-dropout" and _has_low_rates(resolver):
                arms[name].append(_unless_flagged(_FOR_LOW_RATES, resolver))
            if part in _FOR_TRAINED_WEIGHTS and resolver.starts_trained():
                arms[name].append(_unless_flagged(_FOR_TRAINED_WEIGHTS[part], resolver))
                eased.append(name)
    if eased:
        notes.append(
            f"The model starts from trained weights, so {' and '.join(dict.fromkeys(eased))} "
            "got gentler noise than a new model would (the option pretrained decides this)."
        )
    return arms


def choose_arms(
    settings: Settings, resolver: Resolver, notes: list[str]
) -> dict[str, list[Change]]:
    """Return each arm's changes, and add to `notes` what the user did not ask for."""
    written: Any = settings.options.arms or _usual_names(settings, resolver)
    if isinstance(written, str | list | tuple):
        names = [written] if isinstance(written, str) else written
        if all(isinstance(name, str | bool) for name in names):
            names = [as_name("An arm's name", name) for name in names]
            written = _named_arms(names, settings, resolver, notes)
    if not isinstance(written, Mapping):
        raise RefusalError(f"arms must be a list of names or a mapping, got {written!r}.")
    if len(written) > MOST_ARMS:
        raise RefusalError(f"arms takes at most {MOST_ARMS} arms, got {len(written):,}.")
    arms = {
        as_name("An arm's name", name): parse_changes(f"Arm {name!r}", arm)
        for name, arm in written.items()
    }
    if uneven := resolver.uneven_weights():
        notes.append(f"group_size does not fit {some_names(uneven)}, so those are not rounded.")
    first = next(iter(arms.values()))
    if resolver.own_noise:
        arms.setdefault(OWN_NOISE, first + resolver.own_noise)
        notes.append(f"The noise among your Trainer's callbacks is only in the arm {OWN_NOISE}.")
    if not settings.arms_are_given and (rounding := _rounding(settings, resolver)):
        arms.setdefault(ROUNDING, first + rounding)
    return arms
