"""An arm's changes as users write them: overlay names, dotted overrides, callbacks and grids."""

import itertools
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import is_a
from lightning_sdr.experiments.plan.describing import plain
from lightning_sdr.recipes.stacking import METHOD_KEYS

# A dotted key and its value. The key "config" stacks an overlay or a file.
Change = tuple[str, Any]
CALLBACK = "callback"  # The key of a callback object.
MOST_SETTINGS = 1000


def _as_in_a_config(value: object) -> Any:
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return plain(dict(value))
    raise TypeError


def parse_changes(owner: str, written: object) -> list[Change]:
    """Read a name, a path, a mapping of overrides, or a list of those and of `--flag value`s."""
    listed = written if isinstance(written, list | tuple) else [written]
    items = (os.fspath(one) if isinstance(one, os.PathLike) else one for one in listed)
    changes: list[Change] = []
    for item in items:
        if item is None:
            continue
        if isinstance(item, Mapping):
            changes += [(str(key), value) for key, value in item.items()]
        elif is_a(item, "Callback") and owner.startswith("Arm"):
            changes.append((CALLBACK, item))
        elif not isinstance(item, str):
            raise RefusalError(
                f"{owner} takes config names, paths and mappings of overrides, and an arm "
                f"callback objects too, got {item!r}."
            )
        elif "=" in item and (item.startswith("--") or not item.endswith((".yaml", ".yml"))):
            key, _, value = item.removeprefix("--").partition("=")
            changes.append((key, value))
        elif item.startswith("--"):
            following = next(items, "--")
            if str(following).startswith("--"):
                raise RefusalError(f"{owner}: {item} needs a value.")
            changes.append((item.removeprefix("--"), following))
        else:
            changes.append(("config", item))
    return changes


def as_arguments(changes: Sequence[Change]) -> list[str]:
    """Return the changes as `lightning-sdr fit` takes them."""
    arguments = []
    for key, value in changes:
        try:
            value = _as_in_a_config(value) if isinstance(value, type) else plain(value)
            text = value if isinstance(value, str) else json.dumps(value, default=_as_in_a_config)
        except TypeError:
            raise RefusalError(
                f"{key} must be a class or plain data, since each run builds its own objects, "
                f"got an instance of {type(value).__name__}; give factories as model= and data=."
            ) from None
        arguments += ["--config", text] if key == "config" else [f"--{key}={text}"]
    return arguments


def shared_arguments(changes: Sequence[Change]) -> list[str]:
    """Return the arguments without the methods' flags, which mean something only in an arm."""
    return as_arguments([one for one in changes if one[0].partition(".")[0] not in METHOD_KEYS])


def check_grid_size(owner: str, size: int) -> None:
    if size > MOST_SETTINGS:
        raise RefusalError(
            f"{owner} has {size:,} settings, and at most {MOST_SETTINGS:,} are tried."
        )


def grid_points(owner: str, grid: object) -> list[dict[str, Any]]:
    """Return every combination of a mapping's lists, or a list of mappings as it is."""
    grid = {} if grid is None else grid
    kinds = (list, tuple, np.ndarray)
    if isinstance(grid, Mapping) and all(isinstance(v, kinds) and len(v) for v in grid.values()):
        check_grid_size(owner, math.prod(map(len, grid.values())))
        lists = [one.tolist() if isinstance(one, np.ndarray) else one for one in grid.values()]
        return [dict(zip(grid, values, strict=True)) for values in itertools.product(*lists)]
    if isinstance(grid, list | tuple) and grid and all(isinstance(one, Mapping) for one in grid):
        check_grid_size(owner, len(grid))
        return list(map(dict, grid))
    raise RefusalError(
        f"{owner} must map each key to a list of values, or be a list of mappings, got {grid!r}."
    )


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a config's values by dotted key, spelled as on the command line."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[prefix + str(key)] = value
    return flat
