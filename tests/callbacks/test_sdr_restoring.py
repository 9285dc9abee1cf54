"""Nothing outside a step sees a draw, however the step ends."""

import os
import signal

import pytest
import torch
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
)
from torch import nn

from lightning_sdr import StochasticDeltaRule
from tests.callbacks.sdr_support import (
    EndsEpochsEarly,
    Probe,
    SkipsSteps,
    Witness,
    constant_averaging,
    fit,
    loader,
    on,
    standstill,
    weights_in,
)
from tests.helpers import assert_same, snapshot


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("module_class", [Probe, SkipsSteps, EndsEpochsEarly])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_callbacks_listed_earlier_see_the_means(module_class, accumulate):
    module = module_class(standstill)
    saver = ModelCheckpoint(".", "end", save_on_train_epoch_end=True)
    callbacks = [Witness(), StochasticDeltaRule(max_ratio=None), saver]
    trainer = fit(module, *callbacks, validate=True, accumulate_grad_batches=accumulate)
    assert all(module.drew_noise())
    module.assert_unmoved()
    assert trainer.callbacks == callbacks
    assert not module._state_dict_hooks
    if saver.best_model_path:
        module.assert_unmoved(weights_in(saver.best_model_path))


@pytest.mark.filterwarnings("ignore:.*fit.ckpt_path=")
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("hook", ["on_before_zero_grad", "on_before_backward"])
def test_an_exception_leaves_the_means(error, hook):
    def fail(trainer, module):
        assert module.drew_noise() == [True]
        raise error

    module, handler = Probe(standstill), signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit if error is KeyboardInterrupt else error):
        fit(
            module,
            Witness(),
            StochasticDeltaRule(max_ratio=None),
            on(hook, fail),
            OnExceptionCheckpoint("."),
        )
    signal.signal(signal.SIGINT, handler)
    module.assert_unmoved()
    module.assert_unmoved(weights_in("on_exception.ckpt"))


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_signal_handler_that_saves_inside_a_step_gets_the_means(weights_only):
    def interrupt(trainer, module):
        drawn = snapshot(module.named_parameters())
        old = signal.signal(
            signal.SIGUSR1, lambda *_: trainer.save_checkpoint("signal.ckpt", weights_only)
        )
        os.kill(os.getpid(), signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, old)
        assert_same(module.named_parameters(), drawn)

    module = Probe(standstill)
    fit(
        module,
        StochasticDeltaRule(max_ratio=None),
        on("on_before_backward", interrupt),
        max_steps=2,
    )
    assert all(module.drew_noise())
    module.assert_unmoved(weights_in("signal.ckpt"))


@pytest.mark.parametrize("module_class", [Probe, EndsEpochsEarly])
def test_an_average_listed_first_holds_no_noise(module_class):
    module = module_class(standstill)
    fit(module, constant_averaging(), StochasticDeltaRule(max_ratio=None))
    module.assert_unmoved()


def test_swa_measures_batch_norm_without_noise():
    module = Probe(standstill, lambda: nn.BatchNorm1d(8))
    swa = StochasticWeightAveraging(1e-30, swa_epoch_start=1)
    fit(module, swa, StochasticDeltaRule(max_ratio=None))
    assert module.drew_noise() == [True] * 12 + [False] * 6
    torch.testing.assert_close(dict(module.named_parameters()), module.first, rtol=0, atol=1e-20)


def test_prediction_and_export_see_the_means_unless_the_user_samples():
    class Predicts(Probe):
        def predict_step(self, batch):
            self.assert_unmoved()
            with callback.sampled():
                return self.net[0].weight.clone()

    module, callback = Predicts(standstill), StochasticDeltaRule(max_ratio=None)
    trainer = fit(module, callback)
    first, second, *_ = trainer.predict(module, loader())
    assert not torch.equal(first, second)
    exported = torch.export.export(module.net, (torch.zeros(1, 5),))
    module.assert_unmoved({f"net.{name}": value for name, value in exported.state_dict.items()})
