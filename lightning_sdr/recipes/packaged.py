"""The configs that come with the package. Listing them imports nothing slow."""

from functools import cache
from pathlib import Path

# The one overlay that names a model, and so also works with no recipe before it.
PRETRAINED = "pretrained"

_PACKAGE = Path(__file__).parents[1]
# The wheel holds the configs inside the package; a checkout holds them beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@cache
def packaged_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"), key=lambda path: path.stem)}


def _lines(name: str) -> list[str]:
    return packaged_paths()[name].read_text(encoding="utf-8").splitlines()


@cache
def recipe_names() -> list[str]:
    """Return the packaged configs that say which overlays they take."""
    return [name for name in packaged_paths() if "overlays:" in _lines(name) and name != PRETRAINED]


def overlay_names() -> list[str]:
    return [name for name in packaged_paths() if name not in recipe_names()]


def summary(name: str) -> str:
    """Return the comment on a packaged config's first line."""
    return _lines(name)[0].lstrip("# ")
