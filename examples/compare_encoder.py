"""Ask whether noise helps to fine-tune a Hugging Face encoder on your own labelled texts.

pip install transformers
python examples/compare_encoder.py reviews.csv    # with the columns text and label
"""

import argparse
import csv
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from transformers import AutoModel, AutoTokenizer

from lightning_sdr.experiments import Comparison, compare


class TextClassifier(LightningModule):
    """An ordinary module: it saves its best checkpoint, and has no test_step."""

    def __init__(self, encoder: str, classes: int, learning_rate: float = 5e-5) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.encoder = AutoModel.from_pretrained(encoder).train()
        self.head = nn.Linear(self.encoder.config.hidden_size, classes)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.head(self.encoder(tokens, attention_mask=mask).last_hidden_state[:, 0])

    def training_step(self, batch: list[Tensor]) -> Tensor:
        tokens, mask, labels = batch
        return nn.functional.cross_entropy(self(tokens, mask), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        tokens, mask, labels = batch
        self.log("val_acc", (self(tokens, mask).argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate)

    def configure_callbacks(self) -> ModelCheckpoint:
        return ModelCheckpoint("models", "best", monitor="val_acc", mode="max")


def read_texts(path: Path, encoder: str) -> tuple[TensorDataset, int]:
    with path.open(newline="", encoding="utf-8-sig") as stream:
        rows = list(csv.DictReader(stream))
    classes = sorted({row["label"] for row in rows})
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    texts = [row["text"] for row in rows]
    encoded = tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
    labels = torch.tensor([classes.index(row["label"]) for row in rows])
    return TensorDataset(encoded["input_ids"], encoded["attention_mask"], labels), len(classes)


def main(arguments: list[str] | None = None) -> Comparison:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args(arguments)

    encoder = options.encoder
    texts, classes = read_texts(options.texts, encoder)
    train, validation = random_split(texts, [0.8, 0.2], torch.Generator().manual_seed(0))
    return compare(
        model=lambda: TextClassifier(encoder, classes),
        data=lambda: (DataLoader(train, 16, shuffle=True), DataLoader(validation, 64)),
        trainer={"max_epochs": options.epochs},
        metric="acc",
        seeds=options.seeds,
    )


if __name__ == "__main__":
    main()
