"""An arm as text: how it differs from the others, and the lines that train it without us."""

import inspect
import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import is_dataclass
from pkgutil import resolve_name
from typing import Any

import lightning_sdr
from lightning_sdr.experiments.run_spec import Arm
from lightning_sdr.experiments.stored import Json
from lightning_sdr.recipes.parser import METHODS
from lightning_sdr.recipes.stacking import is_ours


def _call(kind: Any, arguments: Mapping[str, Any]) -> str:
    defaults = {name: one.default for name, one in inspect.signature(kind).parameters.items()}
    given = {k: v for k, v in arguments.items() if k not in defaults or v != defaults[k]}
    return f"{kind.__name__}({', '.join(f'{k}={_python(v)}' for k, v in given.items())})"


def _python(value: Any) -> str:
    """Write a config's value as Python. Rules and dataclasses hold their arguments by name."""
    if isinstance(value, Mapping) and "class_path" in value:
        return _call(resolve_name(value["class_path"]), value.get("init_args", {}))
    if inspect.isclass(value) or inspect.isroutine(value):
        return str(value.__qualname__)
    if is_dataclass(value) or isinstance(value, lightning_sdr.NoiseRule):
        names = inspect.signature(type(value)).parameters
        arguments = {name: getattr(value, name, None) for name in names}
        if all(hasattr(value, name) and not inspect.ismethod(arguments[name]) for name in names):
            if isinstance(value, lightning_sdr.Rounding) and value.deploy_bits == value.bits:
                del arguments["deploy_bits"]  # It follows from a single width.
            return _call(type(value), arguments)
    has_repr = any("__repr__" in vars(kind) for kind in type(value).__mro__[:-1])
    return repr(value) if has_repr else f"{type(value).__name__}(...)"


def shown(settings: Json) -> Json:
    """Return `settings` with each object, which only a factory can take, as text."""
    plain: Json = json.loads(json.dumps(settings, default=_python))
    return plain


def shown_changes(arm: Arm) -> Json:
    callbacks = {"callbacks": list(map(_python, arm.callbacks))} if arm.callbacks else {}
    return shown(arm.changes) | callbacks


def usage(arm: Arm) -> str:
    """Return a command for our models, and Python for a user's own."""
    config = arm.run.config
    lines = ["# Set the rate of every dropout layer to 0."] if arm.run.dropout_off else []
    if is_ours(config["model"]["class_path"]) and not arm.run.objects.callbacks:
        return "\n".join([*lines, f"lightning-sdr fit {shlex.join(arm.flags)}"])
    for key, value in shown(arm.changes).items():
        if key.partition(".")[0] not in METHODS:
            lines.append(f"# Set {key} to {value!r}.")
    methods = [_call(kind, config[key]) for key, kind in METHODS.items() if config.get(key)]
    if callbacks := ", ".join([*methods, *map(_python, arm.callbacks)]):
        if names := sorted(set(re.findall(r"(\w+)\(", callbacks)) & set(dir(lightning_sdr))):
            lines.insert(0, f"from lightning_sdr import {', '.join(names)}")
        lines.append(f"callbacks = [{callbacks}]  # Add these to your Trainer's.")
    if arm.rounding_grids:
        lines.append("# After the fit, the model holds the rounded weights.")
    return "\n".join(lines)
