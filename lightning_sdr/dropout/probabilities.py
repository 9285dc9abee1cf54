"""Sampling probabilities: from a batch, from a training set, or from the user."""

from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor

from lightning_sdr._errors import RefusalError
from lightning_sdr.dropout.sparse import as_coo
from lightning_sdr.dropout.units import row_blocks, split_axes

Data = Tensor | Iterable[Tensor | Sequence[Tensor]]


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def sum_of_squares(x: Tensor, units: str | None) -> Tensor:
    """Return each unit's sum of squares over the batch, as a vector with no gradient."""
    x = x.detach()
    dtype = at_least_float32(x.dtype)
    if x.layout != torch.strided:
        x = as_coo(x)
        sums = torch.zeros(x.shape[1], dtype=dtype, device=x.device)
        return sums.index_add_(0, x.indices()[1], x.values().to(dtype).square())
    others = split_axes(x.shape, units).other_axes
    if not others:
        return x.to(dtype).square().flatten()
    by_block = (block.to(dtype).square().sum(others) for block in row_blocks(x))
    return reduce(Tensor.add_, by_block).flatten()


def unit_norms(x: Tensor, units: str | None) -> Tensor:
    """Return the roots of `sum_of_squares`."""
    others = split_axes(x.shape, units).other_axes
    # `vector_norm` needs one launch and no temporary, but is not vectorised on a CPU.
    if others and x.layout == torch.strided and not x.is_cpu:
        dtype = at_least_float32(x.dtype)
        norms: Tensor = torch.linalg.vector_norm(x.detach(), dim=others, dtype=dtype)
        return norms.flatten()
    return sum_of_squares(x, units).sqrt()


def optimal_probabilities(norms: Tensor) -> Tensor:
    """Return probabilities in proportion to the units' norms (equations 8 to 10).

    They are all 0, which masks nothing, if every norm is 0 or any is not finite.
    """
    return (norms / norms.sum()).nan_to_num_(0.0)


def uniform_probabilities(x: Tensor, n_units: int) -> Tensor:
    return torch.full((n_units,), 1 / n_units, dtype=at_least_float32(x.dtype), device=x.device)


def data_probabilities(data: Data, units: str | None) -> Tensor:
    """Return the optimal probabilities for a tensor, or for batches of inputs (equation 9)."""
    total: Tensor | None = None
    for batch in [data] if isinstance(data, Tensor) else data:
        x = batch[0] if isinstance(batch, Sequence) and batch else batch
        if not isinstance(x, Tensor):
            raise RefusalError(
                "x must be a tensor, or batches that are tensors or begin with one, "
                f"got a batch of type {type(batch).__name__}."
            )
        latest = sum_of_squares(x, units)
        squares = latest.cpu().double()
        if total is not None and total.shape != squares.shape:
            raise RefusalError(
                f"x must have the same units in every batch, got {len(total)} and {len(squares)}."
            )
        total = squares if total is None else total + squares
    if total is None or not total.any():
        raise RefusalError("x must hold at least one value other than 0, got none.")
    if not total.isfinite().all():
        raise RefusalError("x must have finite squares, got NaN or infinity.")
    return optimal_probabilities(total.sqrt()).to(latest)


def checked_probabilities(probabilities: Tensor | Sequence[float]) -> Tensor:
    """Return a user's weights as a new vector that sums to 1."""
    weights = torch.as_tensor(probabilities).detach().flatten()
    weights = weights.to(at_least_float32(weights.dtype))
    if wrong := weights[~(weights.isfinite() & (weights >= 0))][:1].tolist():
        raise RefusalError(f"probabilities must be finite and not negative, got {wrong[0]:g}.")
    if not weights.any():
        raise RefusalError("probabilities must hold at least one value above 0, got none.")
    weights = weights / weights.max()
    return weights / weights.sum()


def keep_probabilities(probabilities: Tensor, k: int, floor: float) -> Tensor:
    """Return c·pᵢ clamped to [floor, 1], with c such that Σ min(1, c·pᵢ) = k; 1 where pᵢ is 0."""
    # If the j largest are capped at 1, the others share k − j, which gives one c for each j. The
    # right c is the largest of these. The sums are of integers, because older CUDA kernels refuse
    # a `cumsum` of floats in deterministic mode.
    masses = probabilities * 2.0**61
    uncapped_mass = masses.sort().values.long().cumsum(0)[-k:].to(masses.dtype)
    left = torch.arange(k - len(uncapped_mass) + 1, k + 1, device=masses.device)
    c = (left / uncapped_mass).max()
    return (masses * c).clamp_(floor, 1).masked_fill_(masses.logical_not(), 1)
