"""Names of parameters and modules as users write them, and globs on those names."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from lightning_sdr._errors import RefusalError

# torch.compile and activation checkpointing put these into names.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}
_MOST_NAMES_SHOWN = 6


def some_names(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:_MOST_NAMES_SHOWN])
    hidden = len(names) - _MOST_NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def plain_name(name: str) -> str:
    """Return `name` without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def as_globs(argument: str, globs: str | Sequence[str] | None) -> list[str] | None:
    """Return a list of globs; a lone string is one glob."""
    if globs is None:
        return None
    if isinstance(globs, str):
        return [globs]
    if isinstance(globs, Sequence) and all(isinstance(glob, str) for glob in globs):
        return list(globs)
    raise RefusalError(f"{argument} must be a glob or a list of globs, got {globs!r}.")


def matching(
    argument: str, globs: Sequence[str], names: Collection[str], kind: str, *, required: bool = True
) -> set[str]:
    """Return the `names` that match a glob. If `required`, each glob must match some `kind`."""
    found: set[str] = set()
    for glob in globs:
        hits = {name for name in names if fnmatchcase(name, glob)}
        if required and not hits:
            nearest = ", ".join(map(repr, get_close_matches(glob, names, cutoff=0)))
            hint = f"the nearest names are {nearest}" if names else "the model has none"
            raise RefusalError(f"{argument} glob {glob!r} matches no {kind}; {hint}.")
        found |= hits
    return found


def is_a(instance: object, class_name: str) -> bool:
    """Test by name: the class may be in a package that is absent, or exist in two."""
    return any(cls.__name__ == class_name for cls in type(instance).__mro__)
