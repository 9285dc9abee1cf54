"""Every packaged recipe, with every overlay."""

import bz2
import shlex
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.plan.changes import as_arguments, parse_changes
from lightning_sdr.recipes import (
    build,
    describe,
    overlay_names,
    recipe_names,
    resolve,
)
from lightning_sdr.recipes.building import build_part
from lightning_sdr.recipes.stacking import Stack
from tests.cli.commands import OWN_MODEL, QUIET, rows_of
from tests.data.stand_ins import work_offline, write_image_folder, write_torchvision_sets
from tests.helpers import needs

NO_METHODS = {"fast", "image-folder", "pretrained"}
LIBSVM_FILES = ["real-sim", "news20.binary", "rcv1_train.binary", "rcv1_test.binary"]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    root = tmp_path_factory.mktemp("stand_ins")
    write_torchvision_sets(root)
    write_image_folder(root, counts={"train": 30, "val": 9})
    rows = "".join(f"{(-1) ** i} {i % 5 + 1}:0.6 {i % 7 + 6}:0.8\n" for i in range(40))
    for name in LIBSVM_FILES:
        (root / f"{name}.bz2").write_bytes(bz2.compress(rows.encode()))
    return root


def stack(recipe, *overlays):
    return [f"--config={name}" for name in (recipe, *overlays)]


def each_recipe(quick):
    cases = [pytest.param(n, marks=[pytest.mark.slow] * (n not in quick)) for n in recipe_names()]
    return pytest.mark.parametrize("recipe", cases)


def data_flags(recipe, root):
    if recipe == "parity":
        return []
    if recipe == "logistic-libsvm":
        return [f"--data.train_file={root}/real-sim.bz2"]
    if recipe.startswith("logistic"):
        return [f"--data.root={root}"]
    small = ["--data.image_size=32", "--data.num_workers=0"] if "imagenet" in recipe else []
    return [f"--data.root={root}", "--data.batch_size=2", *small]


