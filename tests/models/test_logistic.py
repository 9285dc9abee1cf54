import math
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import dump_svmlight_file
from torch.nn import functional as F

from lightning_sdr.callbacks.evolutional_dropout import EvolutionalDropoutCallback
from lightning_sdr.callbacks.stochastic_delta_rule import StochasticDeltaRule
from lightning_sdr.data import LibSVMDataModule
from lightning_sdr.models import LitLogisticRegression
from tests.helpers import WEIGHTS_ONLY, quiet_trainer

KINDS = ["standard", "uniform", "data-dependent"]
FIXTURE = Path(__file__).parents[1] / "fixtures" / "logistic-v1.ckpt"


def sparse_problem(rows=60, width=12, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, width, generator=generator) * torch.linspace(0.2, 2, width)
    x *= torch.rand(rows, width, generator=generator) < 0.4
    x[3] = 0
    return x, (x.sum(dim=1) > 0).long()


def batches(x, y, size):
    pairs = [
        (rows.to_sparse(), labels)
        for rows, labels in zip(x.split(size), y.split(size), strict=True)
    ]
    return torch.utils.data.DataLoader(pairs, batch_size=None)


def file_data(**options):
    x, y = sparse_problem()
    dump_svmlight_file(x.numpy(), y.numpy(), "rows.svm", zero_based=False)
    return LibSVMDataModule(train_file="rows.svm", batch_size=10, **options)


def plain_loop(x, y, step_size):
    """Equation 6 on dense rows, by autograd. Returns the last iterate and the mean of w1 … wn."""
    w, iterates = torch.zeros(x.shape[1], dtype=torch.float64, requires_grad=True), []
    for row, label in zip(x.double(), y, strict=True):
        iterates.append(w.detach().clone())
        loss = torch.log1p(torch.exp(-(2 * label - 1) * (w @ row)))
        w = w - step_size * torch.autograd.grad(loss, w)[0]
    return w.detach(), torch.stack(iterates).mean(dim=0)


def record_inputs(model, monkeypatch):
    """Collect the dense rows that the steps see, after dropout."""
    seen, learn = [], model.linear.learn

    def recording(rows, values, *rest):
        dense = torch.zeros(rows.shape, dtype=torch.float64)
        seen.append(dense.index_put_(tuple(rows.indices()), values))
        return learn(rows, values, *rest)

    monkeypatch.setattr(model.linear, "learn", recording)
    return seen


def both_iterates(model):
    return tuple(model.linear.weights(name, slice(None)) for name in ("last", "averaged"))


