"""MiniLM-L6 on SST-2 at 2 bits: python -m results.low_bit.sentiment"""

import copy
from collections.abc import Iterator
from functools import cached_property, partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from lightning_sdr import Rounding
from results.low_bit.ledger import Figures, megabytes
from results.low_bit.sentences import EPOCH, MODEL, Batch, sentence_batches, shuffled
from results.low_bit.shipped import EAGER, GROUP, Bits, ShippedTask, arm, signed
from results.low_bit.study import SEEDS


class Sentiment(ShippedTask):
    name, part = "sentiment", "bert.encoder"
    first_steps, first_rate = EPOCH, 1e-4
    further_steps = 4 * EPOCH
    arm_rates: ClassVar = {None: (2e-5, 6e-5), 2: (1e-4, 3e-4)}

    @cached_property
    def splits(self) -> dict[str, list[Batch]]:
        return sentence_batches()

    def new_model(self) -> nn.Module:
        model = AutoModelForSequenceClassification.from_pretrained(MODEL, **EAGER)
        model.bert.embeddings.requires_grad_(False)
        return model

    def starting_model(self) -> nn.Module:
        return copy.deepcopy(self.start)

    def batches(self, seed: int) -> Iterator[Batch]:
        return shuffled(self.splits["train"], seed)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**batch).loss

    def score(self, model: nn.Module, split: str) -> float:
        wrong = torch.cat([model(**b).logits.argmax(1) != b["labels"] for b in self.splits[split]])
        return 100 * int(wrong.sum()) / len(wrong)

    def figures(self, bits: Bits, rule: Rounding | None, seed: int) -> Figures:
        with self.saved(self.tuned(bits, seed), rule) as folder, torch.no_grad():
            error = self.score(AutoModelForSequenceClassification.from_pretrained(folder), "test")
            return {"error": error, "megabytes": megabytes(*folder.glob("*.safetensors"))}

    def test(self, seed: int) -> None:
        arms = {
            f"{arm(None)}, float32": (None, None),
            f"{arm(None)}, torchao grid": (None, Rounding(2, group_size=GROUP)),
            f"{arm(None)}, signed grid": (None, signed(2)),
            arm(2): (2, signed(2)),
        }
        for name, (bits, rule) in arms.items():
            self.ledger.test(name, seed, partial(self.figures, bits, rule, seed))


if __name__ == "__main__":
    task = Sentiment()
    for seed in SEEDS:
        task.test(seed)
    task.ledger.print_table("error", "megabytes")
