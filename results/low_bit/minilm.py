"""MiniLM-L6 on SST-2: python -m results.low_bit.minilm"""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from results.low_bit import rounding
from results.low_bit.sentences import EPOCH, MODEL, Batch, sentence_batches, shuffled
from results.low_bit.study import Task

GROUP = 32


class Sentiment(Task):
    name, part, bfloat16 = "minilm", "bert.encoder", True
    first_steps, first_rate = EPOCH, 1e-4
    further_steps, rates = EPOCH // 2, (3e-5, 2e-4)

    @cached_property
    def splits(self) -> dict[str, list[Batch]]:
        return sentence_batches()

    def new_model(self) -> nn.Module:
        model = AutoModelForSequenceClassification.from_pretrained(MODEL)
        model.bert.embeddings.requires_grad_(False)
        return model

    def batches(self, seed: int) -> Iterator[Batch]:
        return shuffled(self.splits["train"], seed)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**batch).loss

    @torch.autocast("cpu")
    def score(self, model: nn.Module, split: str) -> float:
        wrong = torch.cat([model(**b).logits.argmax(1) != b["labels"] for b in self.splits[split]])
        return 100 * int(wrong.sum()) / len(wrong)


if __name__ == "__main__":
    task = Sentiment()
    rounding.compare(task, GROUP, rounding.ways(task, GROUP, [True]))
