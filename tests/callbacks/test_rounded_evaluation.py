"""With `Rounding`, what was validated is what the model and its checkpoints hold."""

import copy
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from lightning_sdr import (
    AnalogNoise,
    Rounding,
    WeightNoiseCallback,
    round_as_trained,
    round_weights,
)
from tests.callbacks.sdr_support import (
    Manual,
    MidFitFinder,
    Probe,
    fit,
    loader,
    on,
    standstill,
    weights_in,
)
from tests.helpers import assert_same, averaging_callback, needs, quiet_trainer, snapshot
from tests.noise.support import by_torchao
from tests.rules import UNSTEADY


class Watched(Probe):
    def validation_step(self, batch, batch_idx):
        self.evaluated = self.net[0].weight.clone()
        super().validation_step(batch, batch_idx)

    def test_step(self, batch, batch_idx):
        self.evaluated = torch.nn.functional.linear(torch.eye(5), self.net[0].weight).T

    predict_step = test_step


@pytest.mark.filterwarnings("ignore:predict returned None", "ignore:Be aware that when using")
@pytest.mark.parametrize(
    ("rule", "options", "bits"),
    [
        (Rounding((4, 2, 3)), {}, 2),
        (Rounding((4, 2, 3), deploy_bits=3), {}, 3),
        (Rounding(2), {"evaluate_rounded": False}, None),
    ],
)
def test_every_kind_of_evaluation(rule, options, bits):
    module, saver = Watched(), ModelCheckpoint(".", "end")
    callbacks = [WeightNoiseCallback(rule, **options), saver]
    trainer = fit(module, *callbacks, validate=True, num_sanity_val_steps=1)
    with callbacks[0].exact():
        exact = snapshot(module.state_dict())
    assert_same(weights_in(saver.best_model_path), module.state_dict())
    assert torch.equal(module.net[0].weight, module.evaluated)
    expected = by_torchao(exact["net.0.weight"], bits) if bits else exact["net.0.weight"]
    assert torch.equal(module.evaluated, expected)
    assert trainer.callbacks == callbacks
    for stage in ("validate", "test", "predict"):
        fresh, trainer = Watched(), quiet_trainer(WeightNoiseCallback(rule, **options))
        getattr(trainer, stage)(fresh, loader(), ckpt_path=saver.best_model_path)
        assert torch.equal(fresh.evaluated, expected)
        assert_same(fresh.named_parameters(), module.named_parameters())


def test_validation_does_not_change_training():
    quiet, watched = Probe(), Probe()
    fit(quiet, WeightNoiseCallback(Rounding((2, 4))))
    fit(watched, WeightNoiseCallback(Rounding((2, 4))), validate=True, val_check_interval=2)
    assert_same(quiet.state_dict(), watched.state_dict())


def test_the_widths_change_with_the_optimisers_steps():
    module = Probe(standstill)
    fit(module, WeightNoiseCallback(Rounding((2, 3))), accumulate_grad_batches=2, max_epochs=1)
    for drawn, bits in zip(module.draws, [2, 2, 3, 3, 2, 2], strict=True):
        assert torch.equal(drawn["net.0.weight"], by_torchao(module.first["net.0.weight"], bits))


@pytest.mark.filterwarnings("ignore:Be aware that when using", "ignore:You're using the WeightAv")
@pytest.mark.parametrize("order", [1, -1])
def test_an_average_is_evaluated_saved_and_left_rounded_and_resumes_exactly(order):
    def run(rounded=True, **options):
        callback = WeightNoiseCallback(Rounding(2), evaluate_rounded=rounded)
        callbacks = [averaging_callback("EMAWeightAveraging")(decay=0.5), callback][::order]
        save = on("on_train_epoch_end", lambda t, _: t.save_checkpoint(f"{t.current_epoch}.ckpt"))
        trainer = fit(module := Watched(), *callbacks, save, validate=True, **options)
        trainer.save_checkpoint("end.ckpt")
        with callback.exact():
            return module, snapshot(module.state_dict())

    _, average = run(rounded=False)
    for options in ({}, {"ckpt_path": "0.ckpt", "num_sanity_val_steps": 1}):
        module, exact = run(**options)
        assert_same(exact, average)
        assert torch.equal(module.evaluated, by_torchao(average["net.0.weight"], 2))
        for state in (module.state_dict(), weights_in("1.ckpt"), weights_in("end.ckpt")):
            assert torch.equal(state["net.0.weight"], module.evaluated)
    quiet_trainer(WeightNoiseCallback(Rounding(2))).test(fresh := Watched(), loader(), "1.ckpt")
    assert torch.equal(fresh.evaluated, module.evaluated)


