"""Refuses YAML that would exhaust the stack or the memory, before anything is built from it."""

from typing import IO, Any

import yaml

from lightning_sdr._errors import RefusalError

MAX_NESTING = 32
MAX_VALUES = 10_000


def check_size(stream: IO[Any] | str, source: str) -> None:
    """Count values and levels as they will be once each alias is expanded."""
    anchors: dict[str | None, tuple[int, int]] = {}
    # For each collection still open: its anchor, the values before it, and its deepest level.
    opened: list[tuple[str | None, int, int]] = []
    values = 0
    for event in yaml.parse(stream, yaml.SafeLoader):
        size, deepest = 0, len(opened)
        if isinstance(event, yaml.CollectionStartEvent):
            size, deepest = 1, deepest + 1
            opened.append((event.anchor, values, deepest))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, deepest = opened.pop()
            anchors[anchor] = values - before, deepest - len(opened)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in opened):
                raise RefusalError(f"{source} has an alias inside its own anchor, {event.anchor}.")
            size, levels = anchors.get(event.anchor, (1, 0))
            deepest += levels
        elif isinstance(event, yaml.ScalarEvent):
            size = 1
        values += size
        if opened:
            opened[-1] = (*opened[-1][:2], max(opened[-1][2], deepest))
        if deepest > MAX_NESTING:
            raise RefusalError(f"{source} has nesting beyond the limit of {MAX_NESTING} levels.")
        if values > MAX_VALUES:
            raise RefusalError(f"{source} expands beyond the limit of {MAX_VALUES:,} values.")


def check_flag_size(flag: str, value: str | None) -> None:
    if flag.count(".") > MAX_NESTING:
        raise RefusalError(f"{flag:.40}... has nesting beyond the limit of {MAX_NESTING} levels.")
    try:
        check_size(value or "", flag)
    except yaml.YAMLError:
        return  # It is plain text, such as a path.
