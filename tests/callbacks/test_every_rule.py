"""The promises that hold under any rule, a user's included."""

import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch import nn

from examples import own_rule
from lightning_sdr import (
    AbsoluteNoise,
    DeltaRule,
    NoiseRule,
    RelativeNoise,
    Rounding,
    StochasticDeltaRule,
    WeightNoise,
    WeightNoiseCallback,
    round_as_trained,
)
from tests.callbacks.sdr_support import (
    BATCHES,
    EndsEpochsEarly,
    Manual,
    Probe,
    SkipsSteps,
    Stream,
    Witness,
    assert_ends_as_released,
    constant_averaging,
    fit,
    fp16,
    loss_of,
    on,
    sgd,
    standstill,
    weights_in,
)
from tests.helpers import FIXTURES, assert_same, quiet_trainer, snapshot
from tests.noise.support import assert_opened_whole
from tests.rules import RULES, Tracking, every_rule

gentle = partial(torch.optim.SGD, lr=0.01, momentum=0.9)


@every_rule
@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("module_class", [Probe, SkipsSteps, EndsEpochsEarly])
def test_nothing_outside_a_step_sees_a_draw(rule, module_class):
    module, saver = module_class(standstill), ModelCheckpoint(".", "end")
    callback = WeightNoiseCallback(rule, evaluate_rounded=False)
    callbacks = [Witness(), constant_averaging(), callback, saver]
    trainer = fit(module, *callbacks, validate=True, accumulate_grad_batches=2)
    assert all(module.drew_noise())
    module.assert_unmoved()
    module.assert_unmoved(weights_in(saver.best_model_path))
    assert trainer.callbacks == callbacks
    assert "training_step" not in vars(trainer.strategy)
    assert not any(each._state_dict_hooks for each in module.modules())