@pytest.mark.filterwarnings("ignore:Be aware that when using")
@pytest.mark.parametrize("rule", [Rounding(2), Rounding(3, grid="signed"), UNSTEADY])
@pytest.mark.parametrize("weights_only", [False, True])
def test_the_best_checkpoint_scores_what_validation_showed(rule, weights_only):
    def score(module, *callbacks, **options):
        return quiet_trainer(*callbacks).validate(module, loader(), verbose=False, **options)[0][
            "val"
        ]

    saver = ModelCheckpoint(".", monitor="val", save_weights_only=weights_only)
    module, callback = Probe(), WeightNoiseCallback(rule)
    last = fit(module, callback, saver, validate=True, max_epochs=3).callback_metrics["val"].item()
    assert score(module) == score(module, callback) == score(module) == last
    best, path = saver.best_model_score.item(), saver.best_model_path
    assert score(Probe.load_from_checkpoint(path)) == best
    for loaded, own in ((module, callback), (Probe(), WeightNoiseCallback(rule))):
        assert score(loaded, own, ckpt_path=path) == score(loaded) == best


@pytest.mark.parametrize("options", [{"rule": Rounding(2)}, {"evaluate_rounded": False}])
def test_another_width_is_evaluated_from_the_exact_weights(options):
    fit(module := Probe(), callback := WeightNoiseCallback(Rounding(4))).save_checkpoint("end")
    other = WeightNoiseCallback(**{"rule": Rounding(4)} | options)
    quiet_trainer(other).test(fresh := Watched(), loader(), "end")
    with callback.exact():
        exact = module.net[0].weight.detach()
        assert torch.equal(fresh.evaluated, by_torchao(exact, 2) if "rule" in options else exact)


@pytest.mark.parametrize("rule", [Rounding(2), UNSTEADY])
@pytest.mark.parametrize("between", ["nothing", "a test", "a checkpoint", "a load", "rounding"])
def test_a_second_fit_goes_on_from_the_exact_weights_unless_others_were_loaded(rule, between):
    ends = []
    for rounded in (True, False):
        module, callback = Watched(), WeightNoiseCallback(rule, evaluate_rounded=rounded)
        trainer, path = fit(module, callback, max_epochs=1), None
        if between == "a test":
            trainer.test(module, loader())
        elif between == "a checkpoint":
            trainer.save_checkpoint(path := "end.ckpt")
            module, callback = Watched(), WeightNoiseCallback(rule, evaluate_rounded=rounded)
        elif between == "rounding" and rounded:
            callback.round_weights()
        elif between == "a load":
            module.net[0].load_state_dict(Probe().net[0].state_dict())
        fit(module, callback, ckpt_path=path, validate=True, num_sanity_val_steps=1)
        with callback.exact():
            ends.append(snapshot(module.state_dict()))
    assert_same(*ends)


def test_a_save_inside_a_step_is_rounded_and_leaves_the_step_as_it_was():
    plain, saving = Probe(), Probe()
    fit(plain, WeightNoiseCallback(Rounding((3, 2))))
    save = on("on_before_backward", lambda t, _: t.save_checkpoint(f"{t.global_step}.ckpt"))
    fit(saving, WeightNoiseCallback(Rounding((3, 2))), save)
    assert_same(saving.state_dict(), plain.state_dict())
    expected = by_torchao(plain.first["net.0.weight"], 2)
    assert torch.equal(weights_in("0.ckpt")["net.0.weight"], expected)


