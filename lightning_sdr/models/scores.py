"""Loss and accuracy over a whole split, however it is shared between batches and processes."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy
from typing_extensions import override


class _MeanLoss(Metric):
    """Unlike `MeanMetric`, it keeps NaN, and does not sum in bfloat16 under "bf16-true"."""

    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    @override
    def update(self, logits: Tensor, labels: Tensor) -> None:
        self.total = self.total + functional.cross_entropy(logits, labels, reduction="sum")
        self.count = self.count + len(labels)

    @override
    def compute(self) -> Tensor:
        return self.total / self.count


class Scores(nn.Module):
    def __init__(self, num_classes: int, *, top5: bool) -> None:
        super().__init__()
        self.loss = _MeanLoss()
        self.accuracy = _accuracy(num_classes, 1)
        self.top5_accuracy = _accuracy(num_classes, min(5, num_classes)) if top5 else None

    def metrics(self) -> list[tuple[str, Metric]]:
        return [(name, child) for name, child in self.named_children() if isinstance(child, Metric)]

    def add(self, logits: Tensor, labels: Tensor) -> None:
        self.loss.update(logits, labels)
        # A row with NaN names no class, but would be taken for the first. Rank its label last.
        wrong = torch.zeros_like(logits).scatter_(1, labels[:, None], -1)
        logits = torch.where(logits.isnan().any(1, keepdim=True), wrong, logits)
        for _, metric in self.metrics():
            # A process may get no examples, and the accuracies cannot take an empty batch.
            if len(labels) > 0 and metric is not self.loss:
                metric.update(logits, labels)

    def reset(self) -> None:
        for _, metric in self.metrics():
            metric.reset()


def _accuracy(num_classes: int, top_k: int) -> MulticlassAccuracy:
    return MulticlassAccuracy(num_classes, top_k=top_k, average="micro", validate_args=False)
