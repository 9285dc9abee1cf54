"""How an arm differs from the shared config, and the lines that train it outside a comparison."""

import inspect
import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

import lightning_sdr
from lightning_sdr.experiments.plan.arms import rounding_outside
from lightning_sdr.experiments.plan.changes import Change, as_arguments, flatten
from lightning_sdr.experiments.plan.fingerprint import fingerprint
from lightning_sdr.experiments.plan.resolver import Resolver, configured_callbacks
from lightning_sdr.experiments.run_spec import RunSpec
from lightning_sdr.experiments.stored import Json
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.recipes.parser import METHODS
from lightning_sdr.recipes.stacking import is_ours

_NO_DROPOUT = "# Set the rate of every dropout layer to 0."


def _call(kind: Any, arguments: Mapping[str, Any]) -> str:
    defaults = {name: one.default for name, one in inspect.signature(kind).parameters.items()}
    given = {k: v for k, v in arguments.items() if k not in defaults or v != defaults[k]}
    return f"{kind.__name__}({', '.join(f'{k}={_source(v)}' for k, v in given.items())})"


def _source(value: Any) -> str:
    """Return Python that makes a config's value, or an object, again."""
    if isinstance(value, Mapping) and "class_path" in value:
        return _call(resolve_name(value["class_path"]), value.get("init_args", {}))
    if callable(value) and hasattr(value, "__qualname__"):
        return str(value.__qualname__)
    if isinstance(value, NoiseRule) and (arguments := _arguments(value)):
        return _call(type(value), arguments)
    if any("__repr__" in vars(kind) for kind in type(value).__mro__[:-1]):
        return repr(value)
    if type(value).__init__ is object.__init__:
        return f"{type(value).__name__}()"
    arguments = _arguments(value)
    return f"{type(value).__name__}(...)" if arguments is None else _call(type(value), arguments)


def _arguments(made: Any) -> Json | None:
    """Return the arguments that an object was made with, if it still holds them all."""
    names = inspect.signature(type(made)).parameters
    if not type(made).__module__.startswith("lightning_sdr."):
        whole = all(hasattr(made, name) for name in names)
        return {name: getattr(made, name) for name in names} if whole else None
    # Our callbacks hand theirs to their parts, and making one again proves that they were found.
    held: Json = {}
    for part in [getattr(made, "rule", None), *vars(made).values(), made]:
        held |= {key.lstrip("_"): one for key, one in getattr(part, "__dict__", {}).items()}
    arguments = {name: held[name] for name in names if name in held}
    if not _makes(made, arguments):
        return None
    for name in reversed(list(arguments)):  # What follows from the others is left out.
        fewer = {key: value for key, value in arguments.items() if key != name}
        arguments = fewer if _makes(made, fewer) else arguments
    return arguments


def _makes(made: Any, arguments: Json) -> bool:
    with suppress(TypeError, ValueError):
        return fingerprint(type(made)(**arguments)) == fingerprint(made)
    return False


def _added_callbacks(run: RunSpec, resolver: Resolver) -> list[str]:
    shared = configured_callbacks(resolver.config)
    specs = [spec for spec in configured_callbacks(run.config) if spec not in shared]
    objects = run.objects.callbacks[len(resolver.objects.callbacks) :]
    return [_source(callback) for callback in (*specs, *objects)]


def shown(settings: Json) -> Json:
    """Return `settings` with each object, which only a factory can take, as text."""
    plain: Json = json.loads(json.dumps(settings, default=_source))
    return plain


def differences(run: RunSpec, changes: list[Change], resolver: Resolver) -> Json:
    ours, theirs = flatten(run.config), flatten(resolver.config)
    found = {key: value for key, value in ours.items() if value != theirs.get(key)}
    if added := _added_callbacks(run, resolver):
        found.pop("trainer.callbacks", None)
        found["callbacks"] = added
    for key, value in changes if resolver.has_factories else []:
        if key.partition(".")[0] in ("model", "data"):
            found[key] = value
    return shown(found)


def usage(run: RunSpec, stack: list[Change], changes: Json, resolver: Resolver) -> str:
    """Return a command for our models, and Python for a user's own."""
    lines = [_NO_DROPOUT] if run.dropout_off else []
    if is_ours(run.config["model"]["class_path"]) and not run.objects.callbacks:
        if not run.config.get("weight_noise"):
            stack = [flag for change in stack for flag in rounding_outside(change) or [change]]
        return "\n".join([*lines, f"lightning-sdr fit {shlex.join(as_arguments(stack))}"])
    for key, value in changes.items():
        if key != "callbacks" and key.partition(".")[0] not in METHODS:
            lines.append(f"# Set {key} to {value!r}.")
    methods = [
        _call(method, run.config[key])
        for key, method in METHODS.items()
        if run.config.get(key) is not None
    ]
    if callbacks := ", ".join([*methods, *changes.get("callbacks", [])]):
        if any(map(rounding_outside, stack)):
            callbacks = callbacks.replace(", evaluate_rounded=False", "")
        called = re.findall(r"(\w+)\(", callbacks)
        if names := [name for name in dir(lightning_sdr) if name in called]:
            lines.insert(0, f"from lightning_sdr import {', '.join(sorted(names))}")
        lines.append(f"callbacks = [{callbacks}]  # Add these to your Trainer's.")
        if "Rounding" in called:
            lines.append("# After the fit, that callback's to_torchao() gives the low-bit model.")
    return "\n".join(lines)
