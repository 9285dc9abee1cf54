"""Keeps each figure as it comes, so that a study can stop, go on, or run in several processes."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from scipy import stats

SEEDS = (1, 2, 3)
Figures = dict[str, Any]


class Ledger:
    """The figures in `name`.json, beside this file. Models are kept in runs/low-bit/`name`."""

    def __init__(self, name: str) -> None:
        self.path = Path(__file__).with_name(f"{name}.json")
        self.folder = Path("runs", "low-bit", name)

    def read(self) -> dict[str, Figures]:
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def place(self, *words: object) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / "-".join(map(str, words)).replace(" ", "-").replace(",", "")

    def once(self, key: str, measure: Callable[[], Figures]) -> Figures:
        if key not in self.read():
            began = time.process_time()
            figures = measure() | {"cpu_seconds": round(time.process_time() - began)}
            with FileLock(self.place("lock")):
                draft = self.path.with_suffix(".draft")
                entries = sorted((self.read() | {key: figures}).items())
                lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries)
                draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
                draft.replace(self.path)
        return self.read()[key]

    def best(self, arm: str, settings: Iterable[str], validate: Callable[[str], float]) -> str:
        """Return the name of the setting that has the lowest validation score."""

        def score(name: str) -> float:
            key = f"validation | {arm} | {name}"
            found = self.once(key, lambda: {"score": validate(name)})["score"]
            return np.nan_to_num(found, nan=np.inf)

        return min(settings, key=score)

    def test(self, arm: str, seed: int, measure: Callable[[], Figures]) -> Figures:
        return self.once(f"test | {arm} | seed {seed}", measure)

    def tested(self) -> dict[str, list[Figures]]:
        """Return each arm's test figures, in the order of the seeds."""
        arms: dict[str, list[Figures]] = {}
        for key, figures in self.read().items():
            split, arm, _ = key.split(" | ")
            if split == "test":
                arms.setdefault(arm, []).append(figures)
        return arms

    def column(self, arm: str, name: str) -> list[float]:
        return [figures[name] for figures in self.tested()[arm] if name in figures]

    def difference(self, name: str, arm: str, other: str) -> str:
        """Format the mean of `arm` minus `other`, and its paired 95% t interval."""
        gaps = np.subtract(self.column(arm, name), self.column(other, name))
        mean, half = gaps.mean(), stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
        return f"{mean:+.2f} [{mean - half:+.2f}, {mean + half:+.2f}]"

    def print_table(self, *columns: str, digits: int = 2) -> None:
        print_row("Arm", "Seeds", *columns)
        for arm, seeds in self.tested().items():
            print_row(arm, len(seeds), *(spread(self.column(arm, c), digits) for c in columns))


def spread(values: Sequence[float], digits: int) -> str:
    if len(values) < 2:
        return "".join(f"{value:.{digits}f}" for value in values)
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |")


def megabytes(*files: Path) -> float:
    return sum(file.stat().st_size for file in files) / 1e6
