"""A linear classifier that learns from sparse rows, one at a time, and averages its iterates."""

from itertools import pairwise

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn


class SparseLinear(nn.Module):
    """Weights w, starting at 0, with no bias. All work follows the non-zeros of the rows.

    Rows come as a coalesced COO matrix, and labels as 0 or 1.
    """

    # With updates Δ₁ … Δₙ, the mean of the iterates w₁ … wₙ is w − Σ t·Δₜ / n. Keeping that sum
    # touches only what an update touches; float64 absorbs the cancellation.
    timed_updates: Tensor
    num_updates: Tensor

    def __init__(self, num_features: int) -> None:
        super().__init__()
        zeros = torch.zeros(num_features, dtype=torch.float64)
        self.weight = nn.Parameter(zeros)
        self.register_buffer("timed_updates", zeros.clone())
        self.register_buffer("num_updates", torch.tensor(0))

    def weights(self, iterate: str, columns: Tensor | slice) -> Tensor:
        """Return those columns of the "last" or the "averaged" iterate."""
        last = self.weight.detach()[columns]
        if iterate == "last":
            return last
        return last - self.timed_updates[columns] / self.num_updates.clamp(min=1)

    def forward(self, rows: Tensor, iterate: str) -> Tensor:
        """Return each row's logit."""
        row, column = rows.indices()
        products = rows.values() * self.weights(iterate, column)
        return products.new_zeros(len(rows)).index_add_(0, row, products)

    def learn(self, rows: Tensor, values: Tensor, labels: Tensor, step_size: float) -> Tensor:
        """Take one SGD step of the logistic loss for each row, in order.

        `values` stands in for the rows' own. Returns each row's logit just before its step.
        """
        # Dropout zeroes most values, and a zero neither reads nor moves a weight.
        kept = values.nonzero().squeeze(1)
        row, column = rows.indices()[:, kept]
        values = values[kept].double()
        bounds = torch.searchsorted(row, torch.arange(len(rows) + 1)).tolist()

        # On so few numbers, a NumPy call costs a fraction of a torch call.
        weight, columns, inputs = self.weight.detach().numpy(), column.numpy(), values.numpy()
        logits, gains = np.empty((2, len(rows)))
        for i, (label, (start, end)) in enumerate(
            zip(labels.tolist(), pairwise(bounds), strict=True)
        ):
            touched, x = columns[start:end], inputs[start:end]
            w = weight[touched]
            logits[i] = logit = w.dot(x)
            gains[i] = gain = step_size * (label - expit(logit))
            weight[touched] = w + gain * x

        times = self.num_updates + torch.arange(1, len(rows) + 1)
        self.timed_updates.index_add_(0, column, (times * torch.from_numpy(gains))[row] * values)
        self.num_updates += len(rows)
        return torch.from_numpy(logits)
