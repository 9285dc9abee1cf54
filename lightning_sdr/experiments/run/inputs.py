"""The files that a run's result depends on, and whether they still are as it found them.

Python's audit events tell which files the run and its forked workers open, and which folders they
list. They miss native readers, so the paths that its config and code name count too.
"""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_sdr.experiments.run_spec import digest

_LARGEST_HASHED = 2**26
_MOST_FILES_APART = 20  # More in one folder are known by the folder.
_MOST_ENTRIES_WALKED = 200_000  # A name may be that of a whole shared disk.
_CODE = (".py", ".pyc", ".so", "__pycache__")
_LIBRARY_PARTS = (
    "site-packages",
    "dist-packages",
    ".dist-info",
    "torchinductor_",
    ".triton",
    "pymp-",
)
_SYSTEM = ("/proc/", "/sys/", os.devnull, f"{Path(os.__file__).parent}{os.sep}")
_OUR_FOLDERS = ("runs", "slurm")
_watching: list["Inputs"] = []
# The user's code may keep what it read for this process's next runs, which then open nothing.
_read_earlier: dict[tuple[Path | str, ...], set[str]] = {}


def _times(status: os.stat_result) -> list[int]:
    # A copy can keep a file's time of modification, but not its time of change.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@contextmanager
def _unwatched() -> Iterator[None]:
    paused, _watching[:] = list(_watching), []
    try:
        yield
    finally:
        _watching.extend(paused)


@_unwatched()
def stamp(name: str) -> str:
    """Digest a small file's bytes, a large one's size and times, or those of a folder's files."""
    path = Path(name)
    with suppress(OSError):
        if path.is_dir():
            with os.scandir(path) as entries:
                shown = [e for e in entries if e.name[0] != "." and not e.name.endswith(_CODE)]
            return digest({e.name: e.is_file() and _times(e.stat()) for e in shown})
        if path.is_file() and path.stat().st_size <= _LARGEST_HASHED:
            return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        if path.is_file():
            return digest(_times(path.stat()))
    return "missing"


def changed(stamps: Mapping[str, str], now: Callable[[str], str] = stamp) -> str | None:
    """Name a file or folder that no longer has its stamp."""
    return next((name for name, then in stamps.items() if now(name) != then), None)


def _with_subfolders(name: str) -> Iterator[str]:
    yield name
    left = _MOST_ENTRIES_WALKED
    for folder, folders, files in os.walk(name, followlinks=True):
        yield folder
        left -= 1 + len(files)
        folders[:] = [one for one in sorted(folders) if left > 0 and not one.startswith(".")]


def _is_searched_for_modules(folder: Path) -> bool:
    return str(folder) in sys.path_importer_cache or any(
        folder == Path(p).absolute() for p in sys.path
    )


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watching or event not in ("open", "os.scandir", "os.listdir"):
        return
    if isinstance(path := arguments[0] or ".", int):
        return
    name = os.path.normpath(os.fsdecode(path))
    if event == "os.listdir" and _is_searched_for_modules(Path(name).absolute()):
        return
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)
    for inputs in _watching:
        inputs.meet(name, bool(writes))


@cache
def _listen() -> None:
    sys.addaudithook(_on_event)  # Once, since a hook cannot be removed.


class Inputs(Callback):
    """Stamps each file soon after its first use. What the run writes while it trains is none."""

    def __init__(self, named: list[str], output: Path, scratch: Path) -> None:
        self._ignored = (*_SYSTEM, *(f"{output.resolve() / own}{os.sep}" for own in _OUR_FOLDERS))
        self._named = named
        self._stamps: dict[str, str] = {}
        self._read: set[str] = set()
        self._earlier = _read_earlier.setdefault((output.resolve(), *named), set())
        self._new = sorted(self._earlier)
        self._process, self._from_workers = os.getpid(), scratch.absolute() / "read"
        self._written: set[Path] = set()
        self._training = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        _listen()
        _watching.append(self)
        try:
            yield
            self._earlier.update(self.stamps())
        finally:
            _watching.remove(self)

    def meet(self, name: str, writes: bool) -> None:
        if writes and self._training:
            self._written.add(Path(name).absolute())
        elif not writes and name not in self._read:
            self._read.add(name)
            self._new.append(name)
            if os.getpid() != self._process:
                with _unwatched(), suppress(OSError), self._from_workers.open("ab") as names:
                    names.write(os.fsencode(name) + b"\0")

    def _counts(self, name: str) -> bool:
        whole = os.path.realpath(name) + os.sep
        foreign = whole.startswith(self._ignored) or any(part in whole for part in _LIBRARY_PARTS)
        return not (foreign or name.endswith(_CODE))

    @_unwatched()
    def stamps(self) -> dict[str, str]:
        new, self._new = self._new, []
        with suppress(FileNotFoundError):
            theirs = set(os.fsdecode(self._from_workers.read_bytes()).split("\0")[:-1]) - self._read
            new += sorted(theirs)
            self._read |= theirs
        parents = {name: str(Path(name).parent) for name in new if self._counts(name)}
        sizes = Counter(parents.values())
        for name, parent in parents.items():
            by_folder = parent in self._read or sizes[parent] > _MOST_FILES_APART
            if by_folder and Path(name).is_file():
                self._read.add(name := parent)
            self._stamps[name] = self._stamps.get(name) or stamp(name)
        # A folder that the run writes to, and does not read, is where its samples or logs go.
        outputs = {path.parent for path in self._written} - {Path(n).absolute() for n in self._read}
        outputs |= self._written
        return {n: one for n, one in self._stamps.items() if Path(n).absolute() not in outputs}

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not sooner, since downloads and caches are made before.
        with _unwatched():
            self._new += [one for name in self._named for one in _with_subfolders(name)]
        self.stamps()
        self._training = True

    @override
    def state_dict(self) -> dict[str, Any]:
        return self.stamps()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stamps |= state_dict
