"""The callback against the rule written out by hand, under each way of stepping."""

from functools import partial

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from scipy import stats
from torch.utils.data import DataLoader

from lightning_sdr import StochasticDeltaRule
from tests.callbacks.sdr_support import Probe, Stream, by_hand, fit, fp16, on, sgd, standstill
from tests.helpers import assert_same, quiet_trainer, snapshot


def every_step(steps, done):
    return True


def check(module, callback, due, **options):
    means, sigma, epsilon = by_hand(module, due, **options)
    assert_same(module.named_parameters(), means)
    assert_same(callback.sigma, sigma)
    return epsilon


@pytest.mark.parametrize(
    ("cadence", "accumulate", "due"),
    [
        ({}, 1, lambda steps, done: done in (3, 6)),
        ({"updates_per_epoch": 4}, 1, lambda steps, done: done in (2, 3, 5, 6)),
        ({"updates_per_epoch": 50}, 1, every_step),
        ({"every_n_steps": 1}, 1, every_step),
        ({"every_n_steps": 5}, 1, lambda steps, done: steps in (5, 10)),
        ({}, 2, lambda steps, done: done in (4, 6)),
        ({"every_n_steps": 1}, 4, every_step),
        ({"every_n_steps": 2}, 2, lambda steps, done: steps % 2 == 0),
    ],
)
def test_every_cadence(cadence, accumulate, due):
    module, callback = Probe(), StochasticDeltaRule(max_ratio=None, sigma_init=0.1, **cadence)
    fit(module, callback, accumulate_grad_batches=accumulate)
    epsilon = check(module, callback, due, accumulate=accumulate)
    assert stats.kstest(epsilon, "norm").pvalue > 0.001
    assert len(epsilon.unique()) > 0.99 * len(epsilon)


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True, foreach=True),
        partial(torch.optim.AdamW, lr=0.01, fused=True),
    ],
)
def test_sigma_reads_the_gradient_before_clipping_and_the_optimiser(optimizer):
    module, callback = (
        Probe(optimizer),
        StochasticDeltaRule(max_ratio=None, sigma_init=0.1, every_n_steps=1),
    )
    fit(module, callback, gradient_clip_val=0.1, validate=True, val_check_interval=2)
    check(module, callback, every_step, clip=0.1)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precisions(precision):
    module, callback = Probe(), StochasticDeltaRule(max_ratio=None, sigma_init=0.1, every_n_steps=1)
    fit(module, callback, precision=precision)
    mixed = partial(torch.autocast, "cpu", torch.bfloat16, enabled=precision == "bf16-mixed")
    check(module, callback, every_step, context=mixed)


@pytest.mark.parametrize("fused", [False, True])
def test_fp16_gradients_are_unscaled(fused):
    module = Probe(partial(torch.optim.SGD, lr=0.05, fused=fused))
    callback = StochasticDeltaRule(max_ratio=None, sigma_init=0.1, every_n_steps=1)
    fit(module, callback, plugins=fp16(256))
    half = partial(torch.autocast, "cpu", torch.float16)
    torch.testing.assert_close(
        callback.sigma, by_hand(module, every_step, context=half)[1], rtol=2e-3, atol=1e-5
    )


@pytest.mark.parametrize("fused", [False, True])
def test_an_fp16_overflow_changes_neither_mean_nor_sigma(fused):
    module = Probe(partial(torch.optim.SGD, lr=0.05, fused=fused))
    callback = StochasticDeltaRule(max_ratio=None, sigma_init=0.1, every_n_steps=1)
    fit(module, callback, plugins=fp16(2.0**60))
    module.assert_unmoved()
    assert all(sigma.eq(0.1).all() for sigma in callback.sigma.values())


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_cuda_leaves_no_noise(precision):
    module, callback = Probe(standstill), StochasticDeltaRule(every_n_steps=1)
    fit(module, callback, accelerator="cuda", precision=precision)
    module.assert_unmoved()
    assert not torch.equal(module.draws[-1]["net.0.weight"].cpu(), module.first["net.0.weight"])
    assert all(sigma.isfinite().all() for sigma in callback.sigma.values())