def test_the_learning_rate_finder_goes_back_to_the_exact_weights():
    module, callback = Probe(standstill), WeightNoiseCallback(Rounding(2))
    fit(module, callback, MidFitFinder(), max_epochs=3)
    with callback.exact():
        module.assert_unmoved()
    assert torch.equal(module.net[0].weight, by_torchao(module.first["net.0.weight"], 2))


def test_an_error_in_validation_leaves_the_exact_weights():
    module, failure = Probe(standstill), on("on_validation_batch_end", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(module, WeightNoiseCallback(Rounding(2)), failure, validate=True)
    module.assert_unmoved()


@pytest.mark.parametrize(
    "way", ["round_weights", pytest.param("to_torchao", marks=needs("torch", "2.6")), "checkpoint"]
)
def test_exactly_what_was_trained_is_shipped(way):
    module, callback = Watched(), WeightNoiseCallback(Rounding((3, 4)))
    module.net[2].requires_grad_(False)
    trainer = fit(module, callback, validate=True)
    trainer.save_checkpoint("end.ckpt")
    watched = module.evaluated
    if way == "checkpoint":
        assert round_as_trained(module, torch.load("end.ckpt", weights_only=True)) == [
            "net.0.weight"
        ]
    else:
        getattr(callback, way)()
    assert torch.equal(module.net[0].weight.detach().dequantize(), watched)
    trainer.test(module, loader())
    assert torch.equal(module.evaluated, watched)
    assert torch.equal(module.net[2].weight, module.first["net.2.weight"])


def test_evaluating_a_frozen_model_says_that_nothing_is_rounded():
    with pytest.warns(UserWarning, match=r"only frozen parameters.*frozen=True"):
        quiet_trainer(WeightNoiseCallback(Rounding(2))).test(
            Watched().requires_grad_(False), loader()
        )


def test_a_checkpoint_of_another_rule_or_a_quantizer():
    def saved(rule, **options):
        fit(Probe(), WeightNoiseCallback(rule, **options), max_steps=1).save_checkpoint("end.ckpt")
        return torch.load("end.ckpt", weights_only=True)

    assert round_as_trained(Probe(), saved(AnalogNoise(0.1))) == []
    assert round_as_trained(Probe(), saved(UNSTEADY)) == []  # It holds the rounded values.
    with pytest.raises(ValueError, match=r"holds no function.*round_weights"):
        round_as_trained(Probe(), saved(UNSTEADY, evaluate_rounded=False))


def test_analog_clipping_comes_before_other_callbacks_look():
    module, seen = Probe(standstill), []
    look = on("on_train_batch_end", lambda _, m: seen.append(m.net[0].weight.detach().clone()))
    callback = WeightNoiseCallback(AnalogNoise(0.1, clip=1.2))
    fit(module, look, callback, accumulate_grad_batches=2, max_steps=1)
    bound = 1.2 * seen[0].std(1, keepdim=True)
    assert torch.equal(seen[0], module.first["net.0.weight"])
    torch.testing.assert_close(seen[1], seen[0].clamp(-bound, bound))
    assert not torch.equal(*seen)


@pytest.mark.parametrize("loaded", [False, True])
def test_freezing_the_trained_model_changes_nothing(loaded):
    module, callback = Watched(), WeightNoiseCallback(Rounding(2))
    module.net[2].requires_grad_(False)
    fit(module, callback).save_checkpoint("end")
    expected = module.net[0].weight.detach().clone()
    assert len(expected[0].unique()) <= 4
    module.freeze()
    callback = WeightNoiseCallback(Rounding(2)) if loaded else callback
    quiet_trainer(callback).test(module, loader(), ckpt_path="end" if loaded else None)
    assert torch.equal(module.evaluated, expected)
    assert callback.round_weights() == ["net.0.weight"]


@needs("torch", "2.6")  # For `to_torchao`.
def test_a_frozen_layer_is_tested_as_torchao_packed_it():
    module, callback = Watched(), WeightNoiseCallback(Rounding(2), frozen=True)
    trainer = fit(module, callback)
    expected = module.net[0].weight.detach().clone()
    assert len(expected[0].unique()) <= 4
    callback.to_torchao()
    trainer.test(module, loader())
    assert torch.equal(module.evaluated, expected)


def test_widths_take_turns_with_two_steps_a_batch():
    class Twice(Manual):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            self.optimizers().step()

    module = Twice(raw=False, closure=None)
    module.optimizer = standstill
    fit(module, WeightNoiseCallback(Rounding((2, 4))))
    for index, draw in enumerate(module.draws):
        expected = by_torchao(module.first["net.0.weight"], (2, 4)[index % 2])
        assert torch.equal(draw["net.0.weight"], expected)


def test_a_parametrised_weight_is_said_to_be_off_the_grid():
    module = Probe()
    torch.nn.utils.parametrizations.weight_norm(module.net[0])
    with pytest.warns(UserWarning, match=r"'net\.0\.parametrizations\.weight'.*on the grid"):
        fit(module, WeightNoiseCallback(Rounding(4)))


def test_a_hook_that_makes_the_state_dict_anew_saves_the_rounded_weights():
    class Rebuilding(Watched):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = self.state_dict()

    module, strategy = Rebuilding(), SingleDeviceStrategy()
    for name in ("first", "second"):  # Two Trainers may share their strategy.
        saver = ModelCheckpoint(name)
        options = {"strategy": strategy, "accelerator": "auto"}
        fit(module, WeightNoiseCallback(Rounding(2)), saver, validate=True, **options)
        assert torch.equal(weights_in(saver.best_model_path)["net.0.weight"], module.evaluated)


def test_resuming_a_finished_run_leaves_the_rounded_weights():
    fit(module := Probe(), WeightNoiseCallback(Rounding(2))).save_checkpoint("end")
    fit(again := Probe(), WeightNoiseCallback(Rounding(2)), ckpt_path="end")
    assert_same(again.state_dict(), module.state_dict())


def test_a_resume_keeps_what_a_hook_has_put_in_the_checkpoint():
    class NewHead(Probe):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["net.2.weight"] = torch.full((1, 8), 0.3)

    fit(Probe(standstill), WeightNoiseCallback(Rounding(2)), max_epochs=1).save_checkpoint("end")
    fit(
        module := NewHead(standstill), callback := WeightNoiseCallback(Rounding(2)), ckpt_path="end"
    )
    with callback.exact():
        module.first["net.2.weight"].fill_(0.3)
        module.assert_unmoved()


@pytest.mark.parametrize("between", ["another dtype", "another model", "another callback"])
def test_the_exact_weights_outlast(between):
    module, callback = Watched(standstill), WeightNoiseCallback(UNSTEADY)
    trainer = fit(module, callback)
    if between == "another model":
        trainer.test(Watched(), loader())
    elif between == "another callback":  # As `configure_callbacks` makes one for every call.
        callback = WeightNoiseCallback(UNSTEADY)
    fit(module, callback, precision="64-true" if between == "another dtype" else "32-true")
    with callback.exact():
        module.assert_unmoved({name: p.float() for name, p in module.named_parameters()})


def test_a_quantizer_that_would_round_twice_is_named():
    with pytest.warns(UserWarning, match=r"rounded already.*ckpt_path"):
        fit(Probe(), WeightNoiseCallback(UNSTEADY))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The rule changes")
        fit(Probe(), WeightNoiseCallback(Rounding(quantizer=torch.sign)))


def test_a_depthwise_kernel_in_channels_last_is_rounded_as_any_other():
    layers = [nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 4, 1)]
    plain = nn.Sequential(*layers)
    last = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    for model in (plain, last):
        round_weights(model, Rounding(3))
    assert_same(last.state_dict(), plain.state_dict())
