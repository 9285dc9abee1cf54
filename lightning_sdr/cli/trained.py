"""A trained run as one module, from pixels to probabilities, with no Trainer and no data."""

import json
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr.cli.failures import DIVERGED
from lightning_sdr.cli.loading import Checkpoint, Request, load_weights, read_checkpoint
from lightning_sdr.cli.run_folders import new_folder
from lightning_sdr.data.card import DataCard, find_card
from lightning_sdr.data.images import ImageDataModule
from lightning_sdr.data.notices import notify
from lightning_sdr.formats.floats import (
    awaits_rounding,
    exact_weights,
    round_as_trained,
    trained_rules,
)
from lightning_sdr.models.classifier import CLASS_KEY
from lightning_sdr.noise.rules.rounding import Rounding
from lightning_sdr.recipes import describe, resolve
from lightning_sdr.recipes.building import build_part
from lightning_sdr.recipes.files import Config, class_specs, read_config
from lightning_sdr.recipes.flags import as_argument, split_arguments
from lightning_sdr.recipes.resolving import for_checkpoint
from lightning_sdr.recipes.stacking import is_ours


class PixelClassifier(nn.Module):
    """Takes uint8 (N, C, H, W) images, and returns each class's probability."""

    # Not "mean", which the ONNX exporter would confuse with the operator's result.
    pixel_mean: Tensor
    pixel_scale: Tensor

    def __init__(self, model: nn.Module, card: DataCard) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("pixel_mean", card.normalizer.mean.clone())
        self.register_buffer("pixel_scale", card.normalizer.scale.clone())

    @override
    def forward(self, images: Tensor) -> Tensor:
        # A copy, since a program exported by torch 2.5 takes every input to be contiguous.
        images = images.clone(memory_format=torch.contiguous_format)
        logits: Tensor = self.model((images.float() - self.pixel_mean) * self.pixel_scale)
        return logits.softmax(dim=1)


@dataclass(frozen=True)
class Trained:
    """The model, `classifier.model`, is in float32, and holds the values that were validated."""

    classifier: PixelClassifier
    card: DataCard
    config: Config
    name: str
    rounded: list[str]
    rules: list[tuple[Rounding, list[str]]]

    def blank_images(self, count: int) -> Tensor:
        side = self.card.image_size
        return torch.zeros(count, self.card.in_channels, side, side, dtype=torch.uint8)

    def new_folder(self, command: str) -> Path:
        return new_folder(self.config, f"{self.name}-{command}")


def own_options(parser: ArgumentParser, argv: Sequence[str]) -> tuple[Namespace, list[str]]:
    """Return the options that `parser` knows, and the arguments that are left for the config."""
    words, flags = split_arguments(argv)
    try:
        options, others = parser.parse_known_args([as_argument(*flag) for flag in flags])
    except ArgumentError as error:
        raise RefusalError(f"{error}.") from None
    return options, [*others, "--", *words]


def load_trained(request: Request) -> Trained:
    checkpoint = read_checkpoint(request.ckpt_path)
    if checkpoint is None:
        raise RefusalError("Give a run's folder, or a checkpoint that is one local file.")
    card = find_card(checkpoint)
    args = _model_args(request, checkpoint) if card else request.args
    if not (card or request.run_config or request.names_model):
        raise RefusalError(
            f"{request.ckpt_path} does not record its classes and preprocessing; give its run's "
            "folder, or add --config with that run's config.yaml."
        )
    config = resolve(args, read_data=False)
    card = card or _card_from_training_data(config)
    model: LightningModule = build_part(for_checkpoint(config, card), "model")
    model.configure_model()
    model.on_load_checkpoint(checkpoint)
    load_weights(model, str(request.ckpt_path), checkpoint)
    _check_records_rounding(request, checkpoint)
    # With evaluate_rounded=False, it is the exact weights that were validated.
    was_rounded = awaits_rounding(checkpoint) or exact_weights(checkpoint)
    rules = trained_rules(checkpoint) if was_rounded else []
    model.float()
    rounded = round_as_trained(model, checkpoint) if rules else list(exact_weights(checkpoint))
    named = request.run_config or request.names_model
    name = describe(request.args).name if named else Path(str(request.ckpt_path)).stem
    classifier = PixelClassifier(model, card).eval()
    trained = Trained(classifier, card, config, name, rounded, rules)
    _check_gives_logits(trained, str(request.ckpt_path))
    return trained


def _model_args(request: Request, checkpoint: Checkpoint) -> list[str]:
    """Name the model alone, so that the run's data and callbacks need not be on this machine."""
    if request.run_config:
        model = read_config(request.run_config).get("model")
    elif request.names_model:
        return request.flags
    elif is_ours(checkpoint.get(CLASS_KEY)):  # A file must not choose what other code is imported.
        arguments = checkpoint.get(LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, {})
        public = {name: value for name, value in arguments.items() if not name.startswith("_")}
        model = {"class_path": checkpoint[CLASS_KEY], "init_args": public}
    else:
        raise RefusalError(
            f"{request.ckpt_path} is of your own model; give its run's folder, or add --model."
        )
    return [f"--config={json.dumps({'model': model}, ensure_ascii=False)}", *request.flags]


def _check_records_rounding(request: Request, checkpoint: Checkpoint) -> None:
    if "callbacks" in checkpoint:
        return
    if not request.run_config:
        notify(f"{request.ckpt_path} does not say if it was trained for rounding; none is done.")
    elif _names_rounding(read_config(request.run_config)):
        raise RefusalError(
            f"{request.ckpt_path} holds weights only, without the grid that they were trained "
            "for; give the run's last.ckpt."
        )


def _names_rounding(config: Config) -> bool:
    return any(str(spec["class_path"]).endswith(".Rounding") for spec in class_specs(config))


def _card_from_training_data(config: Config) -> DataCard:
    data = build_part(config, "data") if config["data"] else None
    if not isinstance(data, ImageDataModule):
        raise RefusalError(
            "This run does not say how to read an image, as it used none of the image "
            "DataModules in lightning_sdr.data; use the checkpoint in Python, where "
            "lightning_sdr.to_onnx exports any module."
        )
    notify("The checkpoint records no classes or preprocessing; taking them from the run's data.")
    data.follow(None)
    data.setup("fit")
    return data.card


@torch.no_grad()
def _check_gives_logits(trained: Trained, path: str) -> None:
    model, expected = trained.classifier.model, (2, trained.card.num_classes)
    images = trained.blank_images(2).random_(generator=torch.Generator().manual_seed(0))
    got: object = "nothing"
    if type(model).forward is not LightningModule.forward:
        output = model(trained.card.normalizer(images))
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    if got != expected:
        raise RefusalError(
            f"{type(model).__name__}.forward must turn 2 images into logits of shape {expected}, "
            f"but gives {got}."
        )
    if output.softmax(dim=1).isnan().any():
        raise RefusalError(f"The model in {path} gives NaN; {DIVERGED}")