def weights_after_a_step(args, *, earlier_steps=0):
    run = build(
        resolve(args),
        accelerator="cpu",
        max_epochs=1,
        limit_train_batches=1 + earlier_steps,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    run.trainer.fit(run.model, datamodule=run.data)
    assert run.trainer.fit_loop.total_batch_idx == earlier_steps
    return torch.cat([value.flatten() for value in run.model.state_dict().values()])


@pytest.mark.filterwarnings("ignore:.*noise_ratio")  # One step says nothing on the noise's size.
@each_recipe(quick=("parity", "logistic-libsvm"))
@needs("torch", "2.6")  # For `set_stance`.
def test_each_overlay_changes_a_training_step_or_is_refused(recipe, stand_ins, monkeypatch):
    work_offline(monkeypatch)
    flags = data_flags(recipe, stand_ins)
    control = cache(partial(weights_after_a_step, stack(recipe) + flags))
    suited = Stack(stack(recipe)).suited_overlays()
    assert set(suited) <= set(overlay_names())
    for overlay in overlay_names():
        if overlay not in suited:
            with pytest.raises(RefusalError, match=f"{overlay} does not suit {recipe}"):
                resolve(stack(recipe, overlay) + flags)
            continue
        if overlay == "pretrained":
            continue  # It replaces the recipe's model, and has tests of its own.
        # Only the quickstart's SDR is bounded by the last step, and so has no noise in the first.
        earlier = int(recipe == "quickstart" and overlay in ("sdr", "sdr-reference"))
        # Compiling each network would take minutes; the next test compiles one.
        with torch.compiler.set_stance("force_eager"):
            weights = weights_after_a_step(stack(recipe, overlay) + flags, earlier_steps=earlier)
        assert weights.isfinite().all(), overlay
        assert not torch.equal(weights, control(earlier_steps=earlier)), overlay


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_the_fast_overlay_compiles_and_takes_nearly_the_same_step():
    torch._dynamo.utils.counters.clear()
    fast = weights_after_a_step(stack("quickstart", "sdr", "fast"), earlier_steps=1)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    plain = weights_after_a_step(stack("quickstart", "sdr"), earlier_steps=1)
    torch.testing.assert_close(fast, plain, rtol=0, atol=2e-3)


@each_recipe(quick=("bn-comparison-cifar10", "logistic-rcv1"))
def test_a_recipe_has_no_noise_and_its_methods_leave_the_optimiser_alone(recipe):
    def split(args):
        config = resolve(stack(recipe) + args, allow_missing=True)
        model = config["model"]["init_args"]
        noise = [config.pop("sdr"), config.pop("evolutional_dropout"), model.pop("dropout", 0)]
        noise.append(config.pop("weight_noise", None))
        return (noise, model.pop("dropout_kind", None)), config

    (noise, _), rest = split([])
    assert not any(noise)
    for overlay in set(Stack(stack(recipe)).suited_overlays()) - NO_METHODS:
        assert split([f"--config={overlay}"])[1] == rest, overlay
    arms = describe(stack(recipe)).compare.get("arms", {}).values()
    assert len({repr(split(as_arguments(parse_changes("arm", arm)))) for arm in arms}) == len(arms)


@pytest.mark.parametrize(
    ("recipe", "every_n_steps", "anneal", "reference"),
    [
        ("densenet40-cifar10", 1, "hyperbolic", (0.1, 0.999, "power")),
        ("densenet40-cifar100", 1, "hyperbolic", (0.2, 0.9999, "power")),
        ("densenet100-cifar100", None, "hyperbolic", (0.1, 0.7, "power")),
        ("densenet-bc250-cifar100", None, "exponential", (0.03, 0.5, "exponential")),
    ],
)
def test_the_densenets_have_the_papers_and_the_repositorys_values(
    recipe, every_n_steps, anneal, reference
):
    paper = resolve(stack(recipe, "sdr"))["sdr"]
    assert (paper["beta"], paper["zeta"], paper["sigma_init"]) == (0.05, 0.7, "half_xavier")
    assert (paper["every_n_steps"], paper["anneal"]) == (every_n_steps, anneal)
    ran = resolve(stack(recipe, "sdr-reference"))["sdr"]
    assert (ran["beta"], ran["zeta"], ran["anneal"]) == reference
    assert (ran["sigma_init"], ran["updates_per_epoch"]) == ("reference", 2)


@pytest.mark.parametrize("recipe", sorted(set(recipe_names()) - {"quickstart"}))
def test_the_papers_recipes_keep_the_methods_as_printed(recipe):
    def settings(overlay, key):
        return resolve(stack(recipe, overlay), allow_missing=True, read_data=False)[key]

    suited = Stack(stack(recipe)).suited_overlays()
    for overlay in {"sdr", "sdr-reference"}.intersection(suited):
        assert settings(overlay, "sdr")["max_ratio"] is None
    if recipe.startswith(("convnet", "bn-")):
        assert settings("evolutional-dropout", "evolutional_dropout")["sampler"] == "multinomial"


@pytest.mark.parametrize("model", [stack("quickstart"), shlex.split(OWN_MODEL)])
def test_on_any_other_model_the_sdr_overlay_is_the_callback_as_it_comes(model):
    overlay, bare = (resolve([*model, flag])["sdr"] for flag in ("--config=sdr", "--sdr=true"))
    assert overlay == bare
    assert overlay["max_ratio"] == 0.2


def test_the_batch_norm_flag_alone_brings_the_last_layers_decay_back_to_the_others():
    for flag, factor in (("false", 250), ("true", 1)):
        config = resolve([*stack("bn-comparison-cifar10"), f"--model.batch_norm={flag}"])
        assert build_part(config, "model").classifier_decay_factor == factor


@pytest.mark.slow
@pytest.mark.parametrize(
    "overlay", sorted(set(Stack(stack("quickstart")).suited_overlays()) - NO_METHODS)
)
def test_no_overlay_ruins_the_quickstart(overlay, capsys):
    rows = rows_of(f"fit --config quickstart --config {overlay} {QUIET}", capsys)
    assert float(rows["test/accuracy"]) > 0.95


def test_the_manual_names_every_packaged_config():
    manual = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text(encoding="utf-8")
    assert [name for name in recipe_names() + overlay_names() if f"`{name}`" not in manual] == []
