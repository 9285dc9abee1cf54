"""BatchNorm's statistics are measured at the weights that will be used, on repeated inputs."""

import copy
import pickle
import signal
from collections import UserDict, deque
from dataclasses import dataclass
from inspect import signature

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_sdr import (
    RelativeNoise,
    Rounding,
    WeightNoise,
    WeightNoiseCallback,
    refresh_batch_norm,
)
from lightning_sdr._versions import is_older
from lightning_sdr.noise.batch_norm import calls, sampling
from tests.callbacks.sdr_support import on, weights_in
from tests.helpers import WEIGHTS_ONLY, assert_same, averaging_callback, quiet_trainer, snapshot

BATCHES = 5 + torch.randn(40, 256, 4, generator=torch.Generator().manual_seed(0))
RULES = {"lasting": RelativeNoise(1.0), "rounding": Rounding(2), "turns": Rounding((4, 2))}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 6), nn.BatchNorm1d(6)
    )


class Normed(LightningModule):
    """Its `forward` calls the layers one by one, so only that method can be repeated."""

    def __init__(self, call=lambda module, x: module(x)):
        super().__init__()
        self.net, self.call, self.validated = network(), call, []
        self.passes = deque()  # What a repeat appends to a list is taken back.

    def forward(self, x):
        self.passes.append(self.training)
        for layer in self.net:
            x = layer(x)
        return x

    def training_step(self, batch, batch_idx):
        torch.manual_seed(batch_idx)
        return (self.call(self, BATCHES[batch_idx].clone())[:, :4] - 1).square().mean()

    def validation_step(self, batch):
        self.validated.append(snapshot([*self.net.named_parameters(), *self.net.named_buffers()]))
        self.log("val", 1.0 + self.current_epoch, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def train(module, *callbacks, batches=40, ckpt_path=None, **options):
    trainer = quiet_trainer(*callbacks, **options)
    loaders = (DataLoader(range(count), batch_size=None) for count in (batches, 1))
    trainer.fit(module, *loaders, ckpt_path=ckpt_path, **WEIGHTS_ONLY)
    return trainer


def assert_measured_on(batches, state):
    """The oracle is torch's own `update_bn` at the same weights, with dropout off."""
    oracle = network()
    oracle.load_state_dict({name.removeprefix("net."): value for name, value in state.items()})
    held, oracle[2].p = snapshot(oracle.state_dict()), 0
    torch.optim.swa_utils.update_bn(batches, oracle)
    for name, value in oracle.state_dict().items():
        if "running" in name:
            torch.testing.assert_close(held[name], value, rtol=1e-4, atol=1e-5)


@every_rule
@pytest.mark.parametrize("weights_only", [False, True])
def test_validation_the_best_checkpoint_and_an_early_end_have_true_statistics(rule, weights_only):
    module, saver = Normed(), ModelCheckpoint(".", monitor="val", save_weights_only=weights_only)
    train(module, WeightNoiseCallback(rule), saver, EarlyStopping("val", patience=1), max_epochs=99)
    first, last = module.validated
    for state in (first, last):
        assert_measured_on(BATCHES[-4:], state)
    assert_same({n[4:]: v for n, v in weights_in(saver.best_model_path).items()}, first)
    assert_same(module.net.state_dict(), last)
    assert list(module.passes) == ([True] * 40 + [False] * 4) * 2


CALLS = {
    "by name": lambda module, x: module.forward(x),
    "by keyword": lambda module, x: module(x=x),
    "a submodule": lambda module, x: module.net(x),
    "a submodule by name": lambda module, x: module.net.forward(x),
    "and overwrites its input": lambda module, x: (
        module(x.clone()),
        module.eval()(x.zero_()),
        module.train(),
    )[0],
    "checkpointed": lambda module, x: checkpoint(module.net, x, use_reentrant=False),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_way_to_call_the_model(call):
    train(
        module := Normed(call), WeightNoiseCallback(Rounding(2)), limit_val_batches=0, max_epochs=5
    )
    assert_measured_on(BATCHES[-16:], module.state_dict())
    assert not any("forward" in vars(each) for each in module.modules())


def test_two_domains_count_alike():
    module = Normed(lambda module, x: module(x) + module(x + 3))
    train(module, WeightNoiseCallback(Rounding(2)), max_epochs=1)
    assert_measured_on([*BATCHES[-4:], *BATCHES[-4:] + 3], module.state_dict())


def test_a_short_last_batch_is_passed_over_and_frequent_validation_repeats_one_batch():
    def call(module, x):
        return module(x[:2] if module.trainer.global_step % 5 == 4 else x)

    module = Normed(call)
    train(module, WeightNoiseCallback(Rounding(2)), batches=10, val_check_interval=5, max_epochs=1)
    assert list(module.passes) == ([True] * 5 + [False]) * 2
    assert_measured_on(BATCHES[8:9], module.state_dict())


@pytest.mark.parametrize("rule", [Rounding(8), RelativeNoise(0.01), RelativeNoise(3.0)], ids=repr)
def test_a_few_rows_replace_only_running_averages_that_are_clearly_wrong(rule):
    class Still(Normed):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

        def on_train_batch_end(self, *_):
            self.running = self.net[1].running_var.clone()

    module = Still(lambda module, x: module(x[:32]))
    options = {"batches": 15, "max_epochs": 99, "check_val_every_n_epoch": 1}
    train(module, WeightNoiseCallback(rule), EarlyStopping("val", patience=5), **options)
    one_batch = module.net[0](BATCHES[14, :32]).var(0)
    expected = one_batch if getattr(rule, "ratio", 0) > 1 else module.running
    torch.testing.assert_close(module.net[1].running_var, expected)


def test_the_pixels_of_one_image_are_no_evidence_of_their_own():
    images = torch.randn(8, 2, 1, 1) + 0.1 * torch.randn(8, 2, 30, 30)
    measured, true = (
        [images.mean((0, 2, 3)), images.var((0, 2, 3))],
        [torch.zeros(2), torch.ones(2)],
    )
    rows, biased = [sampling.row_moments(images)], [true[0] + 30, true[1]]
    torch.testing.assert_close(sampling.best_guess(measured, rows, true), true)
    torch.testing.assert_close(sampling.best_guess(measured, rows, biased), measured)


@dataclass
class Batch:
    x: torch.Tensor


@pytest.mark.parametrize("wrap", [Batch, lambda x: UserDict(x=x)])
def test_an_input_that_forward_changes_is_repeated_as_it_came(wrap, monkeypatch):
    class Unpacking(Normed):
        def forward(self, batch):
            own = vars(batch) if isinstance(batch, Batch) else batch
            own["x"] = super().forward(own["x"])
            return own.pop("x")

    monkeypatch.setattr(calls, "MOST_BYTES", 2 * BATCHES[0].nbytes)
    module = Unpacking(lambda module, x: module(wrap(x)))
    train(module, WeightNoiseCallback(Rounding(2)), max_epochs=1)
    assert_measured_on(BATCHES[-2:], module.state_dict())


def test_forward_keeps_its_signature():
    module = Normed(
        lambda module, x: module(**dict.fromkeys(signature(module.forward).parameters, x))
    )
    train(module, WeightNoiseCallback(Rounding(2)), max_epochs=1)
    assert_measured_on(BATCHES[-4:], module.state_dict())


@pytest.mark.filterwarnings("ignore:.*fit.ckpt_path=")
def test_after_ctrl_c_the_model_and_its_checkpoint_have_true_statistics():
    def interrupt(trainer, _):
        if trainer.global_step == 30:
            raise KeyboardInterrupt

    module, handler = Normed(), signal.getsignal(signal.SIGINT)
    callbacks = WeightNoiseCallback(RULES["lasting"]), on("on_train_batch_end", interrupt)
    with pytest.raises(SystemExit):
        train(module, *callbacks, OnExceptionCheckpoint("."))
    signal.signal(signal.SIGINT, handler)
    for state in (module.state_dict(), weights_in("on_exception.ckpt")):
        assert_measured_on(BATCHES[27:30], state)


def test_a_lazy_layer_and_an_expanded_buffer_in_a_run_of_one_batch():
    module = Normed()
    module.net[4], module.table = nn.LazyBatchNorm1d(), nn.Buffer(torch.zeros(1).expand(3))
    train(module, WeightNoiseCallback(RULES["lasting"]), max_steps=1, limit_val_batches=0)
    assert_measured_on(BATCHES[:1], module.net.state_dict())


def test_the_kept_inputs_are_capped(monkeypatch):
    monkeypatch.setattr(calls, "MOST_BYTES", 2 * BATCHES[0].nbytes)
    train(module := Normed(), WeightNoiseCallback(Rounding(2)), max_epochs=1)
    assert_measured_on(BATCHES[-2:], module.state_dict())


@every_rule
def test_the_repeats_change_nothing_that_is_learned(rule):
    class Busy(Normed):
        """It learns from its running statistics, from random numbers, and from what it keeps."""

        def __init__(self):
            super().__init__(lambda module, x: module(x) + module.eval()(x).detach().tanh())
            self.queue, self.count = nn.Buffer(torch.zeros(())), 0
            self.teacher, self.seen = nn.Parameter(torch.zeros(()), False), []

        def forward(self, x):
            self.queue += x.mean()
            self.count += 1
            self.teacher.data = 0.9 * self.teacher + 0.1
            self.seen.append(x.mean())
            self.log("seen", 1.0, batch_size=1)
            return super().forward(x) + 1e-3 * (
                self.queue + self.count + self.teacher + sum(self.seen) + torch.rand(())
            )

        def training_step(self, batch, batch_idx):
            loss = (self.call(self.train(), BATCHES[batch_idx]) - 1).square().mean()
            self.train()
            return loss

    ends, save = [], on("on_train_batch_end", lambda trainer, _: trainer.save_checkpoint("step"))
    for callbacks in ([], [save]):
        module = Busy()
        train(module, WeightNoiseCallback(rule), *callbacks, batches=6, limit_val_batches=0)
        ends.append([*module.parameters(), module.queue, module.count])
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@every_rule
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_before_backward"])
def test_a_resume_is_exact_in_the_statistics_too(rule, hook):
    unbroken, resumed = Normed(), Normed()
    save = on(hook, lambda t, _: t.global_step == 30 and t.save_checkpoint("cut"))
    train(unbroken, WeightNoiseCallback(rule), save)
    train(resumed, WeightNoiseCallback(rule), ckpt_path="cut")
    for name, value in unbroken.state_dict().items():
        if hook == "on_train_batch_end" or "tracked" not in name:
            assert torch.equal(resumed.state_dict()[name], value), name


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning")
@pytest.mark.parametrize("what", ["in place", "a wrapper", "the whole module"])
def test_a_compiled_model_is_measured_and_compiles_once(what):
    class Compiled(Normed):
        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return (self(batch)[:, :4] - 1).square().mean()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    module, graphs = Compiled(), []
    trained, options = module, {"backend": backend, "fullgraph": True}
    if what == "in place":
        module.net.compile(**options)
    elif what == "a wrapper":
        module.net = torch.compile(module.net, **options)
    else:
        trained = torch.compile(module, **options)
    save = on("on_train_epoch_end", lambda trainer, _: trainer.save_checkpoint("epoch"))
    trainer = quiet_trainer(WeightNoiseCallback(Rounding(2)), save, limit_val_batches=0)
    trainer.fit(trained, DataLoader(BATCHES, batch_size=None))
    state = {name.replace("_orig_mod.", ""): value for name, value in module.state_dict().items()}
    assert_measured_on(BATCHES[-4:], state)
    assert len(graphs) <= 1 or is_older("torch", "2.6")


def test_autocast_is_repeated_too():
    module = Normed(lambda module, x: module(x.bfloat16()))
    train(module, WeightNoiseCallback(Rounding(2)), precision="bf16-mixed", max_epochs=1)
    with torch.autocast("cpu"):
        features = module.net[0](BATCHES[-4:].bfloat16()).float()
    torch.testing.assert_close(module.net[1].running_mean, features.mean((0, 1)), rtol=0.01, atol=0)


@every_rule
def test_a_weight_average_gets_its_own_statistics(rule):
    module, saver = Normed(), ModelCheckpoint(".")
    train(
        module,
        averaging_callback("EMAWeightAveraging")(decay=0.9),
        WeightNoiseCallback(rule),
        saver,
    )
    for state in (module.validated[-1], module.state_dict(), weights_in(saver.best_model_path)):
        assert_measured_on(BATCHES[-4:], state)
        assert torch.equal(*(next(iter(it.values())) for it in (state, module.validated[-1])))


def test_two_callbacks_measure_once_at_the_weights_of_both():
    first = WeightNoiseCallback(Rounding(2), include="net.0.*")
    second = WeightNoiseCallback(Rounding(3), include="net.3.*", name="second")
    train(module := Normed(), first, second, max_epochs=1)
    assert module.passes.count(False) == 4
    assert_measured_on(BATCHES[-4:], module.validated[0])
    assert_same(module.net.state_dict(), module.validated[0])


def test_weights_that_stay_exact_get_other_statistics_when_they_are_rounded():
    module, callback = Normed(), WeightNoiseCallback(Rounding(2), evaluate_rounded=False)
    train(module, callback, max_epochs=1)
    assert_measured_on(BATCHES[-4:], exact := snapshot(module.state_dict()))
    callback.round_weights()
    assert not torch.equal(module.net[0].weight, exact["net.0.weight"])
    assert_measured_on(BATCHES[-4:], module.state_dict())


def test_a_frozen_layer_and_a_later_evaluation_keep_their_statistics():
    module, callback = Normed(), WeightNoiseCallback(Rounding(2))
    module.net[4].eval()
    trainer = train(module, callback, max_epochs=1)
    assert module.net[4].running_var.eq(1).all()
    module.net[1].running_mean.fill_(7)
    trainer.validate(module, DataLoader([0]), verbose=False)
    assert module.validated[-1]["1.running_mean"].eq(7).all()


def test_a_forward_that_cannot_be_repeated_is_named_and_the_run_goes_on():
    class Forces(Normed):
        def forward(self, x):
            energy = super().forward(x.requires_grad_())
            return energy + torch.autograd.grad(energy.sum(), x, create_graph=True)[0].sum()

    with pytest.warns(UserWarning, match=r"failed when it was repeated.*refresh_batch_norm"):
        train(module := Forces(), WeightNoiseCallback(Rounding(2)), batches=3)
    assert len(module.validated) == 2
    assert all(each.training for each in module.modules())


def test_copies_that_are_made_during_a_batch_run_by_themselves():
    def look(_, module):
        net = module.net
        twins = (
            copy.deepcopy(net),
            pickle.loads(pickle.dumps(net)),
            net._replicate_for_data_parallel(),
        )
        for twin in twins:
            twin._modules = {"0": nn.Identity()}
            assert torch.equal(twin(BATCHES[0]), BATCHES[0])

    train(Normed(), WeightNoiseCallback(Rounding(2)), on("on_before_backward", look), max_steps=1)


@every_rule
@pytest.mark.parametrize("use", ["deployed", "eval", "state_dict", "copy"])
def test_a_plain_loop(rule, use):
    def loop(between):
        model = network()
        noise, optimizer = WeightNoise(model, rule=rule), torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(2):
            model.train()
            torch.manual_seed(0)
            for batch in BATCHES:
                optimizer.zero_grad()
                with noise.sampled():
                    (model(batch) - 1).square().mean().backward()
                optimizer.step()
            left = snapshot(model.named_buffers())
            between(model, noise)
        return [left, dict(model.named_parameters())]

    def evaluate(model, noise):
        with noise.deployed() if use == "deployed" else torch.no_grad():
            if use in ("eval", "state_dict"):
                getattr(model, use)()
            statistics = snapshot(
                (copy.deepcopy(model) if use == "copy" else model).named_buffers()
            )
        with noise.deployed():
            assert_measured_on(BATCHES[-4:], statistics | snapshot(model.named_parameters()))
        assert not any("train" in vars(each) for each in model.modules())

    torch.testing.assert_close(loop(evaluate), loop(lambda *_: None), rtol=0, atol=0)


def test_a_plain_loops_own_refresh_is_kept():
    model = network()
    with (noise := WeightNoise(model, rule=RULES["lasting"])).sampled():
        model(BATCHES[0])
    refresh_batch_norm(model, BATCHES)
    with noise.deployed():
        assert_measured_on(BATCHES, model.state_dict())
