import shlex
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import datasets

from lightning_sdr.data import ImageFolderDataModule, ImageNetDataModule
from lightning_sdr.data.card import DataCard, find_card
from lightning_sdr.models import LitPretrained
from lightning_sdr.recipes import build, resolve
from lightning_sdr.recipes.stacking import Stack
from tests.cli.commands import QUIET, refusal, rows_of, run
from tests.data.stand_ins import whole, write_image_folder
from tests.helpers import quiet_trainer

TINY_BACKBONE = "test_resnet.r160_in1k"
SMALL = f"--data.root . --data.image_size 32 --model.backbone {TINY_BACKBONE} {QUIET}"


@pytest.mark.parametrize("data_class", [ImageFolderDataModule, ImageNetDataModule])
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "test_vit.r160_in1k"])
def test_images_get_timms_own_transform(data_class, name, tmp_path):
    write_image_folder(tmp_path, {"train": 6, "test": 3}, size=100)
    settings = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    theirs = datasets.ImageFolder(tmp_path / "test", timm.data.create_transform(**settings))
    streaming = {"num_workers": 0} if data_class is ImageNetDataModule else {}
    data = data_class(root=str(tmp_path), backbone=name, **streaming)
    data.setup("test")
    expected = whole(torch.utils.data.DataLoader(theirs))
    torch.testing.assert_close(whole(data.test_dataloader()), expected)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_each_crop_mode_is_timms_and_the_card_keeps_it(crop_mode, monkeypatch):
    own = replace(timm.get_pretrained_cfg(TINY_BACKBONE), crop_mode=crop_mode)
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda *_, **__: own)
    write_image_folder(Path(), {"train": 6, "test": 3})
    data = ImageFolderDataModule(root=".", backbone=TINY_BACKBONE, image_size=33)
    data.setup("fit")
    torch.save(data.state_dict(), "state.pt")
    card = find_card({"data": torch.load("state.pt", weights_only=True)})
    theirs = timm.data.create_transform(
        **timm.data.resolve_data_config({"img_size": 33}, pretrained_cfg=own.to_dict())
    )
    random = np.random.default_rng(0)
    for height, width in [(20, 90), (90, 20), (34, 35), *random.integers(8, 120, (20, 2))]:
        image = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
        torch.testing.assert_close(card.normalizer(card.framing(image)), theirs(image))

    # The first format's runs were all cropped to the centre, and go on so.
    old = card.stored() | {"version": 1}
    del old["framing"]["crop_mode"], old["framing"]["fill"]
    data.follow(DataCard.from_stored(old), classes_only=True)
    assert data.card.framing == replace(card.framing, crop_mode="center", fill=())


def test_a_finished_run_is_rounded_whole_and_keeps_the_values_for_trained_weights(capsys):
    write_image_folder(Path())
    line = f"--config pretrained {SMALL} --model.weights false --trainer.max_epochs 1"
    first = rows_of(f"fit {line}", capsys)
    second = rows_of(f"fit --start_from {first['checkpoint']} --config rounding", capsys)
    saved = torch.load(second["checkpoint"], weights_only=True)
    matrices = [name for name, value in saved["state_dict"].items() if value.dim() > 1]
    assert saved["callbacks"]["WeightNoiseCallback"]["perturbed"] == matrices
    began = torch.load(first["checkpoint"], weights_only=True)["state_dict"]
    assert not torch.equal(saved["state_dict"][matrices[0]], began[matrices[0]])

    def again(flags):
        return resolve(shlex.split(f"--config {first['config']} {flags}"))

    assert again("--config sdr")["sdr"]["sigma_init"] == 0
    assert again("--weight_noise.rule Rounding --weight_noise.rule.bits 3")["weight_noise"][
        "frozen"
    ]
    run(f"fit {line} --config rounding --model.frozen_share 0.5 --weight_noise.frozen false")
    assert "The frozen 'network.backbone." in capsys.readouterr().err


def test_layers_that_the_user_keeps_frozen_are_rounded_but_not_trained(capsys):
    write_image_folder(Path())
    line = f"--config pretrained {SMALL} --model.weights false --trainer.max_epochs 1"
    first = rows_of(f"fit {line} --config rounding --model.frozen_share 0.5", capsys)
    saved = torch.load(first["checkpoint"], weights_only=True)
    stem = "network.backbone.conv1.0.weight"
    assert stem in saved["callbacks"]["WeightNoiseCallback"]["perturbed"]
    untrained = build(resolve(shlex.split(line)), logger=False).model
    assert torch.equal(
        saved["callbacks"]["WeightNoiseCallback"]["exact"][stem], untrained.get_parameter(stem)
    )


