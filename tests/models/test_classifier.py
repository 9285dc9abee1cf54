import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from omegaconf import OmegaConf
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_sdr.data import DigitsDataModule
from lightning_sdr.models import (
    LitBNComparisonNet,
    LitDenseNet,
    LitDenseNet121,
    LitMLP,
    LitSmallConvNet,
)
from lightning_sdr.models.scores import Scores
from tests.helpers import WEIGHTS_ONLY, quiet_trainer

DIGITS = {"in_channels": 1, "image_size": 8}


def loader(count=16, batch_size=4, shape=(1, 8, 8)):
    examples = TensorDataset(torch.randn(count, *shape), torch.randint(10, (count,)))
    return DataLoader(examples, batch_size=batch_size)


@pytest.mark.parametrize(
    ("model_class", "nesterov", "rates"),
    [
        (LitSmallConvNet, True, [0.1] * 4 + [0.01] * 2 + [0.001] * 2),
        (LitBNComparisonNet, False, [0.001] * 7 + [0.0001]),
    ],
)
def test_training_equals_a_hand_written_loop(model_class, nesterov, rates):
    model, batches = model_class(weight_decay=0.01, **DIGITS), loader()
    network = copy.deepcopy(model.network)
    optimizer = torch.optim.SGD(
        network.parameters(), momentum=0.9, weight_decay=0.01, nesterov=nesterov
    )
    losses = []
    for rate, (images, labels) in zip(rates, [*batches] * 2, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        losses.append(functional.cross_entropy(network(images), labels))
        losses[-1].backward()
        optimizer.step()
    trainer = quiet_trainer()
    trainer.fit(model, batches)
    torch.testing.assert_close(model.network.state_dict(), network.state_dict(), rtol=0, atol=1e-7)
    torch.testing.assert_close(trainer.callback_metrics["train/loss"], sum(losses[4:]) / 4)


def test_the_classifier_can_decay_faster_than_the_rest():
    model = LitBNComparisonNet(classifier_decay_factor=250, learning_rate_drops=[], **DIGITS)
    network, batches = copy.deepcopy(model.network), loader()
    rest = dict(network.named_parameters())
    last = {"params": [rest.pop("classifier.weight")], "weight_decay": 1.0}
    optimizer = torch.optim.SGD([last, {"params": rest.values()}], 0.001, 0.9, weight_decay=0.004)
    for images, labels in [*batches] * 2:
        optimizer.zero_grad()
        functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    quiet_trainer().fit(model, batches)
    torch.testing.assert_close(model.network.state_dict(), network.state_dict(), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "length",
    [
        {"max_epochs": 2},
        {"max_epochs": -1, "max_steps": 8},
        {"max_epochs": 100, "max_steps": 8},
        {"max_epochs": 4, "accumulate_grad_batches": 3},
        {"max_epochs": 8, "limit_train_batches": 1},
    ],
)
def test_learning_rate_drops_at_fractions_of_any_run(length):
    rates = []
    note = LambdaCallback(
        on_before_optimizer_step=lambda _, __, sgd: rates.append(sgd.param_groups[0]["lr"])
    )
    quiet_trainer(note, **length).fit(LitMLP(learning_rate=1.0, hidden_sizes=[]), loader())
    assert rates == pytest.approx([1] * 4 + [0.1] * 2 + [0.01] * 2)


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true", "bf16-mixed"])
def test_metrics_cover_the_whole_split(precision):
    model, batches = LitMLP(hidden_sizes=[]), loader(count=301, batch_size=7)
    trainer = quiet_trainer(precision=precision)
    probabilities = torch.cat(trainer.predict(model, batches))
    labels = batches.dataset.tensors[1]
    expected = {
        "test/loss": functional.nll_loss(probabilities.log(), labels).item(),
        "test/accuracy": (probabilities.argmax(1) == labels).float().mean().item(),
    }
    for _ in range(2):
        assert trainer.test(model, batches, verbose=False) == [pytest.approx(expected, rel=1e-5)]


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_validating_before_a_fit_leaves_nothing_behind(precision):
    model, batches, trainer = LitMLP(hidden_sizes=[]), loader(), quiet_trainer(precision=precision)
    trainer.validate(model, loader(), verbose=False)
    trainer.fit(model, batches, batches)
    during_fit = trainer.callback_metrics["val/loss"].item()
    assert trainer.validate(model, batches, verbose=False)[0]["val/loss"] == during_fit


def test_a_diverged_model_shows_in_the_loss():
    scores = Scores(3, top5=False)
    scores.add(torch.tensor([[0.0, 1.0, 2.0], [math.nan] * 3]), torch.tensor([2, 1]))
    assert scores.loss.compute().isnan()
    scores.add(torch.full((2, 3), math.nan), torch.tensor([0, 0]))
    assert scores.accuracy.compute() == 1 / 4


def test_scores_take_the_empty_batch_of_a_process_without_examples():
    scores = Scores(10, top5=True)
    scores.add(torch.eye(10), torch.arange(10))
    scores.add(torch.empty(0, 10), torch.empty(0, dtype=torch.long))
    assert scores.accuracy.compute() == scores.top5_accuracy.compute() == 1


def test_densenet121_reports_top1_and_top5():
    model, batches = LitDenseNet121(num_classes=10, **DIGITS | {"image_size": 32}), loader()
    model.network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    images, labels = batches.dataset.tensors
    hits = (model(images).topk(5).indices == labels[:, None]).float()
    (result,) = quiet_trainer().validate(model, batches, verbose=False)
    assert result["val/accuracy"] == hits[:, 0].mean()
    assert result["val/top5_accuracy"] == hits.sum(1).mean()


def test_dropout_masks_are_fresh_and_leave_the_global_generator_alone():
    model, masks = LitMLP(dropout=0.5), []
    model.network.dropout1.register_forward_pre_hook(lambda _, x: torch.ones_like(x[0]))
    model.network.dropout1.register_forward_hook(lambda _, __, out: masks.append(out.clone()))
    before = torch.get_rng_state()
    data = DigitsDataModule(train_size=12, batch_size=4, val_fraction=0, augment=True)
    quiet_trainer().fit(model, datamodule=data)
    assert len(torch.stack(masks).unique(dim=0)) == 6
    assert torch.equal(torch.get_rng_state(), before)


def test_checkpoints_hold_primitives_whatever_a_sweep_passes():
    model = LitMLP(
        hidden_sizes=OmegaConf.create([5, 6]),
        learning_rate=np.float64(0.01),
        learning_rate_drops=np.array([0.5]),
        num_classes=np.int64(10),
    )
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(model, loader())
    trainer.save_checkpoint("model.ckpt")
    loaded = LitMLP.load_from_checkpoint("model.ckpt", **WEIGHTS_ONLY)
    assert (loaded.hparams.hidden_sizes, loaded.learning_rate) == ([5, 6], 0.01)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_first_checkpoint_format_resumes_and_a_newer_one_is_refused():
    path = Path(__file__).parent / "fixtures" / "mlp-version-1.ckpt"
    model = LitMLP.load_from_checkpoint(path, **WEIGHTS_ONLY)
    data, trainer = DigitsDataModule(train_size=8, batch_size=4), quiet_trainer()
    trainer.fit(model, datamodule=data, ckpt_path=path, **WEIGHTS_ONLY)
    trainer.save_checkpoint("resumed.ckpt")
    checkpoint = torch.load("resumed.ckpt", weights_only=True)
    assert checkpoint["global_step"] == 4
    assert checkpoint["dropout_seed"]["seed"] == checkpoint["DigitsDataModule"]["seed"] == 1234
    checkpoint["dropout_seed"]["version"] += 1
    with pytest.raises(ValueError, match="upgrade lightning-sdr"):
        model.on_load_checkpoint(checkpoint)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_compiled_network_is_one_graph_with_the_same_keys_and_result(monkeypatch, memory_efficient):
    graphs, compile_ = [], torch.compile

    def counting_backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda f: compile_(f, backend=counting_backend))
    torch.compiler.reset()
    states, batches = [], loader(count=8)
    for compile_network in (False, True):
        torch.manual_seed(1)
        model = LitDenseNet(
            7, memory_efficient=memory_efficient, compile_network=compile_network, **DIGITS
        )
        quiet_trainer(max_epochs=1).fit(model, batches)
        states.append(model.state_dict())
    assert len(graphs) == 1
    torch.testing.assert_close(*states)


@pytest.mark.slow
def test_small_convnet_passes_95_percent_on_digits():
    model, data, trainer = (
        LitSmallConvNet(**DIGITS),
        DigitsDataModule(),
        quiet_trainer(max_epochs=6),
    )
    trainer.fit(model, datamodule=data)
    assert trainer.test(model, datamodule=data, verbose=False)[0]["test/accuracy"] > 0.95
