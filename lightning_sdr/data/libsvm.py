"""Two-class LIBSVM files, the user's or the dropout paper's, as batches of sparse rows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.data.libsvm_files import SparseExamples, download_bz2, read_libsvm
from lightning_sdr.data.limits import MAX_BATCH_SIZE
from lightning_sdr.data.loaders import ResumableDataModule
from lightning_sdr.data.splits import split_indices

_SITE = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary"
_FILES = {
    "real-sim": ["real-sim.bz2"],
    "news20": ["news20.binary.bz2"],
    "rcv1": ["rcv1_train.binary.bz2", "rcv1_test.binary.bz2"],
}


class LibSVMDataModule(ResumableDataModule):
    """Batches of a float32 COO matrix and its labels: 1 for the larger label value, else 0.

    The files are held in memory. The training file sets the width, and whether indices start at 0
    or 1. A malformed line is an error that names it.

    Args:
        dataset: One of LIBSVM's sets, downloaded to `root` unless it is there.
        train_file: Your own file instead: plain, `.gz` or `.bz2`.
        test_file: Its test file. Features that the training file lacks are ignored.
        batch_size: Rows in a batch.
        val_fraction: The share of the training rows kept for validation; 0 turns it off.
        test_fraction: The share of the rows set aside to test, if there is no test file.
        split_seed: Fixes both splits.
        max_features: The highest feature index accepted, as each costs a model 20 bytes.

    Attributes:
        num_features: The training file's width; `None` before `setup`.
        label_values: The file's values for labels 0 and 1; `None` before `setup`.
    """

    def __init__(
        self,
        *,
        dataset: Literal["real-sim", "news20", "rcv1"] | None = None,
        root: str = "data",
        train_file: str | None = None,
        test_file: str | None = None,
        batch_size: int = 1000,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        split_seed: int = 0,
        max_features: int = 30_000_000,
    ) -> None:
        super().__init__()
        check_choice("dataset", dataset, (*_FILES, None))
        if dataset and (train_file or test_file):
            raise RefusalError(
                f"dataset {dataset!r} has its own files; give it or files, not both."
            )
        if dataset:
            self._paths = [Path(root, name).expanduser() for name in _FILES[dataset]]
        elif train_file:
            self._paths = [Path(file).expanduser() for file in (train_file, test_file) if file]
        else:
            raise RefusalError(f"Give a train_file, or a dataset out of {', '.join(_FILES)}.")
        self.dataset = dataset
        self.batch_size = check_integer("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        self.val_fraction = check_number("val_fraction", val_fraction, 0, 1)
        self.test_fraction = check_number("test_fraction", test_fraction, 0, 1, open_low=True)
        self.split_seed = check_integer("split_seed", split_seed, 0)
        self.max_features = check_integer("max_features", max_features, 1)
        self.num_features: int | None = None
        self.label_values: list[float] | None = None
        self._splits: dict[str, SparseExamples] = {}

    @override
    def prepare_data(self) -> None:
        for path in self._paths:
            if self.dataset and not path.exists():
                download_bz2(f"{_SITE}/{path.name}", path)

    @override
    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._splits = self._splits or self._split(*self._read())
        self._skip_empty_validation(stage)

    def _read(self) -> list[SparseExamples]:
        """Return each file's examples, with the training file's columns and labels."""
        files = [read_libsvm(path, self.max_features) for path in self._paths]
        train, values = files[0].features, np.unique(files[0].labels)
        if len(values) != 2:
            raise RefusalError(
                f"{self._paths[0]} must have two label values, got {len(values)}: {_few(values)}."
            )
        if len(strangers := np.setdiff1d(files[-1].labels, values)):
            raise RefusalError(
                f"{self._paths[-1]} has the labels {_few(strangers)}, but the training file's are "
                f"{_few(values)}."
            )
        if not train.data.any():
            raise RefusalError(f"{self._paths[0]} has labels, but no feature other than 0.")
        # Most files count from 1, which leaves column 0 empty.
        first, end = min(1, int(train.indices.min())), train.shape[1]
        self.num_features, self.label_values = end - first, values.tolist()
        aligned = []
        for file in files:
            features = file.features[:, first:end]
            features.resize(len(file), self.num_features)
            aligned.append(SparseExamples(features, file.labels == values[1]))
        return aligned

    def _split(
        self, train: SparseExamples, test: SparseExamples | None = None
    ) -> dict[str, SparseExamples]:
        if test is None:
            if round(len(train) * self.test_fraction) == len(train):
                raise RefusalError(
                    f"test_fraction {self.test_fraction} leaves nothing to train on."
                )
            kept, held_out = split_indices(len(train), self.test_fraction, None, self.split_seed)
            train, test = train.take(kept), train.take(held_out)
        kept, held_out = split_indices(len(train), self.val_fraction, None, self.split_seed)
        return {"train": train.take(kept), "val": train.take(held_out), "test": test}

    @override
    def _load(
        self, split: str, batches: Sequence[Tensor], seed: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for indices in batches:
            batch = self._splits[split].take(indices)
            coo = batch.features.tocoo()
            rows = torch.sparse_coo_tensor(
                torch.from_numpy(np.stack([coo.row, coo.col], dtype=np.int64)),
                torch.from_numpy(coo.data),
                coo.shape,
                is_coalesced=True,
                check_invariants=False,
            )
            yield rows, torch.from_numpy(batch.labels).long()


def _few(values: Sequence[float] | np.ndarray) -> str:
    return ", ".join(f"{value:g}" for value in values[:5]) + (", ..." if len(values) > 5 else "")
