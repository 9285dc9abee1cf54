"""Finding and reading config files, packaged or a user's own."""

import io
from functools import cache
from pathlib import Path
from typing import IO, Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_sdr.recipes.errors import ConfigError

Config = dict[str, Any]

FORMAT_VERSION = 1

_PACKAGE = Path(__file__).parents[1]
# The wheel holds the configs inside the package; a checkout holds them beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@cache
def packaged_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"), key=lambda path: path.stem)}


def recipe_names() -> list[str]:
    return [name for name in packaged_paths() if name not in overlay_names()]


@cache
def overlay_names() -> list[str]:
    """Return the packaged configs that name no model."""
    return [name for name, path in packaged_paths().items() if not model_class(read_config(path))]


def summary(name: str) -> str:
    """Return the comment on a packaged config's first line."""
    return packaged_paths()[name].read_text(encoding="utf-8").splitlines()[0].lstrip("# ")


def model_class(config: Config) -> str | None:
    model = config.get("model")
    return model.get("class_path") if isinstance(model, dict) else model


def read_config(path: Path) -> Config:
    """Return a YAML file's mapping, with its interpolations still unresolved."""
    try:
        with path.open("rb") as stream:
            return _load(stream, str(path))
    except OSError as error:
        reason = error.strerror or "it must hold `key: value` lines"
        raise ConfigError(f"Cannot read the config {path}: {reason}.") from None


def parse_config(text: str) -> Config:
    return _load(io.StringIO(text), text)


def _load(stream: IO[Any], source: str) -> Config:
    try:
        config = OmegaConf.to_container(OmegaConf.load(stream))
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{source} is not valid YAML{line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise ConfigError(f"{source} is not UTF-8 text; save it as UTF-8.") from None
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"{source} has a bad value at {error.full_key}: {reason}.") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{source} must hold `key: value` lines, not a list.")
    version = config.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ConfigError(
            f"{source} has format_version {version!r}, but this release reads only "
            f"{FORMAT_VERSION}; upgrade lightning-sdr."
        )
    return cast(Config, config)


def dump_config(config: Config) -> str:
    return OmegaConf.to_yaml(config)
