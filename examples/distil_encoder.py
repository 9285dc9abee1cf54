"""Shrink a sentence encoder without labels: it learns to give what its unrounded copy gives.

pip install "lightning-sdr[compressed-tensors]"
python examples/distil_encoder.py sentences.txt small-encoder --bits 4    # One sentence a line.
"""

import argparse
import copy
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from lightning_sdr import Rounding, WeightNoiseCallback


def embed(encoder: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    """Return each sentence's mean token, at length 1."""
    tokens = encoder(**batch).last_hidden_state * batch["attention_mask"][..., None]
    return nn.functional.normalize(tokens.sum(1))


class Distiller(LightningModule):
    def __init__(self, encoder: nn.Module, learning_rate: float) -> None:
        super().__init__()
        self.student = encoder.eval()  # Dropout would only blur the comparison.
        self.teacher = copy.deepcopy(encoder).requires_grad_(False)  # Frozen, so never rounded.
        if pooler := getattr(encoder, "pooler", None):
            pooler.requires_grad_(False)  # The mean token does not pass through it.
        self.learning_rate = learning_rate

    def training_step(self, batch: Mapping[str, Tensor]) -> Tensor:
        distance = 1 - (embed(self.student, batch) * embed(self.teacher, batch)).sum(1).mean()
        self.log("distance", distance, prog_bar=True)
        return distance

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.Adam(self.student.parameters(), self.learning_rate)
        steps = self.trainer.estimated_stepping_batches
        falling = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": falling, "interval": "step"}}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="try 6e-4 at 2 bits")
    options = parser.parse_args(arguments)
    if options.output.exists():
        parser.error(f"{options.output} exists already")

    seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    lines = filter(str.strip, options.sentences.read_text(encoding="utf-8-sig").splitlines())
    collate = partial(tokenizer, padding=True, truncation=True, return_tensors="pt")
    sentences = DataLoader(list(lines), batch_size=16, shuffle=True, collate_fn=collate)

    model = Distiller(AutoModel.from_pretrained(options.model).float(), options.learning_rate)
    rounding = WeightNoiseCallback(Rounding(options.bits, group_size=32, grid="signed"))
    trainer = Trainer(
        max_epochs=options.epochs, devices=1, callbacks=[rounding], enable_checkpointing=False
    )
    trainer.fit(model, sentences)
    rounding.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
