"""Reading and writing config files."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import lightning_sdr
from lightning_sdr._checks import check_version
from lightning_sdr._errors import RefusalError
from lightning_sdr.recipes.packaged import packaged_paths as packaged_paths
from lightning_sdr.recipes.yaml_limits import check_size

Config = dict[str, Any]

FORMAT_VERSION = 2
_MAX_MIB = 1


def model_class(config: Config) -> str | None:
    model = config.get("model")
    return model.get("class_path") if isinstance(model, dict) else model


def class_specs(value: Any) -> Iterator[Config]:
    """Yield each mapping within `value` that has a `class_path`."""
    if isinstance(value, dict) and "class_path" in value:
        yield value
    if isinstance(value, dict | list):
        for inner in list(value.values() if isinstance(value, dict) else value):
            yield from class_specs(inner)


def read_config(path: Path) -> Config:
    """Return a YAML file's mapping, with its interpolations still unresolved."""
    try:
        with path.open("rb") as stream:
            # A pipe, such as the shell's <(...), can be read only once.
            content = stream.read(_MAX_MIB * 2**20 + 1)
        if len(content) > _MAX_MIB * 2**20:
            raise RefusalError(f"The config {path} is larger than the limit of {_MAX_MIB} MiB.")
        return _load(io.BytesIO(content), str(path))
    except OSError as error:
        reason = error.strerror or "it must hold `key: value` lines"
        raise RefusalError(f"Cannot read the config {path}: {reason}.") from None


def parse_config(text: str) -> Config:
    return _load(io.StringIO(text), text if len(text) < 200 else f"{text:.60}...")


def _load(stream: IO[Any], source: str) -> Config:
    try:
        check_size(stream, source)
        stream.seek(0)
        config = OmegaConf.to_container(OmegaConf.load(stream))
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RefusalError(f"{source} is not valid YAML{line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise RefusalError(f"{source} is not UTF-8 text; save it as UTF-8.") from None
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise RefusalError(f"{source} has a bad value at {error.full_key}: {reason}.") from None
    except RecursionError:
        raise RefusalError(f"{source} has too deep a nesting of interpolations.") from None
    if not isinstance(config, dict):
        raise RefusalError(f"{source} must hold `key: value` lines, not a list.")
    if check_version(source, config.pop("format_version", FORMAT_VERSION), FORMAT_VERSION) == 1:
        _upgrade_from_1(cast(Config, config))
    return cast(Config, config)


def _upgrade_from_1(config: Config) -> None:
    """Version 1 could name a class by a module that has since moved."""
    for spec in class_specs(config):
        path = str(spec["class_path"])
        name = path.rpartition(".")[2]
        if path.startswith("lightning_sdr.") and name in dir(lightning_sdr):
            spec["class_path"] = f"lightning_sdr.{name}"


def dump_config(config: Config) -> str:
    return OmegaConf.to_yaml(config)
