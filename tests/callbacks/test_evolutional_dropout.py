import copy
import dataclasses

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_sdr.callbacks.evolutional_dropout import EvolutionalDropoutCallback
from lightning_sdr.dropout import EvolutionalDropout
from tests.callbacks.sdr_support import Probe, loader
from tests.helpers import FIXTURES, averaging_callback, quiet_trainer


class Steps:
    """Every batch is the same, so that only the masks tell the steps apart."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 1))
        self.learning_rate = 0.01
        self.masks = []

    def training_step(self, x):
        hidden = self.net[:2](x)
        self.masks.append(hidden.ne(0).tolist())
        return self.net[2](hidden).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)

    def train_dataloader(self):
        batches = [torch.linspace(-1, 1, 32).view(8, 4)] * 4
        return DataLoader(batches, batch_size=None, generator=torch.Generator())


class Model(Steps, pl.LightningModule):
    pass


def fit(model=None, *others, seed=0, ckpt_path=None, callback=None, **options):
    model, callback = model or Model(), callback or EvolutionalDropoutCallback()
    torch.manual_seed(seed)
    quiet_trainer(callback, *others, **options).fit(model, ckpt_path=ckpt_path)
    return model, callback


def sampler_of(module):
    """Tell the sampler from its masks, on one large unit among small ones."""
    x = torch.tensor([1e4] + [1.0] * 19).repeat(500, 1)
    with torch.random.fork_rng(devices=[]):
        largest = (copy.deepcopy(module).train()(x) / x)[:, 0]
    return "bernoulli" if largest.eq(1).all() else "multinomial" if largest.all() else "standard"


def test_dropout_is_evolutional_during_the_fit_only_and_that_is_said_once(monkeypatch):
    model, seen = Model(), []
    original = model.net[1]
    watch = LambdaCallback(on_train_batch_start=lambda *_: seen.append(sampler_of(model.net[1])))
    said = []
    monkeypatch.setattr("lightning_sdr.callbacks.evolutional_dropout.rank_zero_info", said.append)
    fit(model, watch)
    assert seen == ["bernoulli"] * 8
    assert model.net[1] is original
    assert sampler_of(original) == "standard"
    assert said == ["Evolutional dropout replaced net.1 (p=0.5)."]


def test_probabilities_are_those_of_the_latest_batch():
    model = Model()
    model.learning_rate = 0.0
    assert EvolutionalDropoutCallback().probabilities == {}
    _, callback = fit(model)
    norms = model.net[0](next(iter(model.train_dataloader()))).norm(dim=0)
    torch.testing.assert_close(callback.probabilities, {"net.1": norms / norms.sum()})


def test_model_s_own_evolutional_layers_are_followed_too():
    model = Model()
    model.net[1] = EvolutionalDropout()
    assert list(fit(model)[1].probabilities) == ["net.1"]


def test_masks_follow_the_seed_and_never_repeat():
    model = Model()
    first, again, other = (fit(copy.deepcopy(model), seed=seed)[0].masks for seed in [1, 1, 2])
    assert first == again
    assert len({str(mask) for mask in first + other}) == 16


def test_a_later_fit_draws_new_masks():
    model = Model()
    for _ in range(2):
        quiet_trainer(EvolutionalDropoutCallback(), max_epochs=1).fit(model)
    assert len({str(mask) for mask in model.masks}) == 8


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before the epoch")
@pytest.mark.filterwarnings("ignore:Be aware that.*ModelCheckpoint")
@pytest.mark.parametrize("step", [3, 4, 6])
def test_resume_continues_the_masks_whatever_the_new_seed(step):
    saves = ModelCheckpoint("saves", "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken, _ = fit(Model(), saves, seed=1)
    resumed, _ = fit(Model(), seed=2, ckpt_path=f"saves/step={step}.ckpt")
    assert resumed.masks == unbroken.masks[step:]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


def samplers_used(**options):
    model, seen = Model(), set()
    watch = LambdaCallback(on_train_batch_start=lambda *_: seen.add(sampler_of(model.net[1])))
    return seen, fit(model, watch, **options)[1].state_dict()


@pytest.mark.parametrize(
    ("version", "given", "used", "stored"),
    [
        (1, None, "bernoulli", None),
        (1, "multinomial", "multinomial", "multinomial"),
        (2, None, "bernoulli", None),
    ],
)
def test_stored_checkpoints_continue_with_the_default_unless_a_sampler_is_named(
    version, given, used, stored
):
    path = FIXTURES / f"evolutional-dropout-v{version}.ckpt"
    seen, state = samplers_used(ckpt_path=path, callback=EvolutionalDropoutCallback(sampler=given))
    assert seen == {used}
    assert state == {"version": 2, "seed": 1234, "sampler": stored}


def test_a_named_sampler_outlasts_a_resume_but_not_a_new_fit():
    named, callback = (
        EvolutionalDropoutCallback(sampler="multinomial"),
        EvolutionalDropoutCallback(),
    )
    fit(None, ModelCheckpoint("saves", "named"), callback=named)
    with pytest.warns(UserWarning, match="ModelCheckpoint"):
        seen, state = samplers_used(ckpt_path="saves/named.ckpt", max_epochs=3, callback=callback)
    assert (seen, state["sampler"]) == ({"multinomial"}, "multinomial")
    assert samplers_used(callback=callback)[0] == {"bernoulli"}


@pytest.mark.parametrize(
    "field", dataclasses.fields(EvolutionalDropoutCallback), ids=lambda f: f.name
)
def test_assigning_to_a_field_works_or_is_refused(field):
    callback = EvolutionalDropoutCallback()
    if field.name == "log_histograms":
        callback.log_histograms = True
        with pytest.warns(UserWarning, match="without a TensorBoardLogger"):
            fit(callback=callback)
    else:
        with pytest.raises(AttributeError, match=f"{field.name} cannot be changed"):
            setattr(callback, field.name, 0.1)
        assert getattr(callback, field.name) is None


@pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore:.*to_torchscript.*")
@pytest.mark.parametrize("method", ["script", "trace"])
def test_a_model_with_a_scripted_part_is_exported_during_the_fit(method):
    class Exporting(Model):
        def forward(self, x):
            return self.net(x)

        def on_train_epoch_end(self):
            exported = self.to_torchscript(method=method, example_inputs=x)
            torch.testing.assert_close(exported(x), self.net[2](self.net[0](x)))
            seen.append(sampler_of(self.net[1]))

    model, x, seen = Exporting(), torch.randn(3, 4), []
    model.net[0] = torch.jit.script(model.net[0])
    fit(model)
    assert seen == ["bernoulli"] * 2


def test_newer_format_is_refused():
    with pytest.raises(ValueError, match="version 3, newer than the 2 that this release reads"):
        EvolutionalDropoutCallback().load_state_dict({"version": 3})


@pytest.mark.parametrize("ending", ["finish", "no loss", "skip", "error", "interrupt"])
@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_generator_and_model_are_put_back_however_a_batch_ends(ending):
    class Ending(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if ending == "skip" and batch_idx == 1 else None

        def training_step(self, x):
            loss = super().training_step(x)
            if ending in ("error", "interrupt"):
                raise KeyboardInterrupt if ending == "interrupt" else ZeroDivisionError
            return None if ending == "no loss" else loss

        def on_train_epoch_end(self):
            assert torch.get_rng_state().equal(expected)

    model = Ending()
    generator = torch.Generator().manual_seed(5)
    torch.randint(2**62, (), generator=generator)  # The one number that a fit draws.
    expected = generator.get_state()
    if ending in ("error", "interrupt"):
        with pytest.raises(SystemExit if ending == "interrupt" else ZeroDivisionError):
            fit(model, seed=5)
    else:
        fit(model, seed=5)
    assert torch.get_rng_state().equal(expected)
    assert sampler_of(model.net[1]) == "standard"


@pytest.mark.filterwarnings("ignore:You're using the WeightAveraging callback")
def test_layers_made_in_configure_model_are_found_and_ema_runs():
    class Late(Model):
        def configure_model(self):
            self.net[1] = nn.Dropout(0.4)

    model = Late()
    model.net[1] = nn.Identity()
    average = averaging_callback("EMAWeightAveraging")()
    assert list(fit(model, average)[1].probabilities) == ["net.1"]


def test_layer_that_never_runs_is_named_once():
    model = Model()
    model.spare, model.off = nn.Dropout(0.5), nn.Dropout(0.0)
    with pytest.warns(UserWarning, match="never ran in the first step at spare:") as caught:
        fit(model)
    assert sum("never ran" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("after", [None, "net.0"])
def test_surgery_on_a_network_that_was_compiled_and_called(after):
    class Compiled(Model):
        def training_step(self, x):
            return self.net(x).square().mean()

    torch.compiler.reset()
    model, callback = Compiled(), EvolutionalDropoutCallback(0.5, after=after)
    model.net = torch.compile(model.net, backend="eager", fullgraph=True)
    model.net(torch.ones(8, 4))
    if after:
        with pytest.warns(UserWarning, match="never ran in the first step at net.0"):
            fit(model, callback=callback)
    else:
        fit(model, callback=callback)
        assert callback.probabilities["net.1"].sum() == pytest.approx(1)


def test_compiled_activation_checkpointing_still_reports_probabilities():
    class Checkpointed(Model):
        def training_step(self, x):
            run = torch.compile(
                lambda: checkpoint(self.net, x, use_reentrant=False), backend="eager"
            )
            return run().square().mean()

    torch.compiler.reset()
    _, callback = fit(Checkpointed(), max_steps=1)
    assert callback.probabilities["net.1"].sum() == pytest.approx(1)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precisions(precision):
    model, callback = fit(precision=precision, deterministic=True, max_epochs=1)
    assert callback.probabilities["net.1"].dtype.itemsize == (8 if precision == "64-true" else 4)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore:.*weights_only")
def test_tuner_leaves_the_model_whole_and_a_fit_follows():
    model, callback = Model(), EvolutionalDropoutCallback()
    trainer = quiet_trainer(callback, max_epochs=1)
    Tuner(trainer).lr_find(model, num_training=14, max_lr=0.01)
    assert sampler_of(model.net[1]) == "standard"
    trainer.fit(model)
    assert list(callback.probabilities) == ["net.1"]
    assert trainer.global_step == 4
    assert sampler_of(model.net[1]) == "standard"


def test_both_spellings_of_lightning_draw_the_same_masks():
    class Standalone(Steps, pytorch_lightning.LightningModule):
        pass

    ours, theirs = Model(), Standalone()
    theirs.load_state_dict(ours.state_dict())
    fit(theirs, trainer_class=pytorch_lightning.Trainer)
    assert len(theirs.masks) == 8
    assert theirs.masks == fit(ours)[0].masks


def test_histograms_reach_tensorboard_each_epoch():
    logger = TensorBoardLogger("logs")
    fit(callback=EvolutionalDropoutCallback(log_histograms=True), logger=logger)
    events = EventAccumulator(logger.log_dir, {"histograms": 0}).Reload()
    histograms = events.Histograms("evolutional_dropout/net.1")
    assert [(event.step, event.histogram_value.num) for event in histograms] == [(4, 16), (8, 16)]


def test_histograms_without_tensorboard_warn():
    with pytest.warns(UserWarning, match="without a TensorBoardLogger"):
        fit(callback=EvolutionalDropoutCallback(log_histograms=True))


def test_bad_options_fail_at_once_and_bad_globs_before_training():
    with pytest.raises(ValueError, match="p must be a number in"):
        EvolutionalDropoutCallback(p=2)
    model = Model()
    with pytest.raises(ValueError, match="include glob 'drop' matches no dropout layer"):
        fit(model, callback=EvolutionalDropoutCallback(include="drop"))
    assert not model.masks


@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d])
@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("given", [None, 0.7])
@pytest.mark.parametrize(("attribute", "off"), [("p", 0.0), ("training", False)])
def test_a_dropout_schedule_holds_during_the_fit_and_after(kind, held, given, attribute, off):
    class Scheduled(Probe):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                (found,) = [layer] if held else [m for m in self.modules() if isinstance(m, kind)]
                setattr(found, attribute, off)
            dropped.append(self.extra(x).eq(0).any().item())
            return super().training_step(batch, batch_idx)

    module, layer, dropped = Scheduled(), kind(0.5), []
    x = torch.ones((8, 20, 4) if kind is nn.Dropout1d else (8, 20, 4, 2))
    module.extra, attributes = layer, set(vars(layer))
    quiet_trainer(EvolutionalDropoutCallback(given), max_steps=3, limit_val_batches=0).fit(
        module, loader()
    )
    assert dropped == [True, False, False]
    assert module.extra is layer
    assert (layer.p, set(vars(layer))) == (0 if attribute == "p" else 0.5, attributes)
