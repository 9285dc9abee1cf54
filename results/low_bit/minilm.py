"""MiniLM-L6 on SST-2: python -m results.low_bit.minilm"""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from results.low_bit import rounding
from results.low_bit.study import Task

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, EPOCH, GROUP = 32, 217, 32
FILES = {"train": "train", "validation": "dev", "test": "test"}
Batch = dict[str, Tensor]


class Sentiment(Task):
    name, part, bfloat16 = "minilm", "bert.encoder", True
    first_steps, first_rate = EPOCH, 1e-4
    further_steps, rates = EPOCH // 2, (3e-5, 2e-4)

    @cached_property
    def splits(self) -> dict[str, list[Batch]]:
        """Batches of sentences of like length, which need little padding."""
        tokenize, splits = AutoTokenizer.from_pretrained(MODEL), {}
        for split, suffix in FILES.items():
            lines = Path(f"data/sst2/stsa.binary.{suffix}").read_text("utf-8").splitlines()
            lines.sort(key=lambda line: len(tokenize(line[2:]).input_ids))
            parts = [lines[at : at + BATCH] for at in range(0, len(lines), BATCH)]
            splits[split] = [
                {
                    **tokenize([line[2:] for line in part], padding=True, return_tensors="pt"),
                    "labels": torch.tensor([int(line[0]) for line in part]),
                }
                for part in parts
            ]
        return splits

    def new_model(self) -> nn.Module:
        model = AutoModelForSequenceClassification.from_pretrained(MODEL)
        model.bert.embeddings.requires_grad_(False)
        return model

    def batches(self, seed: int) -> Iterator[Batch]:
        batches, generator = self.splits["train"], torch.Generator().manual_seed(seed)
        while True:
            yield from (batches[at] for at in torch.randperm(len(batches), generator=generator))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**batch).loss

    @torch.autocast("cpu")
    def score(self, model: nn.Module, split: str) -> float:
        wrong = torch.cat([model(**b).logits.argmax(1) != b["labels"] for b in self.splits[split]])
        return 100 * int(wrong.sum()) / len(wrong)


if __name__ == "__main__":
    task = Sentiment()
    rounding.compare(task, GROUP, rounding.ways(task, GROUP, [True]))