def test_without_noise_the_run_is_the_plain_one_dropout_included():
    modules = []
    for callbacks in ([], [StochasticDeltaRule(sigma_init=0.0, beta=0, every_n_steps=1)]):
        torch.manual_seed(3)
        modules.append(Probe(sgd, torch.nn.Dropout))
        fit(modules[-1], *callbacks, deterministic=True)
    assert_same(modules[0].state_dict(), modules[1].state_dict())


def test_start_step_counts_optimiser_steps():
    module = Probe(standstill)
    callback = StochasticDeltaRule(start_step=2, every_n_steps=1, sigma_init=1.0, beta=0)
    fit(module, callback, accumulate_grad_batches=2, max_epochs=1)
    assert module.drew_noise() == [False] * 4 + [True] * 2
    assert callback.sigma["net.2.bias"].item() == pytest.approx(0.7)


def test_a_stream_has_no_epochs_to_place_updates_in():
    stream = DataLoader(Stream(), batch_size=None)
    module = Probe()
    with pytest.raises(ValueError, match=r"no length.*every_n_steps"):
        quiet_trainer(StochasticDeltaRule(updates_per_epoch=2), limit_val_batches=0).fit(
            module, stream
        )
    assert not module.draws
    callback = StochasticDeltaRule(max_ratio=None, sigma_init=0.1, every_n_steps=4)
    quiet_trainer(callback, limit_val_batches=0).fit(module, stream)
    check(module, callback, lambda steps, done: steps % 4 == 0)


def test_by_default_a_stream_updates_sigma_every_250_steps():
    callback = StochasticDeltaRule(sigma_init=1e-3, beta=0, zeta=0.5, early_layer_factor=1)
    trainer = quiet_trainer(callback, limit_val_batches=0)
    trainer.fit(Probe(standstill), (index for index in range(520)))
    assert callback.sigma["net.0.bias"].tolist() == pytest.approx([0.25e-3] * 8)


def test_a_limited_stream_has_a_length():
    module, callback = Probe(), StochasticDeltaRule(max_ratio=None, sigma_init=0.1)
    trainer = quiet_trainer(callback, limit_train_batches=6, limit_val_batches=0)
    trainer.fit(module, DataLoader(Stream(), batch_size=None))
    check(module, callback, lambda steps, done: done in (3, 6))


@pytest.mark.parametrize(
    "options",
    [
        {"updates_per_epoch": 2, "every_n_steps": 1},
        {"updates_per_epoch": 0},
        {"every_n_steps": 0},
        {"start_step": -1},
    ],
)
def test_a_bad_cadence_is_an_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        StochasticDeltaRule(**options)


def test_a_users_draws_do_not_disturb_training():
    runs = []
    for peek in (False, True):
        callback = StochasticDeltaRule(max_ratio=None)

        def sample(trainer, module, callback=callback):
            means = snapshot(module.named_parameters())
            with torch.inference_mode(), callback.sampled():
                assert not torch.equal(module.net[0].weight, means["net.0.weight"])

        extra = [on("on_validation_batch_end", sample)] if peek else []
        runs.append(Probe())
        fit(runs[-1], callback, *extra, validate=True, num_sanity_val_steps=1)
    assert_same(runs[0].state_dict(), runs[1].state_dict())


def test_figures_and_histograms_reach_the_loggers():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    module, callback = Probe(), StochasticDeltaRule(log_histograms=True)
    board, table = TensorBoardLogger("board"), CSVLogger("table")
    trainer = fit(module, callback, logger=[board, table], log_every_n_steps=4)
    events = EventAccumulator(board.log_dir, {"histograms": 0}).Reload()
    zetas = {event.step: event.value for event in events.Scalars("sdr/zeta")}
    assert zetas == pytest.approx({3: 0.7, 6: 0.7, 7: 0.7 / 1.1, 11: 0.7 / 1.1, 12: 0.7 / 1.1})
    sigma = torch.cat([s.flatten() for s in callback.sigma.values()])
    ratio = sigma.norm() / torch.nn.utils.parameters_to_vector(module.parameters()).norm()
    assert events.Scalars("sdr/sigma_mean")[-1].value == pytest.approx(sigma.mean().item(), 1e-5)
    torch.testing.assert_close(trainer.callback_metrics["sdr/noise_to_weight"], ratio.detach())
    assert len(events.Histograms("sdr/sigma/net.0.weight")) == 2
    assert "sdr/noise_to_weight" in table.experiment.metrics_keys
