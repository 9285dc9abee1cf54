import random
import subprocess
import sys
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_sdr import (
    EvolutionalDropoutCallback,
    RelativeNoise,
    Rounding,
    StochasticDeltaRule,
    WeightNoiseCallback,
)
from tests.callbacks.sdr_support import (
    BATCHES,
    Manual,
    Probe,
    assert_ends_as_released,
    fit,
    fp16,
    loader,
    on,
)
from tests.helpers import FIXTURES, assert_same, needs, quiet_trainer, snapshot
from tests.noise.support import assert_opened_whole


class Stop(Exception):
    pass


class Ledger(Callback):
    """Notes μ after each optimiser step, and expects it in every hook outside a step."""

    def on_train_start(self, trainer, module):
        def note(*_):
            self.means = snapshot(module.named_parameters())

        note()
        trainer.optimizers[0].register_step_post_hook(note)

    def look(self, trainer, module, *_, **__):
        assert_same(module.named_parameters(), self.means)

    on_train_batch_end = on_train_epoch_end = on_validation_start = on_exception = look
    on_before_optimizer_step = on_train_end = look


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 150))]
)
def test_any_options_and_any_interruption_resume_exactly_and_save_no_noise(seed):
    rng = random.Random(seed)
    accumulate = rng.choice([1, 1, 2, 4])
    precision = rng.choice(["32-true", "bf16-mixed", "bf16-true", "64-true", "16-mixed"])
    options = {
        "max_epochs": 3,
        "accumulate_grad_batches": accumulate,
        "gradient_clip_val": rng.choice([None, 0.2]),
        "validate": rng.random() < 0.5,
        "val_check_interval": rng.choice([1.0, 4]),
    }
    settings = {
        "distribution": rng.choice(["gaussian", "gamma", torch.distributions.Laplace(0.0, 1.0)]),
        "anneal": rng.choice(["hyperbolic", "power"]),
        "start_step": rng.choice([0, 0, 3]),
        **rng.choice([{}, {"every_n_steps": 1}, {"every_n_steps": 4}, {"updates_per_epoch": 3}]),
        **rng.choice([{}, {"noise_ratio": 0.2}, {"noise_ratio": 0.2, "ramp_epochs": 2}]),
    }
    gentle_sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.01)
    optimizer = rng.choice([gentle_sgd, partial(torch.optim.Adam, lr=0.01)])
    with_dropout = rng.random() < 0.5
    hook = rng.choice(["on_before_backward", "on_train_batch_end", "on_train_epoch_end"])
    # Accumulated gradients are not saved, so a run can be cut only between windows.
    starts = range(0, BATCHES, accumulate)
    batch = {
        "on_before_backward": rng.choice(starts),
        "on_train_batch_end": min(rng.choice(starts) + accumulate, BATCHES) - 1,
        "on_train_epoch_end": BATCHES - 1,
    }[hook]
    place = (rng.randrange(2), batch)

    def run(run_seed, *extra, **more):
        torch.manual_seed(run_seed)
        module = Probe(optimizer, nn.Dropout if with_dropout else nn.Tanh)
        if precision == "64-true":
            module.double()  # Lightning loads a checkpoint before it casts the model.
        callbacks = [StochasticDeltaRule(**settings)]
        callbacks += [EvolutionalDropoutCallback()] if with_dropout else []
        more |= {"plugins": fp16(2.0**17)} if precision == "16-mixed" else {"precision": precision}
        fit(module, *extra, *callbacks, **options, **more)
        return module, callbacks[0]

    def save_and_stop(trainer, module):
        if (trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_idx) == place:
            trainer.save_checkpoint("cut.ckpt")
            raise Stop

    unbroken, unbroken_callback = run(1, Ledger())
    ledger = Ledger()
    with pytest.raises(Stop):
        run(1, ledger, on(hook, save_and_stop))
    assert_same(torch.load("cut.ckpt", weights_only=True)["state_dict"], ledger.means)
    resumed, resumed_callback = run(2, Ledger(), ckpt_path="cut.ckpt")
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert_same(resumed_callback.sigma, unbroken_callback.sigma)


def test_manual_optimisation_resumes_exactly():
    def save(trainer, module):
        trainer.save_checkpoint(f"step={trainer.global_step}.ckpt")

    make = partial(Manual, raw=False, closure=None)
    unbroken, callback = make(), StochasticDeltaRule(every_n_steps=3)
    fit(unbroken, callback, on("on_train_batch_end", save))
    resumed, again = make(), StochasticDeltaRule(every_n_steps=3)
    fit(resumed, again, ckpt_path="step=8.ckpt")
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert_same(again.sigma, callback.sigma)


@pytest.mark.filterwarnings("ignore:.*fit.ckpt_path=")
def test_an_exception_checkpoint_repeats_the_broken_step():
    def fail(trainer, module):
        if trainer.global_step == 8:
            raise Stop

    unbroken, resumed = Probe(), Probe()
    fit(unbroken, StochasticDeltaRule())
    with pytest.raises(Stop):
        fit(
            Probe(),
            StochasticDeltaRule(),
            on("on_before_backward", fail),
            OnExceptionCheckpoint("."),
        )
    fit(resumed, StochasticDeltaRule(), ckpt_path="on_exception.ckpt")
    assert_same(resumed.state_dict(), unbroken.state_dict())


