"""A write by anyone else is kept, or refused with its cause. Noise never ends up in μ."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import schedulefree
import torch
from torch import nn

from lightning_sdr import AbsoluteNoise, Rounding, StochasticDeltaRule, WeightNoiseCallback
from tests.callbacks.sdr_support import MidFitFinder, Probe, fit, loss_of, on, standstill
from tests.helpers import assert_same, snapshot
from tests.rules import RULES

plain_sgd = partial(torch.optim.SGD, lr=0.1, weight_decay=0.1)


class Tilted(Probe):
    """Its loss is linear in the weights, so noise changes no gradient, however large it is."""

    def __init__(self, optimizer=plain_sgd, manual=False):
        super().__init__(optimizer)
        self.automatic_optimization = not manual

    def loss(self, index):
        self.draws.append(snapshot(self.named_parameters()))
        slopes = (torch.arange(p.numel()).add(index).cos().view_as(p) for p in self.parameters())
        return sum((p * slope).sum() for p, slope in zip(self.parameters(), slopes, strict=True))

    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return self.loss(batch_idx)
        self.zero_grad()
        self.manual_backward(self.loss(batch_idx))
        return self.finish(batch_idx)

    def finish(self, index):
        self.optimizers().step()

    def exact(self):
        ours = [c for c in self.trainer.callbacks if isinstance(c, WeightNoiseCallback)]
        return ours[0].exact() if ours else nullcontext()


def assert_noise_leaves_no_trace(make, *callbacks, atol=0, steps=12):
    """Every pass is noisy, each step is counted once, and μ ends as without noise."""
    control, module = make(), make()
    callback = StochasticDeltaRule(sigma_init=1.0, beta=0, zeta=1, early_layer_factor=1)
    fit(control, *callbacks, validate=True)
    fit(module, callback, *callbacks, validate=True)
    torch.testing.assert_close(module.state_dict(), control.state_dict(), rtol=0, atol=atol)
    assert not torch.equal(module.net[2].weight, module.first["net.2.weight"])
    for ours, theirs in zip(module.draws, control.draws, strict=True):
        assert 0.5 < (ours["net.0.weight"] - theirs["net.0.weight"]).std() < 1.5
    assert sum(callback.state_dict()["steps"]) == steps


class Sam(torch.optim.Optimizer):
    """Climbs, takes a second gradient, goes back by a copy or by subtracting, and steps."""

    def __init__(self, parameters, way):
        super().__init__(parameters, {})
        self.way, self.weights = way, self.param_groups[0]["params"]
        self.base = plain_sgd(self.weights)

    @torch.no_grad()
    def first_step(self):
        self.saved = [p.data.clone() for p in self.weights]
        self.climbs = [0.05 * p.grad * p.abs() for p in self.weights]
        torch._foreach_add_(self.weights, self.climbs)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p, saved, climb in zip(self.weights, self.saved, self.climbs, strict=True):
            p.data = saved if self.way == "rebind" else p.data.sub_(climb)
        if self.way == "by hand":
            for p in self.weights:
                p.data.mul_(0.99).sub_(0.1 * p.grad)
        else:
            self.base.step()

    def step(self, closure):
        if self.weights[0].grad is None:
            closure()
        self.first_step()
        closure()
        self.second_step()
        self.zero_grad()


@pytest.mark.parametrize("way", ["rebind", "subtract", "by hand"])
@pytest.mark.parametrize("calls", ["automatic", "closure", "two calls"])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.filterwarnings("ignore:The weight noise is bounded")
def test_sharpness_aware_minimisation(way, calls, raw):
    class Climbing(Tilted):
        def finish(self, index):
            optimizer = self.optimizers(use_pl_optimizer=not raw)
            if calls == "closure":
                optimizer.step(closure=lambda: self.manual_backward(self.loss(index + 1)))
            else:
                optimizer.first_step()
                self.manual_backward(self.loss(index + 1))
                optimizer.second_step()

    # Without any `Optimizer.step`, nothing says that a step was taken.
    steps = 0 if (way, calls) == ("by hand", "two calls") else 12
    make = partial(Climbing, partial(Sam, way=way), calls != "automatic")
    assert_noise_leaves_no_trace(make, steps=steps)


def attack(module, way):
    """Move the matrices, and return what moves them back."""
    saved = {p: p.data.clone() for p in module.parameters()}
    state = copy.deepcopy(module.state_dict())
    for p in saved:
        p.data.add_(0 if way == "idle" or p.dim() < 2 else 0.25)

    def undo():
        for p, values in saved.items():
            if way == "rebind":
                p.data = values
            elif way == "subtract":
                p.data.sub_(0.25 * (p.dim() > 1))
            elif way != "state_dict":
                p.data.copy_(values)
        if way == "state_dict":
            module.load_state_dict(state)

    return undo


@pytest.mark.parametrize("way", ["copy", "rebind", "subtract", "state_dict"])
@pytest.mark.parametrize("until", ["finish", "on_after_backward", "on_before_optimizer_step"])
def test_adversarial_weight_perturbation(way, until):
    class Attacked(Tilted):
        def loss(self, index):
            self.undo = attack(self, way)
            return super().loss(index)

    def undo(self, *arguments):
        self.undo()
        getattr(Tilted, until)(self, *arguments)

    setattr(Attacked, until, undo)
    assert_noise_leaves_no_trace(lambda: Attacked(manual=until == "finish"), atol=1e-5)


def test_a_step_that_is_taken_back():
    class Trying(Tilted):
        def finish(self, index):
            with self.exact():
                undo = attack(self, "idle")
            self.optimizers().step()
            if index % 2:
                undo()

    assert_noise_leaves_no_trace(lambda: Trying(manual=True))


@pytest.mark.parametrize("place", ["module hook", "callback", "training_step"])
@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree"])
def test_schedule_free_optimisers(place, name):
    class Switching(Tilted):
        def on_train_batch_start(self, batch, batch_idx):
            if place == "module hook":
                self.optimizers().train()

        def loss(self, index):
            if place == "training_step":
                self.optimizers().train()
            return super().loss(index)

        def on_validation_start(self):
            self.trainer.optimizers[0].eval()

    switch = on(
        "on_train_batch_start", lambda t, _: place == "callback" and t.optimizers[0].train()
    )
    optimizer = partial(getattr(schedulefree, name), lr=0.1)
    assert_noise_leaves_no_trace(lambda: Switching(optimizer, place == "training_step"), switch)


class Lookahead(torch.optim.Optimizer):
    """As most wrappers do, it skips `Optimizer.__init__`."""

    def __init__(self, parameters):
        self.inner, self.count = plain_sgd(parameters), 0
        self.defaults, self.param_groups = self.inner.defaults, self.inner.param_groups
        self.state, self.slow = self.inner.state, None

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        self.slow = self.slow or {p: p.detach().clone() for p in self.param_groups[0]["params"]}
        self.inner.step(closure)
        self.count += 1
        for p, slow in self.slow.items() if self.count % 3 == 0 else ():
            p.data.copy_(slow.lerp_(p.data, 0.5))


@pytest.mark.parametrize("manual", [False, True])
def test_a_wrapper_optimiser(manual):
    assert_noise_leaves_no_trace(lambda: Tilted(Lookahead, manual))


@pytest.mark.parametrize("manual", [False, True])
def test_an_optimiser_replaced_during_the_run(manual):
    class Staged(Tilted):
        def configure_optimizers(self):
            return plain_sgd((self.net if self.current_epoch else self.net[2]).parameters())

        def on_train_epoch_start(self):
            self.zero_grad()
            self.trainer.strategy.setup_optimizers(self.trainer)

    assert_noise_leaves_no_trace(lambda: Staged(manual=manual))


def test_an_optimiser_that_the_trainer_does_not_know():
    class Private(Tilted):
        def configure_optimizers(self):
            self.own = plain_sgd(self.net[0].parameters())
            return plain_sgd(self.net[2].parameters())

        def finish(self, index):
            self.own.step()
            self.optimizers().step()

    assert_noise_leaves_no_trace(lambda: Private(manual=True), steps=24)


def test_an_optimisers_method_between_forward_and_backward():
    class Chatty(torch.optim.SGD):
        def rate(self):
            return self.param_groups[0]["lr"]

        def current_step(self):
            return 0

    class Asking(Probe):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.optimizers().rate()
            self.optimizers().current_step()
            return loss

    modules = [kind(partial(Chatty, lr=0.05)) for kind in (Probe, Asking)]
    for module in modules:
        trainer = fit(module, StochasticDeltaRule(seed=0))
    assert_same(*(module.state_dict() for module in modules))
    assert "rate" not in vars(trainer.optimizers[0])


@pytest.mark.parametrize(
    "hook", ["on_train_batch_start", "on_after_backward", "on_before_optimizer_step"]
)
def test_a_projection_in_a_hook_is_kept(hook):
    project = on(hook, lambda _, m: [p.data.clamp_(-0.2, 0.2) for p in m.parameters()])
    assert_noise_leaves_no_trace(Tilted, project)


def test_weights_tied_through_data_under_separate_optimisers():
    class Tied(Tilted):
        def __init__(self):
            super().__init__(manual=True)
            self.twin = nn.Parameter(torch.empty(0))
            self.twin.data = self.net[0].weight.data.T

        def configure_optimizers(self):
            return [plain_sgd([self.twin]), plain_sgd(self.net.parameters())]

        def finish(self, index):
            for optimizer in self.optimizers():
                optimizer.step()

    assert_noise_leaves_no_trace(Tied, steps=24)


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("rule", [AbsoluteNoise(0.1), Rounding(2)])
def test_a_rare_write_inside_the_step_reaches_the_mean(rule, manual):
    class Writing(Tilted):
        def loss(self, index):
            if index == 5:
                self.net[0].weight.data[3, 2] += 5
            return super().loss(index)

    module = Writing(standstill, manual)
    fit(module, WeightNoiseCallback(rule, evaluate_rounded=False), max_epochs=1)
    assert module.net[0].weight[3, 2].item() == pytest.approx(
        module.first["net.0.weight"][3, 2] + 5
    )
    module.first["net.0.weight"][3, 2] = module.net[0].weight[3, 2].item()
    module.assert_unmoved()


def test_max_norm_is_kept_in_the_rows_that_were_looked_up():
    class Embedded(Probe):
        def training_step(self, batch, batch_idx):
            return self.table(torch.tensor([batch_idx])).sum() + loss_of(self.net, batch_idx)

    module = Embedded(standstill)
    module.table = nn.Embedding(5000, 4, max_norm=0.1)
    before = module.table.weight.detach().clone()
    fit(module, StochasticDeltaRule(max_ratio=None))
    expected = 0.1 * nn.functional.normalize(before[:6])
    torch.testing.assert_close(module.table.weight[:6].detach(), expected, rtol=0, atol=0.05)
    assert torch.equal(module.table.weight[6:], before[6:])


@pytest.mark.parametrize(
    ("until", "columns"),
    [
        ("finish", 5),
        ("finish", 2),
        ("on_after_backward", 5),
        ("optimizer_step", 2),
        ("on_train_batch_end", 5),
    ],
)
@pytest.mark.parametrize("rule", [AbsoluteNoise(0.1), RULES["stateful"]])
@pytest.mark.parametrize("step", [3, 9], ids=["a first step", "a step that logs"])
def test_a_draw_that_is_written_back_is_refused_and_leaves_no_noise(rule, until, columns, step):
    class Saving(Tilted):
        def loss(self, index):
            self.saved = self.net[0].weight.detach().clone()
            return super().loss(index)

    def write_back(self, *arguments):
        getattr(Tilted, until)(self, *arguments)
        if len(self.draws) == step:
            self.net[0].weight.data[:, :columns] = self.saved[:, :columns]

    setattr(Saving, until, write_back)
    module = Saving(standstill, until == "finish")
    with pytest.raises(ValueError, match=r"^'net\.0\.weight' got back.*callback\.exact\(\)"):
        fit(module, WeightNoiseCallback(rule), log_every_n_steps=9)
    assert len(module.draws) == step
    module.assert_unmoved()


def test_a_proximal_step_towards_the_grid_is_the_users():
    class Proximal(Tilted):
        def optimizer_step(self, *arguments):
            super().optimizer_step(*arguments)
            weight = self.net[0].weight.data
            scale = weight.abs().amax(1, keepdim=True) / 1.5
            weight.lerp_((weight / scale).round().clamp(-2, 1) * scale, 0.3)

    control, module = Proximal(), Proximal()
    fit(control)
    fit(module, WeightNoiseCallback(Rounding(2), evaluate_rounded=False))
    assert_same(module.state_dict(), control.state_dict())


def lerp(share):
    return lambda weight, old: weight.data.lerp_(old, share)


@pytest.mark.parametrize(
    "write", [lambda weight, old: weight.data[..., :3].copy_(old[..., :3]), lerp(0.5), lerp(-0.3)]
)
def test_a_step_that_is_taken_back_in_part(write):
    class Hedging(Tilted):
        def finish(self, index):
            with self.exact():
                saved = {p: p.detach().clone() for p in self.parameters()}
            self.optimizers().step()
            for weight, old in saved.items():
                write(weight, old)

    assert_noise_leaves_no_trace(lambda: Hedging(manual=True), atol=1e-4)


@pytest.mark.parametrize("until", ["finish", "optimizer_step", "on_train_batch_end"])
def test_an_attack_that_is_subtracted_after_the_step(until):
    class Attacked(Tilted):
        def loss(self, index):
            self.undo = attack(self, "subtract")
            return super().loss(index)

    def undo(self, *arguments):
        getattr(Tilted, until)(self, *arguments)
        self.undo()

    setattr(Attacked, until, undo)
    optimizer = partial(torch.optim.SGD, lr=0.1)
    assert_noise_leaves_no_trace(lambda: Attacked(optimizer, until == "finish"), atol=1e-5)


@pytest.mark.parametrize("sigma", [0.0, 1e-8, 1e-7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sparse_update_near_a_drained_draw_is_kept(sigma, dtype):
    class Looking(Tilted):
        def __init__(self):
            super().__init__(partial(torch.optim.SGD, lr=0.01), manual=True)
            self.table = nn.Parameter(torch.arange(40_000.0).cos().view(-1, 4).to(dtype))

        def loss(self, index):
            return self.table[index + 1].sum() + super().loss(index)

    control, module = Looking(), Looking()
    fit(control)
    fit(module, WeightNoiseCallback(AbsoluteNoise(sigma)))
    assert_same(module.state_dict(), control.state_dict())


@pytest.mark.parametrize(
    ("rule", "write"),
    [
        (Rounding(2), lambda weight: weight.mul_(weight.abs() > 0.1)),
        (Rounding(quantizer=lambda w: 0.3 * w.sign()), lambda weight: weight.clamp_(-0.3, 0.3)),
    ],
)
def test_a_projection_onto_a_point_of_the_grid_is_kept(rule, write):
    class Projecting(Tilted):
        def finish(self, index):
            self.optimizers().step()
            write(self.net[0].weight.data)

    control, module = Projecting(manual=True), Projecting(manual=True)
    fit(control)
    fit(module, WeightNoiseCallback(rule, evaluate_rounded=False))
    assert_same(module.state_dict(), control.state_dict())


def test_an_rnn_whose_weights_move_at_every_call():
    """On a GPU, `flatten_parameters` copies them to a new buffer and calls `set_`."""

    class Recurrent(Probe):
        def training_step(self, batch, batch_idx):
            for weight in self.rnn.parameters():
                with torch.no_grad():
                    weight.set_(weight.clone())
            layouts.append(callback._step.engine.weights)
            return self.rnn(torch.ones(3, 2))[0].sum() + loss_of(self.net, batch_idx)

    module, callback, layouts = Recurrent(standstill), StochasticDeltaRule(max_ratio=None), []
    module.rnn = nn.LSTM(2, 3)
    before = snapshot(module.named_parameters())
    fit(module, callback, max_epochs=3)
    assert_same(module.named_parameters(), before)
    assert all(layout is layouts[0] for layout in layouts)


def test_the_learning_rate_finder_in_the_middle_of_a_fit():
    class Finder(MidFitFinder):
        def lr_find(self, trainer, module):
            super().lr_find(trainer, module)
            module.assert_unmoved()

    module = Probe(standstill)
    fit(module, StochasticDeltaRule(max_ratio=None), Finder(), max_epochs=3)
    module.assert_unmoved()


def test_stochastic_rounding_and_a_clamp_onto_its_grid_are_no_copy():
    class Clamping(Tilted):
        def finish(self, index):
            self.optimizers().step()
            self.net[0].weight.data.clamp_(-0.15, 0.15)

    def binarise(weight):
        return torch.where(torch.rand_like(weight) < (weight / 0.15 + 1) / 2, 0.15, -0.15)

    control, module = Clamping(manual=True), Clamping(manual=True)
    fit(control)
    fit(module, WeightNoiseCallback(Rounding(quantizer=binarise), evaluate_rounded=False))
    assert_same(module.state_dict(), control.state_dict())


def test_a_schedule_free_switch_inside_a_rounded_validation():
    class Switching(Tilted):
        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.optimizers[0].train()

        def validation_step(self, batch, batch_idx):
            self.trainer.optimizers[0].eval()
            self.levels = len(self.net[0].weight[0].unique())

    control, module = (Switching(partial(schedulefree.SGDScheduleFree, lr=0.1)) for _ in range(2))
    fit(control, validate=True)
    fit(module, callback := WeightNoiseCallback(Rounding(2)), validate=True)
    with callback.exact():
        assert_same(module.state_dict(), control.state_dict())
    assert module.levels <= 4


def test_a_callback_can_be_pickled_with_its_module_during_a_fit():
    module, copies = Probe(standstill), []
    module.noise = StochasticDeltaRule(max_ratio=None)
    fit(module, module.noise, on("on_train_epoch_end", lambda _, m: copies.append(pickle.dumps(m))))
    assert_same(pickle.loads(copies[-1]).noise.sigma, module.noise.sigma)


def test_an_optimisers_getter_is_no_step():
    class Counting(torch.optim.SGD):
        def current_step(self):
            return 0

    class Asking(Tilted):
        def loss(self, index):
            self.optimizers().current_step()
            return super().loss(index)

    callbacks = [StochasticDeltaRule(seed=0, max_ratio=None) for _ in range(2)]
    for kind, callback in zip((Tilted, Asking), callbacks, strict=True):
        fit(kind(partial(Counting, lr=0.1), manual=True), callback)
    assert_same(*(callback.sigma for callback in callbacks))


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("taken", ["in each step", "in the first step"])
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.clamp_(-0.1, 0.1),
        lambda weight: weight.data.mul_(0.9).add_(0.01),
        lambda weight: weight[..., 0].zero_(),
    ],
)
def test_a_write_to_a_state_dict_is_one_to_the_means(write, taken, manual):
    class Writing(Tilted):
        state = None

        def loss(self, index):
            if self.state is None or taken == "in each step":
                self.state = self.net.state_dict()
            for weight in self.state.values():
                write(weight)
            return super().loss(index)

        def finish(self, index):
            super().finish(index)
            write(self.state["2.weight"])

    assert_noise_leaves_no_trace(lambda: Writing(manual=manual))


def test_a_teacher_that_follows_through_state_dicts_learns():
    class Teaching(Tilted):
        def __init__(self):
            super().__init__()
            self.teacher = copy.deepcopy(self.net)

        def loss(self, index):
            states = (part.state_dict().values() for part in (self.teacher, self.net))
            for theirs, ours in zip(*states, strict=True):
                theirs.lerp_(ours, 0.5)
            return super().loss(index)

    assert_noise_leaves_no_trace(Teaching)


def test_a_load_and_then_other_writes_in_one_step():
    class Resetting(Tilted):
        def loss(self, index):
            if index == 3:
                self.load_state_dict(self.first)
                self.net[2].weight.data += 0.5
                self.state_dict()["net.0.weight"].clamp_(-0.2, 0.2)
            return super().loss(index)

    assert_noise_leaves_no_trace(Resetting, atol=1e-5)
