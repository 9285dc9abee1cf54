"""What differs between the releases of torch and Lightning that this package accepts."""

from importlib.metadata import version

from packaging.version import Version


def is_older(package: str, release: str) -> bool:
    """Whether the installed `package` precedes `release`. A nightly counts as its release."""
    return Version(version(package)).release < Version(release).release


def require(package: str, release: str, feature: str, error: type[Exception] = ImportError) -> None:
    if is_older(package, release):
        raise error(f"{feature} needs {package} {release} or newer, got {version(package)}.")
