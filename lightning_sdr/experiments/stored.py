"""Records as versioned JSON files, written whole or not at all."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from lightning_sdr._checks import check_version
from lightning_sdr._errors import RefusalError
from lightning_sdr._output import write_text

Json = dict[str, Any]
_Record = TypeVar("_Record")


def rounded(value: Any, digits: int = 17) -> Any:
    """Round the floats within `value`. JSON has no NaN or infinity: they become None."""
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: rounded(item, digits) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(item, digits) for item in value]
    return value


def _lines(value: Any, depth: int) -> str:
    # One line an entry near the top keeps a committed file both small and readable in a diff.
    if depth and value and isinstance(value, dict):
        entries = (f"{json.dumps(key)}:{_lines(item, depth - 1)}" for key, item in value.items())
        return "{\n" + ",\n".join(entries) + "\n}"
    if depth and value and isinstance(value, list) and isinstance(value[0], dict):
        return "[\n" + ",\n".join(_lines(item, 0) for item in value) + "\n]"
    return msgspec.json.encode(value).decode()


@dataclass(frozen=True)
class Format(Generic[_Record]):
    """One kind of file. `migrations[n]` turns a record of version n into one of version n + 1."""

    name: str
    version: int
    record: type[_Record]
    remedy: str
    migrations: Mapping[int, Callable[[_Record], _Record]] = field(default_factory=dict)

    def contents(self, record: _Record) -> Json:
        fields: Json = msgspec.json.decode(msgspec.json.encode(record))
        return {"format": self.name, "version": self.version} | fields

    def text(self, record: _Record) -> str:
        return _lines(self.contents(record), 2) + "\n"

    def write(self, path: Path, record: _Record) -> None:
        write_text(path, self.text(record), replace=True)

    def read(self, path: Path) -> _Record:
        try:
            contents = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise RefusalError(f"{path} is not a JSON file ({error}); {self.remedy}.") from None
        if not isinstance(contents, dict) or contents.get("format") != self.name:
            raise RefusalError(f"{path} is not a {self.name} file.")
        version = check_version(str(path), contents.get("version"), self.version)
        try:
            record = msgspec.convert(contents, self.record)
        except msgspec.ValidationError as error:
            raise RefusalError(f"{path} is damaged: {error}; {self.remedy}.") from None
        for older in range(version, self.version):
            if older in self.migrations:
                record = self.migrations[older](record)
        return record