def test_a_second_fit_goes_on_and_another_model_starts_again():
    unbroken, callback = Probe(), StochasticDeltaRule()
    fit(unbroken, callback)
    expected = snapshot(callback.sigma)
    module = Probe()
    trainer = fit(module, callback, max_epochs=1)
    optimizer = trainer.optimizers[0]
    module.optimizer = lambda _: optimizer
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader(), loader())
    assert_same(module.state_dict(), unbroken.state_dict())
    assert_same(callback.sigma, expected)


def test_a_checkpoint_without_sigma_starts_fresh_and_says_so():
    fit(Probe(), max_epochs=1).save_checkpoint("plain.ckpt")
    callback = StochasticDeltaRule(sigma_init=1.0, beta=0, anneal="constant", start_step=5)
    with pytest.warns(UserWarning, match="no σ.*starts fresh"):
        fit(Probe(), callback, ckpt_path="plain.ckpt")
    assert callback.sigma["net.2.bias"].item() == pytest.approx(0.7**2)


def test_sigma_that_does_not_fit_names_the_parameter():
    fit(Probe(), StochasticDeltaRule(), max_epochs=1).save_checkpoint("all.ckpt")
    with pytest.raises(ValueError, match=r"'net\.0\.bias'"):
        fit(Probe(), StochasticDeltaRule(exclude="*0.bias"), ckpt_path="all.ckpt")


def test_a_newer_format_says_so():
    with pytest.raises(ValueError, match=r"newer.*upgrade"):
        StochasticDeltaRule().load_state_dict({"version": 4})


def test_format_1_opens_whole_and_trains_on():
    path = FIXTURES / "sdr_v1.ckpt"
    saved = torch.load(path, weights_only=True)["callbacks"]["StochasticDeltaRule"]
    module, callback, seen = Probe(), StochasticDeltaRule(max_ratio=None), {}
    look = on("on_train_start", lambda *_: seen.update(callback.state_dict()))
    fit(module, callback, look, ckpt_path=path)
    assert_opened_whole(seen, saved)
    assert len(module.draws) == 2 * BATCHES - 4
    assert_ends_as_released("sdr", module, callback)


@pytest.mark.parametrize(
    ("name", "make", "hidden"),
    [
        ("sdr_as_printed", partial(StochasticDeltaRule, max_ratio=None), nn.Tanh),
        (
            "relative_noise",
            partial(WeightNoiseCallback, RelativeNoise(0.2)),
            partial(nn.BatchNorm1d, 8),
        ),
        (
            "rounding",
            partial(WeightNoiseCallback, Rounding(3, grid="signed", scale_gradient=True)),
            nn.Tanh,
        ),
    ],
)
def test_format_2_opens_whole_and_ends_as_its_release_did(name, make, hidden):
    path, module, callback, seen = FIXTURES / f"{name}_v2.ckpt", Probe(hidden=hidden), make(), {}
    look = on("on_train_start", lambda *_: seen.update(callback.state_dict()))
    fit(module, callback, look, ckpt_path=path)
    assert_opened_whole(seen, torch.load(path, weights_only=True)["callbacks"][callback.state_key])
    end = torch.load(FIXTURES / "ends_v2.pt", weights_only=True)[name]["weights"]
    with callback.exact():
        for key, parameter in module.named_parameters():
            torch.testing.assert_close(parameter, end[key])


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_run_goes_on_within_the_bounds(version):
    module, callback = Probe(), StochasticDeltaRule()
    fit(module, callback, ckpt_path=FIXTURES / f"sdr_v{version}.ckpt")
    stored = callback.state_dict()["sigma"]
    for name, weight in module.named_parameters():
        assert callback.sigma[name].min() > 0
        assert (callback.sigma[name] <= 0.2 * weight.abs()).all()
    assert (callback.sigma["net.0.weight"] < stored["net.0.weight"]).any()


def test_evaluation_reads_sigma_from_a_checkpoint():
    trained = StochasticDeltaRule()
    fit(Probe(), trained).save_checkpoint("end.ckpt")
    callback = StochasticDeltaRule()
    with pytest.raises(RuntimeError, match=r"no σ.*ddp_spawn"):
        _ = callback.sigma
    quiet_trainer(callback).validate(Probe(), loader(), ckpt_path="end.ckpt", verbose=False)
    assert_same(callback.sigma, trained.sigma)


@pytest.mark.slow
def test_a_checkpoint_loads_without_this_package():
    callbacks = StochasticDeltaRule(distribution=torch.distributions.Laplace(0.0, 1.0), name="a")
    trainer = fit(Probe(hidden=nn.Dropout), callbacks, EvolutionalDropoutCallback())
    trainer.save_checkpoint("both.ckpt")
    script = (
        "import sys, torch; sys.modules['lightning_sdr'] = None;"
        "print(len(torch.load('both.ckpt', weights_only=True)['callbacks']))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "2"


@needs("lightning", "2.6")
def test_the_tuner_leaves_the_run_as_it_would_have_been():
    class Tunable(Probe):
        lr, batch_size = 0.05, 1

        def train_dataloader(self):
            return loader()

    plain, tuned = Tunable(), Tunable()
    quiet_trainer(StochasticDeltaRule(seed=0), limit_val_batches=0).fit(plain)
    trainer = quiet_trainer(StochasticDeltaRule(seed=0), limit_val_batches=0)
    Tuner(trainer).lr_find(tuned, num_training=20, max_lr=0.01, update_attr=False)
    Tuner(trainer).scale_batch_size(tuned, max_trials=1)
    trainer.fit(tuned)
    assert_same(tuned.state_dict(), plain.state_dict())
