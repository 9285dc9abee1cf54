"""Loss and accuracy over a whole split, however it is shared between batches and processes."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import MulticlassAccuracy


class Scores(nn.Module):
    def __init__(self, num_classes: int, *, top5: bool) -> None:
        super().__init__()
        # By default NaN losses are left out, which would hide a run that has diverged.
        self.loss = MeanMetric(nan_strategy="disable")
        self.accuracy = _accuracy(num_classes, 1)
        self.top5_accuracy = _accuracy(num_classes, min(5, num_classes)) if top5 else None

    def add(self, logits: Tensor, labels: Tensor) -> None:
        if self.loss.dtype != torch.float32:
            # "bf16-true" casts a metric's sums along with the weights.
            self.loss.set_dtype(torch.float32)
        self.loss.update(functional.cross_entropy(logits, labels, reduction="none"))
        self.accuracy.update(logits, labels)
        if self.top5_accuracy is not None:
            self.top5_accuracy.update(logits, labels)

    def metrics(self) -> list[tuple[str, Metric]]:
        return [(name, child) for name, child in self.named_children() if isinstance(child, Metric)]


def _accuracy(num_classes: int, top_k: int) -> MulticlassAccuracy:
    return MulticlassAccuracy(num_classes, top_k=top_k, average="micro", validate_args=False)