@every_rule
@pytest.mark.filterwarnings("ignore:.*fit.ckpt_path=")
def test_an_exception_leaves_the_means(rule):
    module, failure = Probe(standstill), on("on_before_backward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(module, WeightNoiseCallback(rule), failure, OnExceptionCheckpoint("."))
    assert all(module.drew_noise())
    module.assert_unmoved()
    saved = torch.load("on_exception.ckpt", weights_only=True)
    module.assert_unmoved(saved["state_dict"] | saved["callbacks"]["WeightNoiseCallback"]["exact"])


@pytest.mark.parametrize("name", [name for name in RULES if name != "rounding"])
@pytest.mark.parametrize("make", [Probe, partial(Manual, raw=True, closure=None)])
def test_the_optimiser_gets_the_gradient_at_the_draw(name, make):
    module, oracle, drawn = make(), Probe(), Probe()
    fit(module, WeightNoiseCallback(RULES[name], evaluate_rounded=False))
    optimizer = sgd(oracle.parameters())
    for index, draw in enumerate(module.draws):
        drawn.load_state_dict(draw)
        gradients = torch.autograd.grad(loss_of(drawn.net, index), list(drawn.parameters()))
        for parameter, gradient in zip(oracle.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    assert_same(module.state_dict(), oracle.state_dict())


@every_rule
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-mixed"])
def test_a_resume_is_exact_and_the_global_generator_untouched(rule, precision):
    def run(seed, **options):
        torch.manual_seed(seed)
        module, before = Probe(gentle), torch.get_rng_state()
        save = on("on_train_batch_end", lambda t, _: t.global_step == 4 and t.save_checkpoint("4"))
        options |= {"plugins": fp16(256)} if precision == "16-mixed" else {"precision": precision}
        reset = on("on_train_batch_start", lambda *_: torch.set_rng_state(before))
        same = on("on_before_backward", lambda *_: seen.append(torch.get_rng_state().equal(before)))
        fit(module, WeightNoiseCallback(rule), save, reset, same, validate=True, **options)
        return module

    seen = []
    unbroken, resumed = run(1), run(2, ckpt_path="4")
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert len(resumed.draws) == 2 * BATCHES - 4
    assert all(seen)


@every_rule
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning")
def test_a_compiled_network_sees_every_draw_and_compiles_once(rule):
    plain, compiled = Probe(gentle), Probe(gentle)
    compiled.net.compile(backend="eager", fullgraph=True)
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for module in (plain, compiled):
            fit(module, WeightNoiseCallback(rule, seed=0))
    torch.testing.assert_close(compiled.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", [name for name in RULES if name != "relative"])
def test_a_stream_needs_no_cadence(name):
    module, stream = Probe(standstill), torch.utils.data.DataLoader(Stream(), batch_size=None)
    quiet_trainer(WeightNoiseCallback(RULES[name]), limit_val_batches=0).fit(module, stream)
    assert module.drew_noise() == [True] * 12


def test_the_papers_callback_is_the_general_one_with_its_rule():
    thin, general = Probe(), Probe()
    fit(thin, StochasticDeltaRule(beta=0.2, seed=1))
    fit(general, WeightNoiseCallback(DeltaRule(beta=0.2), seed=1))
    assert_same(thin.state_dict(), general.state_dict())


def test_a_users_hooks_get_unscaled_gradients_and_the_last_word():
    class Noting(NoiseRule):
        def perturb(self, weight, context):
            return weight

        def update(self, weight, gradient, context):
            seen.append((context.name, context.clock.step, gradient))

        def after_step(self, weight, context):
            return weight.clamp(-0.1, 0.1)

    seen, module, oracle = [], Probe(partial(torch.optim.SGD, lr=0.1, fused=True)), Probe()
    fit(module, WeightNoiseCallback(Noting(), include="*2.bias"), plugins=fp16(256), max_steps=2)
    loss_of(oracle.net, 0).backward()
    assert [entry[:2] for entry in seen] == [("net.2.bias", 0), ("net.2.bias", 1)]
    torch.testing.assert_close(seen[0][2], oracle.net[2].bias.grad, rtol=0.01, atol=0)
    assert module.net[2].bias.abs().item() <= 0.1001 < module.net[2].weight.abs().max()


def test_an_overflow_never_reaches_a_users_update():
    class Strict(Tracking):
        def update(self, weight, gradient, context):
            raise AssertionError

    module = Probe()
    fit(module, WeightNoiseCallback(Strict()), plugins=fp16(2.0**60))
    module.assert_unmoved()


@pytest.mark.parametrize("result", [torch.zeros(3), 1.0])
def test_a_wrong_result_is_named_and_leaves_the_means(result):
    class Broken(NoiseRule):
        def perturb(self, weight, context):
            weight.zero_()
            return result

    module = Probe()
    with pytest.raises(ValueError, match=r"shape \(8, 5\) for 'net\.0\.weight'"):
        fit(module, WeightNoiseCallback(Broken()))
    module.assert_unmoved()


@pytest.mark.parametrize("rule", [RelativeNoise, "relative", None])
def test_what_is_no_rule_is_refused(rule):
    with pytest.raises(ValueError, match="rule must be a NoiseRule"):
        WeightNoiseCallback(rule)


def test_a_checkpoint_of_another_rule_starts_fresh():
    fit(Probe(), WeightNoiseCallback(Tracking()), max_epochs=1).save_checkpoint("other.ckpt")
    callback = WeightNoiseCallback(
        DeltaRule(0, 1, anneal_rate=0, sigma_init=0.1, early_layer_factor=1)
    )
    with pytest.warns(UserWarning, match="starts fresh"):
        fit(Probe(), callback, ckpt_path="other.ckpt")
    assert callback.sigma["net.0.weight"].eq(0.1).all()


def test_a_released_noise_ratio_checkpoint_opens_whole_and_trains_on():
    path = FIXTURES / "sdr_noise_ratio_v1.ckpt"
    saved = torch.load(path, weights_only=True)["callbacks"]["StochasticDeltaRule"]
    module, callback, seen = (
        Probe(),
        StochasticDeltaRule(noise_ratio=0.3, ramp_epochs=2, max_ratio=None),
        {},
    )
    look = on("on_train_start", lambda *_: seen.update(callback.state_dict()))
    fit(module, callback, look, ckpt_path=path)
    for name in ("net.0.weight", "net.2.weight"):  # These follow from the weights.
        assert seen["sigma"].pop(name).shape == saved["sigma"].pop(name).shape
    assert_opened_whole(seen, saved | {"epoch": 1})
    assert len(module.draws) == BATCHES
    assert_ends_as_released("noise_ratio", module, callback)


def test_a_released_rounding_checkpoint_opens_whole_and_ships_the_same_values():
    path = FIXTURES / "rounding_v1.ckpt"
    checkpoint = torch.load(path, weights_only=True)
    module, callback = Probe(), WeightNoiseCallback(Rounding((2, 3)))
    module.load_state_dict(checkpoint["state_dict"])
    round_as_trained(module, checkpoint)
    assert_ends_as_released("rounding", module, callback)
    callback.load_state_dict(checkpoint["callbacks"]["WeightNoiseCallback"])
    assert_opened_whole(callback.state_dict(), checkpoint["callbacks"]["WeightNoiseCallback"])


@every_rule
def test_every_rule_is_stored_in_one_shape(rule):
    callback = WeightNoiseCallback(rule)
    fit(Probe(), callback, max_steps=1)
    plain = WeightNoise(Probe(), rule=rule, total_steps=1)
    assert callback.state_dict().keys() == StochasticDeltaRule().state_dict().keys()
    assert callback.state_dict().keys() == plain.state_dict().keys()


def test_a_stored_state_of_a_users_rule_opens_whole_and_trains_on():
    path = FIXTURES / "weight_noise_callback_v1.ckpt"
    saved = torch.load(path, weights_only=True)["callbacks"]["WeightNoiseCallback"]
    callback, seen = WeightNoiseCallback(Tracking()), {}
    look = on("on_train_start", lambda *_: seen.update(callback.state_dict()))
    fit(Probe(), callback, look, ckpt_path=path)
    assert_opened_whole(seen, saved | {"epoch": 1})


def ratios(callback, **options):
    module, seen = Probe(standstill), []
    rms = module.first["net.0.weight"].square().mean().sqrt()
    note = on("on_before_backward", lambda *_: seen.append(callback.sigma["net.0.weight"][0, 0]))
    fit(module, callback, note, **options)
    return (torch.stack(seen) / rms).tolist()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (partial(StochasticDeltaRule, noise_ratio=0.4, ramp_epochs=1), {}),
        (partial(WeightNoiseCallback, RelativeNoise(0.4, ramp=0.5)), {}),
        (partial(WeightNoiseCallback, RelativeNoise(0.4, ramp=0.75)), {"max_steps": 8}),
        (
            partial(WeightNoiseCallback, RelativeNoise(0.4, ramp=0.5)),
            {"max_steps": 6, "max_epochs": -1, "accumulate_grad_batches": 2},
        ),
    ],
)
def test_a_ramp_moves_every_batch(make, options):
    rising = [0.04, 0.064115, 0.13, 0.22, 0.31, 0.375885, 0.4, 0.4]
    assert ratios(make(), **options)[:8] == pytest.approx(rising, rel=1e-4)


@pytest.mark.parametrize("options", [{"max_epochs": 1}, {"max_epochs": 99, "max_steps": 6}])
def test_a_ramp_longer_than_the_run_warns(options):
    with pytest.warns(UserWarning, match=r"ramp_epochs=60 is longer.*1 epochs.*only 0\.03 of 0\.3"):
        fit(Probe(), StochasticDeltaRule(noise_ratio=0.3, ramp_epochs=60), **options)


def test_ramps_on_a_stream():
    def train(callback):
        stream = torch.utils.data.DataLoader(Stream(), batch_size=None)
        quiet_trainer(callback, limit_val_batches=0).fit(Probe(), stream)

    with pytest.raises(ValueError, match=r"ramp=0\.5.*max_steps"):
        train(WeightNoiseCallback(RULES["relative"]))
    with pytest.warns(UserWarning, match="moves only between epochs"):
        train(StochasticDeltaRule(noise_ratio=0.3, ramp_epochs=1, every_n_steps=1))


def test_an_epoch_too_short_for_its_updates_warns():
    with pytest.warns(UserWarning, match=r"after 2 of its 6 batches.*every_n_steps"):
        fit(EndsEpochsEarly(), StochasticDeltaRule())


def test_a_frozen_lora_base_gets_noise_only_on_request():
    from peft import LoraConfig, get_peft_model

    def train(**options):
        module = Probe()
        module.net = get_peft_model(module.net, LoraConfig(r=2, target_modules=["0"]))
        module.first = snapshot(module.named_parameters())
        fit(module, WeightNoiseCallback(AbsoluteNoise(0.1), include="*base_layer*", **options))
        moved = {n for n, p in module.named_parameters() if not torch.equal(p, module.first[n])}
        assert moved and all("lora_" in name for name in moved)  # noqa: PT018
        return {n for n, p in module.draws[0].items() if not torch.equal(p, module.first[n])}

    prefix = "net.base_model.model.0.base_layer"
    assert train(frozen=True) == {f"{prefix}.weight", f"{prefix}.bias"}
    with pytest.warns(UserWarning, match=r"'\*base_layer\*' matches only frozen.*frozen=True"):
        assert not train()


def test_a_callback_can_be_copied_before_a_fit():
    first, second = Probe(), Probe()
    callback = WeightNoiseCallback(RelativeNoise(0.2, per="channel"), seed=0)
    twin = copy.deepcopy(callback)
    fit(first, callback)
    fit(second, twin)
    assert_same(first.state_dict(), second.state_dict())
    assert repr(twin.rule).startswith("RelativeNoise(ratio=0.2, per='channel', ramp=0.0")


def test_two_rules_share_a_model():
    module = Probe(standstill, nn.ReLU)
    body = WeightNoiseCallback(RULES["rounding"], include="net.0.*")
    head = WeightNoiseCallback(RULES["own"], include="net.2.*", name="head")
    look = on("on_before_backward", lambda *_: body.exact()(module.assert_unmoved)())
    trainer = fit(module, body, head, look, validate=True)
    assert module.draws[0]["net.2.weight"].eq(0).any()
    assert len(module.draws[0]["net.0.weight"][0].unique()) <= 4
    assert trainer.callbacks == [body, head, look]
    with head.exact():
        module.assert_unmoved()


def test_the_example_learns():
    assert own_rule.main() > 0.9
