"""Masks for the non-zeros of sparse rows, at a cost that follows neither the width nor k."""

import torch
from torch import Tensor

from lightning_sdr._errors import RefusalError


def _check_matrix(x: Tensor) -> None:
    if x.layout not in (torch.sparse_coo, torch.sparse_csr) or x.dim() != 2 or x.dense_dim():
        raise RefusalError(
            "A sparse input must be a COO or CSR matrix with two sparse dimensions, "
            f"got {x.layout} of shape {tuple(x.shape)}."
        )


def as_coo(x: Tensor) -> Tensor:
    """Return a sparse matrix as COO, with its rows in order and no entry twice."""
    _check_matrix(x)
    coo: Tensor = x.to_sparse_coo().coalesce()
    return coo


def drawing_device(x: Tensor) -> torch.device:
    """Return where the masks for `x` are drawn. MPS has neither float64 nor binomial draws."""
    return torch.device("cpu") if x.device.type == "mps" else x.device


def sparse_counts(rows: Tensor, probabilities: Tensor, k: int) -> Tensor:
    """Draw how many of each row's k multinomial trials fall on each of its non-zeros.

    Args:
        rows: The row of each non-zero, in ascending order.
        probabilities: The probability of each non-zero's feature.
        k: The number of trials in a row, those on absent features included.
    """
    # Each row is a binary tree, and a node is stored at its first leaf. Masses are summed
    # upwards; then each node's trials are split between its halves by one binomial draw.
    lengths = rows.unique_consecutive(return_counts=True)[1]
    firsts = lengths.cumsum(0) - lengths
    nodes = torch.arange(len(rows), device=rows.device)
    positions = nodes - firsts.repeat_interleave(lengths)
    mass = probabilities.to(torch.float64, copy=True)
    splits = []
    width = 1
    while len(nodes) > len(firsts):
        is_right = (positions & width).bool()
        right, others = nodes[is_right], (~is_right).nonzero().flatten()
        nodes, positions = nodes[others], positions[others]
        left = right - width
        both = mass[left] + mass[right]
        splits.append((left, right, (mass[right] / both).nan_to_num_(0.0)))
        mass[left] = both
        width *= 2

    counts = torch.zeros_like(mass)
    row_mass = mass[firsts].clamp_(max=1)
    counts[firsts] = torch.binomial(torch.full_like(row_mass, k), row_mass)
    for left, right, share in reversed(splits):
        trials = counts[left]
        to_right = torch.binomial(trials, share)
        counts[left], counts[right] = trials - to_right, to_right
    return counts


def sparse_multinomial_mask(rows: Tensor, probabilities: Tensor, k: int) -> Tensor:
    """Draw mᵢ/(k·pᵢ) for each non-zero, in float64; 1 where pᵢ is 0."""
    counts = sparse_counts(rows, probabilities, k)
    return torch.where(probabilities > 0, counts / k / probabilities, 1)


def sparse_bernoulli_mask(keep: Tensor) -> Tensor:
    """Draw 1/keep with probability `keep`, and otherwise 0, for each non-zero, in float64."""
    keep = keep.double()
    return torch.bernoulli(keep) / keep


def apply_sparse_mask(x: Tensor, coo: Tensor, mask: Tensor) -> Tensor:
    """Multiply the non-zeros of `coo`, which is `as_coo(x)`, and return them in x's layout."""
    if mask.device != x.device:
        mask = mask.float().to(x.device)
    values = (coo.values() * mask).to(x.dtype)
    masked = torch.sparse_coo_tensor(
        coo.indices(), values, x.shape, is_coalesced=True, check_invariants=False
    )
    return masked.to_sparse_csr() if x.layout == torch.sparse_csr else masked
