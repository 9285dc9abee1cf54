"""Changes to a config as users write them: overlay names, dotted overrides and grids."""

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

# A dotted key and its value; the key "config" stacks an overlay or a file.
Change = tuple[str, Any]


def _with_class_paths(value: Any) -> Any:
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _with_class_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_class_paths(item) for item in value]
    return value


def parse_changes(owner: str, written: object) -> list[Change]:
    """Read a name, a path, a mapping of overrides, or a list of those and of `--flag value`s."""
    written = _with_class_paths(written)
    items = iter([] if written is None else written if isinstance(written, list) else [written])
    changes: list[Change] = []
    for item in items:
        if isinstance(item, dict):
            changes += [(str(key), value) for key, value in item.items()]
        elif not isinstance(item, str):
            raise ValueError(
                f"{owner} takes config names, paths and mappings of overrides, got {item!r}."
            )
        elif "=" in item and (item.startswith("--") or not item.endswith((".yaml", ".yml"))):
            key, _, value = item.removeprefix("--").partition("=")
            changes.append((key, value))
        elif item.startswith("--"):
            following = next(items, "--")
            if str(following).startswith("--"):
                raise ValueError(f"{owner}: {item} needs a value.")
            changes.append((item.removeprefix("--"), following))
        else:
            changes.append(("config", item))
    return changes


def as_arguments(changes: Sequence[Change]) -> list[str]:
    """Return the changes as `lightning-sdr fit` takes them."""
    arguments = []
    for key, value in changes:
        try:
            text = value if isinstance(value, str) else json.dumps(value)
        except TypeError:
            raise ValueError(
                f"{key} must be a class or plain data, since each run builds its own objects, "
                f"got an instance of {type(value).__name__}."
            ) from None
        arguments += ["--config", text] if key == "config" else [f"--{key}={text}"]
    return arguments


def grid_points(owner: str, grid: object) -> list[dict[str, Any]]:
    """Return every combination of a mapping's lists, or a list of mappings as it is."""
    grid = _with_class_paths({} if grid is None else grid)
    if isinstance(grid, dict) and all(isinstance(v, list) and v for v in grid.values()):
        return [
            dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())
        ]
    if isinstance(grid, list) and grid and all(isinstance(point, dict) for point in grid):
        return grid
    raise ValueError(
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
