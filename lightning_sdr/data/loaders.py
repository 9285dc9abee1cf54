"""Which examples each process gets in each batch, for any kind of data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from torch import Tensor
from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed
from lightning_sdr.callbacks.internals import (
    batches_done,
    batches_done_in_epoch,
    count_saved_batch,
    is_overfitting,
    is_resuming,
)
from lightning_sdr.data.progress import SavedSeed


class ResumableDataModule(LightningDataModule, ABC):
    """Three splits and their loaders. Subclasses call `super().setup`, and then fill `_splits`."""

    batch_size: int
    _splits: dict[str, Any]

    def __init__(self) -> None:
        super().__init__()
        self.saved_seed = SavedSeed()

    @override
    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.saved_seed.start_run(self.trainer)

    @override
    def state_dict(self) -> dict[str, Any]:
        return self.saved_seed.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.saved_seed.load_state_dict(state_dict)
        if self.trainer is not None:
            count_saved_batch(self.trainer)

    @abstractmethod
    def _load(
        self, split: str, batches: Sequence[Tensor], seed: int | None = None
    ) -> Iterable[Any]:
        """Turn indices into batches. A seed is given in training only, for the augmentation."""

    def _skip_empty_validation(self, stage: str) -> None:
        if len(self._splits["val"]) > 0:
            return
        if stage == "validate":
            raise RefusalError("There is nothing to validate on, as val_fraction is 0.")
        if stage == "fit" and self.trainer is not None:
            # Lightning warns of an empty loader, and of a missing one.
            self.trainer.limit_val_batches = 0

    def _size(self, split: str) -> int:
        if not self._splits:
            raise RuntimeError("Call setup('fit') before asking for a loader.")
        return len(self._splits[split])

    @override
    def train_dataloader(self) -> "TrainingLoader":
        return TrainingLoader(self, "train")

    @override
    def val_dataloader(self) -> "EvaluationLoader":
        return EvaluationLoader(self, "val")

    @override
    def test_dataloader(self) -> "EvaluationLoader":
        return EvaluationLoader(self, "test")

    @override
    def predict_dataloader(self) -> "EvaluationLoader":
        return EvaluationLoader(self, "test")


class _ShardedLoader:
    """No `DataLoader`, so Lightning leaves the sharing out between processes to us."""

    def __init__(self, data: ResumableDataModule, split: str) -> None:
        self._data = data
        self._size = data._size(split)
        self._batch_size = data.batch_size
        self._load = partial(data._load, split)

    def _rank_and_processes(self) -> tuple[int, int]:
        trainer = self._data.trainer
        if trainer is not None and (options := trainer.distributed_sampler_kwargs):
            return options["rank"], options["num_replicas"]
        if trainer is None and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 1

    def __len__(self) -> int:
        return math.ceil(self._size / (self._batch_size * self._rank_and_processes()[1]))


class TrainingLoader(_ShardedLoader):
    """Shuffled batches whose order and position follow from the seed and the Trainer's counters."""

    _resuming = False
    _passes_without_trainer = 0

    def __iter__(self) -> Iterator[Any]:
        # A generator, as Lightning calls `iter` before it has restored its counters.
        epoch_start, skipped = self._position()
        seed = derive_seed(self._data.saved_seed.value, "epoch", epoch_start)
        order = torch.randperm(self._size, generator=torch.Generator().manual_seed(seed))
        rank, processes = self._rank_and_processes()
        # All processes must take equal steps, so the first few examples may come twice.
        places = torch.arange(rank, math.ceil(self._size / processes) * processes, processes)
        batches = order[places % self._size].split(self._batch_size)
        yield from self._load(batches[skipped:], derive_seed(seed, "load"))

    def _position(self) -> tuple[int, int]:
        """Return how many batches came before this epoch, and how many of its own are done."""
        trainer = self._fitting_trainer()
        if trainer is None:
            self._passes_without_trainer += 1
            return (self._passes_without_trainer - 1) * len(self), 0
        done = batches_done_in_epoch(trainer)
        skipped, self._resuming = (done if self._resuming else 0), False
        if is_overfitting(trainer):
            return 0, skipped
        return batches_done(trainer) - done, skipped

    def _fitting_trainer(self) -> Trainer | None:
        trainer = self._data.trainer
        if trainer is None or trainer.state.status != TrainerStatus.RUNNING:
            return None
        return trainer if trainer.state.fn == TrainerFn.FITTING else None

    @property
    def sampler(self) -> "TrainingLoader":
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Note that the next pass is the Trainer's. Others, such as a callback's, are whole."""
        trainer = self._fitting_trainer()
        self._resuming = trainer is not None and is_resuming(trainer)

    def state_dict(self) -> dict[str, Any]:
        """Return nothing: having this method tells Lightning that the loader resumes."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load nothing: the position is in the Trainer's counters."""


class EvaluationLoader(_ShardedLoader):
    """Every example exactly once, in order, with as many batches on each process."""

    def __iter__(self) -> Iterator[Any]:
        rank, processes = self._rank_and_processes()
        share = torch.arange(self._size).tensor_split(processes)[rank]
        batches = list(share.split(self._batch_size))
        if len(batches) < len(self):
            # A process that ran out of batches first would leave the others waiting for it.
            batches[-1:] = batches[-1].tensor_split(2)
        yield from self._load(batches[: len(self)])
