"""A model's ONNX files, ours and the runtime's own, each scored and timed in the runtime."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from benchmarks.bench_onnx import Inputs, Session, timed
from results.low_bit.ledger import SEEDS, Figures, Ledger, megabytes

ROUNDS = 45


def our_row(bits: int, trained: bool) -> str:
    return f"{bits} bits, {'trained with `Rounding`' if trained else 'rounded afterwards'}"


class OnnxStudy(ABC):
    """The rivals' files, and ours that are rounded afterwards, all come from one plain model."""

    ledger: Ledger
    rivals: tuple[str, ...]
    widths: tuple[int, ...]

    @abstractmethod
    def write_rivals(self, files: Mapping[str, Path], seed: int) -> None: ...

    @abstractmethod
    def write_ours(self, file: Path, bits: int, trained: bool, seed: int) -> None: ...

    @abstractmethod
    def test_batches(self) -> Iterable[tuple[Inputs, Tensor]]: ...

    @abstractmethod
    def timed_inputs(self, batch: int) -> Inputs: ...

    def ours(self) -> dict[str, tuple[int, bool]]:
        pairs = [(bits, trained) for bits in self.widths for trained in (False, True)]
        return {our_row(*pair): pair for pair in pairs}

    def rows(self) -> list[str]:
        return [*self.rivals, *self.ours()]

    def file(self, row: str, seed: int) -> Path:
        files = {
            row: self.ledger.place(row.replace("`", ""), f"{seed}.onnx") for row in self.rows()
        }
        if not files[row].exists():
            if row in self.rivals:
                self.write_rivals(files, seed)
            else:
                self.write_ours(files[row], *self.ours()[row], seed)
        return files[row]

    def figures(self, row: str, seed: int) -> Figures:
        session = Session(file := self.file(row, seed))
        right = [session(x).argmax(1) == labels.numpy() for x, labels in self.test_batches()]
        return {"accuracy": 100 * np.concatenate(right).mean(), "megabytes": megabytes(file)}

    def test(self, seed: int) -> None:
        for row in self.rows():
            self.ledger.test(row, seed, partial(self.figures, row, seed))

    def milliseconds(self, batch: int) -> dict[str, list[float]]:
        """Return each round's time for each of the first seed's files."""

        def measure() -> Figures:
            files = {row: self.file(row, SEEDS[0]) for row in self.rows()}
            times = timed(files, self.timed_inputs(batch), ROUNDS)
            return {row: [round(1000 * one, 3) for one in own] for row, own in times.items()}

        return self.ledger.once(f"time | all files | batch {batch}", measure)