@pytest.mark.parametrize(("seed", "batch_size"), [(0, 1), (1, 7), (2, 60)])
def test_any_batch_size_takes_the_steps_of_the_plain_loop(seed, batch_size):
    x, y = sparse_problem(seed=seed)
    model = LitLogisticRegression(num_features=12, learning_rate=0.3)
    quiet_trainer().fit(model, batches(x, y, batch_size))
    expected = plain_loop(x.repeat(2, 1), y.repeat(2), 0.3)
    torch.testing.assert_close(both_iterates(model), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_takes_the_plain_loops_steps_on_the_masked_rows(kind, monkeypatch):
    x, y = sparse_problem()
    model = LitLogisticRegression(num_features=12, dropout=0.5, dropout_kind=kind)
    seen = record_inputs(model, monkeypatch)
    quiet_trainer().fit(model, batches(x, y, 25))
    masked = torch.cat(seen)
    assert not torch.equal(masked[:60], masked[60:])
    expected = plain_loop(masked, y.repeat(2), 0.1)
    torch.testing.assert_close(both_iterates(model), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_masks_have_the_papers_mean_and_covariance(kind, monkeypatch):
    two_rows = torch.tensor([[1.0, 0, 2, 0.5, 0, 0, 0, 0], [0, 1, 1, 0, 1, 2, 1, 1]])
    x, y = two_rows.repeat(10_000, 1), torch.arange(20_000) % 2
    model = LitLogisticRegression(num_features=8, dropout=0.25, dropout_kind=kind)
    seen = record_inputs(model, monkeypatch)
    quiet_trainer(max_epochs=1).fit(model, batches(x, y, 5000))

    row, draws, k = two_rows[0].double(), torch.cat(seen)[::2], 6
    roots = two_rows.square().mean(dim=0).sqrt()
    p = roots / roots.sum() if kind == "data-dependent" else torch.full((8,), 1 / 8)
    covariance = (torch.diag(row**2 / p) - torch.outer(row, row)) / k
    if kind == "standard":
        covariance = torch.diag(row**2 * 0.25 / 0.75)
    torch.testing.assert_close(draws.mean(dim=0), row, rtol=0.05, atol=0)
    torch.testing.assert_close(draws.T.cov(), covariance, rtol=0.06, atol=0.06)


@pytest.mark.parametrize("kind", KINDS)
def test_rate_one_drops_everything(kind):
    model = LitLogisticRegression(num_features=12, dropout=1, dropout_kind=kind)
    quiet_trainer(max_epochs=1).fit(model, batches(*sparse_problem(), 60))
    assert not model.weight.any()


@pytest.mark.parametrize("iterate", ["last", "averaged"])
def test_scores_and_predictions_are_those_of_the_dense_formula(iterate):
    x, y = sparse_problem()
    model = LitLogisticRegression(num_features=12, learning_rate=1.0, dropout=0.5, iterate=iterate)
    trainer = quiet_trainer()
    trainer.fit(model, batches(x, y, 25))
    (scores,) = trainer.test(model, batches(x, y, 25), verbose=False)
    for name, w in zip(("last", "averaged"), both_iterates(model), strict=True):
        logits = x.double() @ w
        accuracy = ((logits > 0) == y).double().mean()
        loss = F.softplus(-(2 * y - 1) * logits).mean()
        for suffix in [f"_{name}", *([""] if name == iterate else [])]:
            assert scores[f"test/accuracy{suffix}"] == pytest.approx(accuracy.item(), rel=1e-5)
            assert scores[f"test/loss{suffix}"] == pytest.approx(loss.item(), rel=1e-5)
    odds = (x.double() @ model.weight).sigmoid()
    predicted = torch.cat(trainer.predict(model, batches(x, y, 25)))
    torch.testing.assert_close(predicted, torch.stack([1 - odds, odds], dim=1))
    torch.testing.assert_close(model(x), model(x.to_sparse()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step", [5, 7], ids=["end of an epoch", "inside an epoch"])
@pytest.mark.filterwarnings("ignore:Checkpoint directory .* is not empty")
def test_resume_is_exact_even_under_another_seed(kind, step):
    whole = LitLogisticRegression(dropout=0.5, dropout_kind=kind)
    inside = {"every_n_train_steps": 1} if step == 7 else {}

    def trainer():
        saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, **inside)
        return quiet_trainer(saver, max_epochs=3)

    trainer().fit(whole, file_data())
    torch.manual_seed(99)
    resumed = LitLogisticRegression(dropout=0.5, dropout_kind=kind)
    path = f"saved/step={step}.ckpt"
    trainer().fit(resumed, file_data(), ckpt_path=path, **WEIGHTS_ONLY)
    assert resumed.linear.num_updates == 3 * 43
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_masks_follow_the_seed_and_leave_the_global_generator_alone():
    def weights(seed):
        model, data = LitLogisticRegression(dropout=0.5, dropout_kind="uniform"), file_data()
        before = torch.manual_seed(seed).get_state()
        quiet_trainer().fit(model, data)
        assert torch.equal(torch.get_rng_state(), before)
        return model.weight

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def test_a_checkpoint_knows_the_width_that_came_from_the_data():
    model, trainer = LitLogisticRegression(learning_rate=np.float64(0.5)), quiet_trainer()
    trainer.fit(model, file_data(val_fraction=0))
    trainer.save_checkpoint("model.ckpt")
    loaded = LitLogisticRegression.load_from_checkpoint("model.ckpt", **WEIGHTS_ONLY)
    assert loaded.num_features == 12
    assert torch.equal(loaded.weight, model.weight)
    fresh = LitLogisticRegression()
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh.weight, model.weight)


def test_the_first_checkpoint_format_loads():
    # Saved after a step of size 1 on the row (1, 0) with label 1, then on (0, 2) with label 0.
    model = LitLogisticRegression.load_from_checkpoint(FIXTURE, **WEIGHTS_ONLY)
    assert [w.tolist() for w in both_iterates(model)] == [[0.5, -1.0], [0.25, 0.0]]


def test_another_optimiser_is_refused_rather_than_ignored():
    model = LitLogisticRegression()
    model.configure_optimizers = lambda: torch.optim.Adam(model.parameters())
    with pytest.raises(ValueError, match="plain SGD"):
        quiet_trainer().fit(model, file_data())


def test_a_huge_step_size_stays_finite():
    model, trainer = LitLogisticRegression(learning_rate=1e6), quiet_trainer()
    trainer.fit(model, file_data())
    assert math.isfinite(trainer.callback_metrics["val/loss"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 2, "strategy": "ddp"}, "devices=1"),
        ({"precision": "bf16-true"}, "precision must be"),
        ({"accumulate_grad_batches": 2}, "accumulate_grad_batches"),
        ({"gradient_clip_val": 1.0}, "gradient_clip_val"),
        ({"callbacks": StochasticDeltaRule}, "StochasticDeltaRule cannot"),
        ({"callbacks": EvolutionalDropoutCallback}, "EvolutionalDropoutCallback cannot"),
    ],
)
def test_trainers_that_cannot_work_are_refused(options, message):
    options = dict(options)
    model = LitLogisticRegression(num_features=3)
    model.trainer = quiet_trainer(options.pop("callbacks", Callback)(), **options)
    with pytest.raises(ValueError, match=message):
        model.setup("fit")


@pytest.mark.parametrize(
    ("width", "offset", "message"),
    [(None, 0, "num_features must be given"), (13, 0, "13 features"), (12, -1, "0 or 1")],
)
def test_data_that_does_not_fit_is_refused(width, offset, message):
    x, y = sparse_problem()
    with pytest.raises(ValueError, match=message):
        quiet_trainer().fit(LitLogisticRegression(num_features=width), batches(x, y + offset, 60))


@pytest.mark.parametrize(
    "bad",
    [
        {"dropout": 2},
        {"dropout_kind": "x"},
        {"iterate": "x"},
        {"learning_rate": 0},
        {"num_features": 0},
    ],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must be"):
        LitLogisticRegression(**bad)
