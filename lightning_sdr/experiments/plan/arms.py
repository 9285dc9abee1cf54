"""Which arms a comparison has, as each one's changes to what all of them share."""

from collections.abc import Mapping
from typing import Any

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.plan.changes import Change, parse_changes
from lightning_sdr.experiments.plan.inspection import uneven_weights
from lightning_sdr.experiments.plan.settings import as_name
from lightning_sdr.experiments.plan.source import DROPOUT, NO_DROPOUT, Source
from lightning_sdr.formats.floats import exactly

CONTROL, AS_IS, ROUNDING, OWN_NOISE = "none", "as is", "rounding", "own-noise"
MOST_ARMS = 50
_USUAL_OVERLAYS = (DROPOUT, "evolutional-dropout", "sdr", "sdr-sustained")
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


def _usual_names(source: Source) -> list[str]:
    names = [name for name in _USUAL_OVERLAYS if name in source.overlays]
    if not source.as_written:
        return names
    # The baseline has the model's own dropout, so the other side of that question is added.
    if source.inspection.may_have_dropout:
        return [NO_DROPOUT, *names]
    return [name for name in names if DROPOUT not in name]


def _unless_flagged(values: Mapping[str, object], source: Source) -> dict[str, object]:
    return {key: value for key, value in values.items() if key not in dict(source.flags)}


def left_exact(settings: Settings, source: Source) -> list[str]:
    size = settings.group_size
    return uneven_weights(source.inspection.input_widths, size) if size else []


def rounding(settings: Settings, source: Source, grid: str = "signed") -> list[Any]:
    """Return the arm, as a user would write it, that trains for the weights that are scored."""
    bits = settings.bits
    rule = {"class_path": "lightning_sdr.Rounding", "init_args": {"bits": bits[0]}}
    values = {
        "rule.bits": bits if len(bits) > 1 else bits[0],
        "rule.group_size": settings.group_size,
        "rule.grid": grid,
        "exclude": exactly(left_exact(settings, source)),
        "frozen": source.is_own_model and source.inspection.has_frozen,
    }
    flags = {f"weight_noise.{key}": value for key, value in values.items() if value}
    start = ROUNDING if ROUNDING in source.overlays else {"weight_noise": {"rule": rule}}
    return [start, _unless_flagged(flags, source)]


def _starts_trained(settings: Settings, source: Source) -> bool:
    if settings.pretrained is not None:
        return settings.pretrained
    return source.is_own_model and source.starts_trained  # Our recipes have their own values.


def _named_arms(
    names: list[str], stated: object, settings: Settings, source: Source, notes: list[str]
) -> dict[str, Any]:
    if method := source.noise_in(source.shared.config):
        raise noisy_control(method)
    known = stated if isinstance(stated, Mapping) else {}
    if source.as_written and settings.baseline in (DROPOUT, NO_DROPOUT):
        names = [*names, settings.baseline]
    if source.as_written and DROPOUT in names and DROPOUT not in known:
        names = [*names, NO_DROPOUT]  # The baseline has the dropout, so this asks the question.
    as_is = source.as_written and CONTROL not in (*names, settings.baseline)
    control = next(iter(known), AS_IS if as_is else CONTROL)
    arms: dict[str, Any] = {control: known.get(control)}
    for name in names:
        if name in known or name in (CONTROL, AS_IS):
            arms[name] = known.get(name)
            continue
        arms[name] = []
        for part in name.split("+"):
            arms[name] += (
                rounding(settings, source) if part == ROUNDING and settings.bits else [part]
            )
            if part in _FOR_TRAINED_WEIGHTS and _starts_trained(settings, source):
                arms[name].append(_unless_flagged(_FOR_TRAINED_WEIGHTS[part], source))
                notes.append(
                    f"The model starts from trained weights, so {name} got gentler noise than a "
                    "new model would (the option pretrained decides this)."
                )
    return arms


def choose_arms(
    stated: object, settings: Settings, source: Source, notes: list[str]
) -> dict[str, list[Change]]:
    """Return each arm's changes. A name may be that of an arm which the configs have `stated`."""
    written: Any = settings.arms or _usual_names(source)
    if isinstance(written, str | list | tuple):
        names = [written] if isinstance(written, str) else written
        if all(isinstance(name, str) for name in names):
            written = _named_arms(list(names), stated, settings, source, notes)
    if not isinstance(written, Mapping):
        raise RefusalError(f"arms must be a list of names or a mapping, got {written!r}.")
    if len(written) > MOST_ARMS:
        raise RefusalError(f"arms takes at most {MOST_ARMS} arms, got {len(written):,}.")
    arms = {
        as_name("An arm's name", name): parse_changes(f"Arm {name!r}", arm)
        for name, arm in written.items()
    }
    if source.own_noise:
        arms.setdefault(OWN_NOISE, next(iter(arms.values())) + source.own_noise)
        notes.append(f"The noise among your Trainer's callbacks is only in the arm {OWN_NOISE}.")
    return arms
