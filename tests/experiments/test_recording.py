from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_sdr import EvolutionalDropoutCallback, StochasticDeltaRule
from lightning_sdr.experiments.judge.curves import with_histories
from lightning_sdr.experiments.records import HISTORY, ArmResult, History
from lightning_sdr.experiments.run.recording import Recorder, sigma_histogram
from tests.experiments.own_code import Points, Regressor, Sums
from tests.helpers import WEIGHTS_ONLY, quiet_trainer


def test_the_history_holds_what_the_run_did():
    rule, dropout = StochasticDeltaRule(sigma_init=0.012, zeta=0.9), EvolutionalDropoutCallback()
    trainer, model = (
        quiet_trainer(rule, dropout, Recorder("run"), num_sanity_val_steps=1),
        Regressor(),
    )
    trainer.fit(model, Sums())
    validation, ratio = trainer.callback_metrics["val_mse"], rule.summary()["noise_to_weight"]
    (tested,) = trainer.test(model, Sums(), verbose=False)
    history = HISTORY.contents(HISTORY.read(Path("run/history.json")))

    assert set(history["curves"]) == {"train/loss", "val/mse", "noise_to_weight"}
    assert [point[:2] for point in history["curves"]["val/mse"]] == [[3, 1], [6, 2]]
    assert history["curves"]["val/mse"][-1][2] == pytest.approx(validation.item())
    assert history["curves"]["noise_to_weight"][-1][2] == pytest.approx(ratio)
    assert history["test"] == {"mse": tested["test_mse"]}
    # log10(0.012) lies in the bin from -2 to -1.8.
    assert history["sigma"]["start"][50] == 1 > history["sigma"]["end"][50]
    ((layer, probabilities),) = dropout.probabilities.items()
    expected = (16 * probabilities).sort().values[[1, 8, 14]].tolist()
    assert history["probabilities"][layer][-1][2:] == pytest.approx(expected)


def test_the_training_loss_is_the_epochs_mean_under_accumulation_too():
    model, points, recorder = Regressor(rate=0, lr=0), Points(0, 48), Recorder()
    trainer = quiet_trainer(recorder, max_epochs=1, accumulate_grad_batches=2, limit_val_batches=0)
    trainer.fit(model, Sums(jitter=0))
    loss = (model(points.inputs) - points.targets).square().mean().item()
    assert recorder.history.curves == {"train/loss": [(3, 1, pytest.approx(loss))]}


def test_a_resumed_fit_continues_the_curves():
    saver = ModelCheckpoint("first", save_on_train_epoch_end=True)
    quiet_trainer(Recorder("run"), saver, max_epochs=1).fit(Regressor(), Sums())
    trainer = quiet_trainer(Recorder("run"), ModelCheckpoint("first"))
    with pytest.warns(UserWarning, match="exists and is not empty"):
        trainer.fit(Regressor(), Sums(), ckpt_path=saver.best_model_path, **WEIGHTS_ONLY)
    curves = HISTORY.contents(HISTORY.read(Path("run/history.json")))["curves"]
    assert [point[:2] for point in curves["train/loss"]] == [[3, 1], [6, 2]]


def test_a_stream_of_unknown_length_is_drawn_by_step():
    stream = ((torch.randn(8, 4), torch.randn(8)) for _ in range(100))
    recorder = Recorder()
    trainer = quiet_trainer(recorder, max_steps=6, val_check_interval=2)
    trainer.fit(Regressor(), stream, DataLoader(Points(1, 8), batch_size=8))
    drawn = with_histories(ArmResult("fit"), [recorder.history], 10)
    assert (drawn.axis, drawn.curves["val/mse"].x) == ("step", [2, 4, 6])


def test_long_curves_are_thinned_to_their_mean_and_range():
    curves = [{"c": [(n, n, n * k) for n in range(1, 1002)]} for k in (1, 2, 6)]
    histories = [History(1001, 1001, 0, curve, {}, {}, {}) for curve in curves]
    band = with_histories(ArmResult("fit"), histories, 3).curves["c"]
    assert (band.x, band.mean) == ([1, 501, 1001], [3, 1503, 3003])
    assert (band.low, band.high) == ([1, 501, 1001], [6, 3006, 6006])


def test_a_huge_sigma_is_sampled_but_still_counts_by_its_size():
    rows = torch.tensor([[0.012], [0.012], [0.012], [0.12]]).expand(4, 10**9)
    shares = sigma_histogram([rows, torch.zeros(100)])
    assert (shares[0], shares[50], shares[55]) == pytest.approx((0, 0.75, 0.25), abs=1e-3)