@pytest.mark.slow
def test_the_weights_are_read_once_and_the_checkpoint_then_needs_none(capsys):
    original = timm.create_model(TINY_BACKBONE).eval()
    torch.save(original.state_dict(), "weights.pth")
    model = LitPretrained(backbone=TINY_BACKBONE, weights="weights.pth").eval()
    images = torch.randn(2, 3, 32, 32)
    expected = original.forward_head(original.forward_features(images), pre_logits=True)
    torch.testing.assert_close(model.network.backbone(images), expected)

    write_image_folder(Path())
    line = f"fit --config pretrained {SMALL} --model.weights weights.pth --trainer.max_epochs 1"
    rows = rows_of(line, capsys)
    Path("weights.pth").write_bytes(b"damaged")
    assert "from weights.pth" in refusal(line, capsys)
    assert rows_of(f"test {rows['checkpoint']}", capsys)["test/loss"] == rows["test/loss"]
    rows_of(f"fit --config {rows['config']} --ckpt_path {rows['checkpoint']}", capsys)
    assert LitPretrained.load_from_checkpoint(rows["checkpoint"]).hparams["num_classes"] == 3


def test_resnet18_trains_its_last_stage_and_keeps_its_statistics():
    write_image_folder(Path(), {"train": 8, "test": 3})
    model = LitPretrained(weights=False, num_classes=3)
    before = {name: value.clone() for name, value in model.network.state_dict().items()}
    quiet_trainer().fit(model, ImageFolderDataModule(root="."))
    after = model.network.state_dict()
    changed = [name for name in after if not torch.equal(after[name], before[name])]
    assert {name.removeprefix("backbone.").partition(".")[0] for name in changed} == {
        *("layer4", "classifier")
    }
    assert not [name for name in changed if "running" in name]


def test_a_transformer_takes_another_image_size():
    model = LitPretrained(backbone="test_vit.r160_in1k", weights=False, image_size=32)
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 10)


@pytest.mark.filterwarnings("ignore:.*noise_ratio")  # Four steps say nothing on the noise's size.
@pytest.mark.slow
def test_every_noise_overlay_changes_the_fine_tuning():
    write_image_folder(Path())

    def trained(overlays):
        line = f"--config pretrained {overlays} {SMALL} --model.weights false --data.batch_size 7"
        made = build(
            resolve(shlex.split(line)), max_epochs=1, logger=False, enable_checkpointing=False
        )
        made.trainer.fit(made.model, datamodule=made.data)
        return torch.cat([value.flatten() for value in made.model.parameters()])

    control = trained("")
    noises = set(Stack(["--config=pretrained"]).suited_overlays()) - {"fast", "image-folder"}
    assert noises == set(Stack(["--config=quickstart"]).suited_overlays()) - {
        *("fast", "image-folder", "pretrained")
    }
    for overlay in noises:
        weights = trained(f"--config {overlay}")
        assert weights.isfinite().all(), overlay
        assert not torch.equal(weights, control), overlay


def test_the_overlay_means_the_same_wherever_it_stands():
    write_image_folder(Path())
    noise = "--config sdr --config dropout"
    alone, *others = (
        resolve(shlex.split(line))
        for line in (
            f"--config pretrained {noise} --data.root .",
            f"--config quickstart --config image-folder --data.root . --config pretrained {noise}",
            f"--config quickstart {noise} --config pretrained --data.root .",
        )
    )
    assert others == [alone, alone]
    assert (alone["sdr"]["sigma_init"], alone["model"]["init_args"]["image_size"]) == (0, 224)


def test_mistakes_are_named(capsys, monkeypatch):
    write_image_folder(Path())
    for flags, message in [
        ("", "add --data.root"),
        ("--data.root . --model.backbone resnet18.a1", "resnet18.a1_in1k"),
        ("--data.root . --model.weights gone.pth", "weights must be true, false or a file"),
        ("--data.root . --data.normalization unit", "follows --model.backbone"),
        ("--data.root . --data.in_channels 1", "needs 3 channels"),
    ]:
        assert message in refusal(f"fit --config pretrained {flags}", capsys)
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install timm" in refusal("fit --config pretrained --data.root .", capsys)
