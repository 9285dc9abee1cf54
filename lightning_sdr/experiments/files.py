"""Versioned JSON files, written whole or not at all."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_sdr.recipes.checkpoints import replacing

Json = dict[str, Any]


def plain(value: Any, digits: int = 17) -> Any:
    """Round the floats within `value`. JSON has no NaN or infinity: they become None."""
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: plain(item, digits) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, digits) for item in value]
    return value


def _lines(value: Any, depth: int) -> str:
    # One line an entry near the top keeps a committed file both small and readable in a diff.
    if depth and value and isinstance(value, dict):
        entries = (f"{json.dumps(key)}:{_lines(item, depth - 1)}" for key, item in value.items())
        return "{\n" + ",\n".join(entries) + "\n}"
    if depth and value and isinstance(value, list) and isinstance(value[0], dict):
        return "[\n" + ",\n".join(_lines(item, 0) for item in value) + "\n]"
    return json.dumps(value, separators=(",", ":"))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as stream:
        stream.write(text.encode())


def write_json(path: Path, content: Json) -> None:
    write_text(path, _lines(plain(content), 2) + "\n")


def read_json(path: Path, kind: str, version: int) -> Json:
    """Read a file whose "format" is `kind`, and refuse one newer than `version`."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a JSON file: {error}.") from None
    if not isinstance(content, dict) or content.get("format") != kind:
        raise ValueError(f"{path} is not a {kind} file.")
    if content.get("version") not in range(1, version + 1):
        raise ValueError(
            f"{path} has format version {content.get('version')!r} and this release reads up to "
            f"{version}; upgrade lightning-sdr."
        )
    return content
