"""The two quantities in the paper's risk bound that the probabilities control."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_sdr._checks import check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.dropout.layers import number_of_draws
from lightning_sdr.dropout.probabilities import at_least_float32, checked_probabilities
from lightning_sdr.dropout.sparse import as_coo


def _prepare(
    x: Tensor, probabilities: Tensor | Sequence[float] | None, p: float, k: int | None
) -> tuple[Tensor, Tensor, int]:
    """Return x in a dtype and layout to compute in, 1/pᵢ (0 where pᵢ is 0), and k."""
    if x.dim() != 2 or x.numel() == 0:
        raise RefusalError(f"x must be a matrix of examples by features, got {tuple(x.shape)}.")
    if check_number("p", p, 0, 1) == 1:
        raise RefusalError("p must be below 1, where nothing is drawn, got 1.")
    n_units = x.shape[1]
    x = (x if x.layout == torch.strided else as_coo(x)).to(at_least_float32(x.dtype))
    weights = torch.ones(n_units, dtype=x.dtype) if probabilities is None else probabilities
    chances = checked_probabilities(weights).to(x.device, x.dtype)
    if len(chances) != n_units:
        raise RefusalError(
            f"probabilities must have {n_units} entries, like x, got {len(chances)}."
        )
    k = number_of_draws(p, None if k is None else check_integer("k", k, 1), n_units)
    # At p = 0 the layers mask nothing, as if every probability were 0.
    return x, torch.where((chances > 0) & (p > 0), chances.reciprocal(), 0), k


def _row_dots(x: Tensor, vector: Tensor) -> Tensor:
    return (x @ vector[:, None]).flatten()


def dropout_second_moment(
    x: Tensor,
    probabilities: Tensor | Sequence[float] | None = None,
    *,
    p: float = 0.5,
    k: int | None = None,
) -> Tensor:
    """Return E‖x̂‖² under multinomial dropout (equation 7), the bound's B².

    Args:
        x: Examples by features: dense, COO or CSR.
        probabilities: One weight a feature; `None` is uniform. As in the layers, a feature
            with probability 0 is left as it is.
        p: The dropout rate, which sets k.
        k: The number of draws, in place of the one that `p` implies.
    """
    x, inverse, k = _prepare(x, probabilities, p, k)
    mask_second_moment = torch.where(inverse > 0, (inverse + (k - 1)) / k, 1)
    return _row_dots(x * x, mask_second_moment).mean()


def dropout_regularizer(
    x: Tensor,
    weight: Tensor,
    probabilities: Tensor | Sequence[float] | None = None,
    *,
    p: float = 0.5,
    k: int | None = None,
) -> Tensor:
    """Return what multinomial dropout adds to the logistic loss, to second order (equation 4).

    It takes q = sigmoid(wᵀx); the paper's halved argument is a misprint.

    Args:
        weight: The logistic model's weights, one a feature. The result is differentiable in it.

    The other arguments are those of `dropout_second_moment`.
    """
    x, inverse, k = _prepare(x, probabilities, p, k)
    if weight.numel() != len(inverse):
        raise RefusalError(
            f"weight must have {len(inverse)} entries, like x, got {weight.numel()}."
        )
    weight = weight.flatten().to(x.dtype)
    logits = _row_dots(x, weight)
    # wᵀCw, with the covariance C of equation 5.
    sampled_logits = _row_dots(x, weight * (inverse > 0))
    variance = (_row_dots(x * x, weight.square() * inverse) - sampled_logits.square()) / k
    return (logits.sigmoid() * (-logits).sigmoid() * variance).mean() / 2
