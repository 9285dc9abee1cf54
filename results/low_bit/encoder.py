"""A rounded MiniLM-L6 learns its own embeddings: python -m results.low_bit.encoder"""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity
from transformers import AutoModel

from lightning_sdr import Rounding
from results.low_bit.hugging_face import EAGER, HuggingFaceTask
from results.low_bit.ledger import SEEDS, Figures, megabytes
from results.low_bit.sentences import MODEL, SST2_EPOCH, Batch, batched, shuffled, sst2


def embed(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the embeddings of the sentences, and those of their tokens."""
    mask = batch["attention_mask"]
    tokens = model(batch["input_ids"], attention_mask=mask).last_hidden_state.float()
    return (tokens * mask.unsqueeze(2)).sum(1), tokens[mask.bool()]


class Encoder(HuggingFaceTask):
    name, part = "encoder", "encoder"
    further_steps = 2 * SST2_EPOCH
    rates: ClassVar = {4: (5e-5,), 2: (5e-4,)}

    @cached_property
    def splits(self) -> dict[str, list[Batch]]:
        path, original = self.ledger.place("targets.pt"), self.new_model()
        if not path.exists():
            splits = {split: batched(lines) for split, lines in sst2().items()}
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                for batch in (batch for batches in splits.values() for batch in batches):
                    batch["sentences"], batch["tokens"] = embed(original, batch)
            torch.save(splits, path)
        return torch.load(path, weights_only=True, mmap=True)

    def new_model(self) -> nn.Module:
        model = AutoModel.from_pretrained(
            MODEL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **EAGER
        )
        model.embeddings.requires_grad_(False)
        return model

    def batches(self, seed: int) -> Iterator[Batch]:
        return shuffled(self.splits["train"], seed)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        pairs = zip(embed(model, batch), (batch["sentences"], batch["tokens"]), strict=True)
        return sum(1 - cosine_similarity(*pair).mean() for pair in pairs)

    def score(self, model: nn.Module, split: str) -> float:
        cosines = [
            cosine_similarity(embed(model, b)[0], b["sentences"]) for b in self.splits[split]
        ]
        return 1000 * (1 - torch.cat(cosines).mean().item())

    @torch.no_grad()
    def figures(self, model: nn.Module, rule: Rounding) -> Figures:
        with self.saved(model, rule) as folder:
            distance = self.score(AutoModel.from_pretrained(folder), "test")
            return {"distance": distance, "megabytes": megabytes(*folder.glob("*.safetensors"))}

    def test(self, bits: int, seed: int) -> None:
        for grid in ("torchao", "signed"):
            rule = Rounding(bits, group_size=self.group_size, grid=grid)
            untrained = partial(self.figures, self.new_model(), rule)
            self.ledger.test(f"No training, {grid} grid, {bits} bits", SEEDS[0], untrained)
        arm, rule = self.arm(bits), self.rule(bits)
        self.ledger.test(arm.name, seed, lambda: self.figures(self.tuned(arm, seed), rule))


if __name__ == "__main__":
    task = Encoder()
    for seed in SEEDS:
        for bits in (4, 2):
            task.test(bits, seed)
    task.ledger.print_table("distance", "megabytes")
