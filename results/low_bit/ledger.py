"""Keeps each figure as it comes, so that a study can stop, go on, or run in several processes."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from results.low_bit.study import print_row

RUNS = Path("runs", "low-bit")
Figures = dict[str, Any]


class Ledger:
    """The figures in `name`.json, beside this file. Models are kept in runs/low-bit/`name`."""

    def __init__(self, name: str) -> None:
        self.path, self.folder = Path(__file__).with_name(f"{name}.json"), RUNS / name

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
                entries = dict(sorted((self.read() | {key: figures}).items()))
                draft.write_text(json.dumps(entries, indent=1) + "\n")
                draft.replace(self.path)
        return self.read()[key]

    def best(self, arm: str, settings: Iterable[str], validate: Callable[[str], float]) -> str:
        """Return the name of the setting that has the lowest validation score."""

        def score(name: str) -> float:
            key = f"validation | {arm} | {name}"
            return self.once(key, lambda: {"score": validate(name)})["score"]

        return min(settings, key=score)

    def test(self, arm: str, seed: int, measure: Callable[[], Figures]) -> Figures:
        return self.once(f"test | {arm} | seed {seed}", measure)

    def print_table(self, *columns: str) -> None:
        arms: dict[str, list[Figures]] = {}
        for key, figures in self.read().items():
            split, arm, _ = key.split(" | ")
            if split == "test":
                arms.setdefault(arm, []).append(figures)
        print_row(["Arm", "Seeds", *columns])
        for arm, seeds in arms.items():
            cells = (_spread([seed[name] for seed in seeds if name in seed]) for name in columns)
            print_row([arm, str(len(seeds)), *cells])


def _spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return "".join(f"{value:.2f}" for value in values)
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=1):.2f}"


def megabytes(*files: Path) -> float:
    return sum(file.stat().st_size for file in files) / 1e6
