"""The validation split, the training subset and its wrong labels, all fixed by one seed."""

import torch
from torch import Tensor

from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed


def _generator(seed: int, purpose: str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, purpose))


def split_indices(
    size: int, val_fraction: float, train_size: int | None, seed: int
) -> tuple[Tensor, Tensor]:
    """Return the training and validation indices. A smaller `train_size` is part of a larger."""
    held_out = max(1, round(size * val_fraction)) if val_fraction else 0
    left = size - held_out
    if left < 1:
        raise RefusalError(
            f"val_fraction {val_fraction} leaves none of {size} examples to train on."
        )
    if train_size is not None and train_size > left:
        raise RefusalError(
            f"train_size must be at most {left}, the training examples that validation leaves, "
            f"got {train_size}."
        )
    order = torch.randperm(size, generator=_generator(seed, "split"))
    return order[held_out:][:train_size].sort().values, order[:held_out].sort().values


def with_wrong_labels(labels: Tensor, share: float, num_classes: int, seed: int) -> Tensor:
    """Return `labels` with that share of them moved to another class, each as likely."""
    generator = _generator(seed, "label noise")
    wrong = torch.randperm(len(labels), generator=generator)[: round(share * len(labels))]
    shifts = torch.randint(1, num_classes, wrong.shape, generator=generator)
    return labels.index_put((wrong,), (labels[wrong] + shifts) % num_classes)
