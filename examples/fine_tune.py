"""Fine-tune a pre-trained ResNet-18 on a folder of images, with lasting weight noise.

pip install huggingface-hub safetensors
python examples/fine_tune.py my-images    # my-images/train/<class>/, my-images/test/<class>/
"""

import argparse

import torch
from huggingface_hub import hf_hub_download
from lightning.pytorch import LightningModule, Trainer, seed_everything
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models import resnet18

from lightning_sdr import StochasticDeltaRule
from lightning_sdr.data import ImageFolderDataModule


class FineTuner(LightningModule):
    def __init__(
        self,
        num_classes: int = 10,
        learning_rate: float = 1e-3,
        dropout: float = 0.0,
        weights: str | None = None,
    ) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        weights = weights or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        self.network = resnet18()
        self.network.load_state_dict(load_file(weights))
        self.network.fc = nn.Sequential(nn.Dropout(dropout), nn.Linear(512, num_classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def score(self, split: str, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        logits = self(images)
        loss = nn.functional.cross_entropy(logits, labels)
        accuracy = (logits.argmax(1) == labels).float().mean()
        self.log_dict(
            {f"{split}/loss": loss, f"{split}/accuracy": accuracy}, batch_size=len(labels)
        )
        return loss

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.score("train", batch)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.score("val", batch)

    def test_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.score("test", batch)

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate, fused=True)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--weights", help="a ResNet-18 safetensors file, instead of the download")
    options = parser.parse_args(arguments)

    seed_everything(0)
    data = ImageFolderDataModule(
        root=options.root, image_size=options.image_size, normalization="imagenet", augment=True
    )
    model = FineTuner(data.num_classes, weights=options.weights)
    # sigma_init=0 keeps the pre-trained biases and BatchNorm gains free of noise at the start.
    noise = StochasticDeltaRule(noise_ratio=0.1, sigma_init=0.0)
    trainer = Trainer(max_epochs=options.epochs, devices=1, callbacks=[noise])
    trainer.fit(model, data)
    return {**trainer.test(model, data)[0], **noise.summary()}


if __name__ == "__main__":
    main()
