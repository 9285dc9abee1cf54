"""The contract on writes holds in the fused form, through interrupts and failures too."""

import math
import sys
from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_sdr import WeightNoise, WeightNoiseCallback, _triton
from lightning_sdr.noise.kernels import kernels_for
from lightning_sdr.noise.kernels.variants import variant_of
from tests.helpers import quiet_trainer
from tests.kernels import launches, on_kernel_devices, torch_form
from tests.noise.kernel_support import (
    DTYPES,
    RULES,
    assert_close,
    assert_equal,
    on_cpu,
    rules,
    small,
    twins,
)
from tests.noise.test_contract import WRITES

pytestmark = on_kernel_devices


@pytest.mark.parametrize(
    ("name", "dtype"),
    list(zip(["delta", "relative", "analog", "torchao", "signed"], DTYPES * 2, strict=False)),
    ids=str,
)
def test_the_mean_gains_what_the_draw_gained(name, dtype, device):
    model = nn.ParameterList(torch.randn(6, 8) for _ in range(len(WRITES) + 1)).to(device, dtype)
    noise, means = WeightNoise(model, rule=RULES[name]), on_cpu(model)
    with noise.sampled():
        drawn, (bank,) = on_cpu(model), noise._step.engine.banks
        assert not bank.changed()
        for weight, write in zip(model, WRITES.values(), strict=False):
            write(values := weight.detach().cpu())
            weight.data.copy_(values)
        gains = [now.double() - then for now, then in zip(on_cpu(model), drawn, strict=True)]
        assert bank.changed() == {at for at, gain in enumerate(gains) if gain.any()}
    for weight, mean, gain in zip(on_cpu(model), means, gains, strict=True):
        assert torch.equal(weight[gain == 0], mean[gain == 0])
        assert_close([weight], [(mean + gain).to(dtype)])


@rules("ratio", "signed")
def test_masks_loaded_means_and_writes_in_a_later_block(rule, device):
    model = small(device)
    model[0].data[0, 0] = model[0].data[32, 0] = -math.inf
    noise, expected = WeightNoise(model, rule=rule), on_cpu(model)
    with noise.sampled():
        model.load_state_dict(model.state_dict())
    assert_equal(model, expected)
    with noise.sampled():
        model[0].data[32, 0], model[0].data[32, 1] = 2.0, -math.inf
    expected[0][32, 0], expected[0][32, 1] = 2.0, -math.inf
    assert_equal(model, expected)


@rules("relative", "torchao")
@pytest.mark.parametrize("moved", [torch.clone, lambda t: t.T.contiguous().T, torch.Tensor.double])
def test_a_draw_may_be_given_new_memory(rule, moved, device):
    model = small(device)
    noise, expected = WeightNoise(model, rule=rule), on_cpu(model)
    with noise.sampled():
        for weight in model:
            weight.data = moved(weight.data)
        model[1].data[2, 3] = math.inf
    expected[1][2, 3] = math.inf
    assert_equal([weight.float() for weight in model], expected)


@rules("relative", "signed")
def test_exact_shows_the_means_and_keeps_the_graph(rule, device):
    model = small(device)
    noise, means = WeightNoise(model, rule=rule), on_cpu(model)
    with noise.sampled():
        drawn, loss = on_cpu(model), model[1].square().sum()
        with noise.exact():
            assert_equal(model, means)
        assert_equal(model, drawn)
        loss.backward()
    assert_equal([model[1].grad], [2 * drawn[1]])
    assert_equal(model, means)


@rules("relative", "signed")
def test_a_changed_draw_can_be_taken_back_after_exact(rule, device):
    model = small(device)
    noise, means = WeightNoise(model, rule=rule), on_cpu(model)
    with noise.sampled():
        saved = model[1].detach().clone()
        model[1].data += 0.5
        with noise.exact():
            assert_close(model, [means[0], means[1] + 0.5])
        assert_equal([model[1]], [saved + 0.5])
        model[1].data.copy_(saved)
    assert_equal(model, means)


@rules("delta")
def test_sigma_may_be_updated_while_a_changed_draw_is_held(rule, device):
    model = small(device)
    noise, means = WeightNoise(model, rule=rule), on_cpu(model)
    model[1].grad, before = torch.ones_like(model[1]), on_cpu(noise.state_dict()["sigma"].values())
    with noise.sampled():
        model[1].data += 0.5
        noise._step.engine.update(None, 1.0)
    assert not torch.equal(noise.state_dict()["sigma"]["1"], before[1])
    assert_close(model, [means[0], means[1] + 0.5])


@rules("delta", "signed")
def test_a_write_to_a_state_dict_reaches_the_mean_beside_one_to_the_draw(rule, device):
    model = small(device)
    noise, expected, state = WeightNoise(model, rule=rule), on_cpu(model), None
    for _ in range(2):
        with noise.sampled():
            state = state or model.state_dict()
            assert_equal([state["1"]], [expected[1]])
            state["0"].mul_(0.5)
            model[0].data[3, 3] += 1
        expected[0].mul_(0.5)[3, 3] += 1
        assert_close([*model, *state.values()], expected * 2)


@rules("analog", "signed")
def test_autograd_sees_each_write(rule, device):
    model = small(device)
    noise, weight = WeightNoise(model, rule=rule), model[1]
    weight.grad = torch.ones_like(weight)
    stale = [weight.square().sum()]
    with noise.sampled():
        with pytest.raises(RuntimeError, match="inplace"):
            stale.pop().backward()
        stale.append(weight.square().sum())
    with pytest.raises(RuntimeError, match="inplace"):
        stale.pop().backward()
    written = weight.grad if rule.uses("deploy") else weight
    version = written._version
    noise.update()
    noise.after_step()
    assert written._version > version


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_plain_loop_that_writes_a_random_draw_back_is_stopped(dtype, device):
    model = small(device).to(dtype)
    noise, means = WeightNoise(model, rule=RULES["relative"]), on_cpu(model)
    with noise.sampled():
        saved = model[0].detach().clone()
    model[0].data.copy_(saved)
    with pytest.raises(ValueError, match=r"'0' got back.*noise\.exact"), noise.sampled():
        pass
    assert_equal(model, means)
    with noise.sampled():
        pass


def test_weights_that_rest_or_whose_draw_is_themselves_are_no_copy(device):
    model = small(device)
    model[1].data.zero_()
    noise, means = WeightNoise(model, rule=RULES["relative"]), on_cpu(model)
    for _ in range(3):
        with noise.sampled():
            pass
        assert_equal(model, means)


class WritesBack(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.saved = nn.Parameter(torch.randn(8, 8)), None

    def training_step(self, batch):
        self.saved = self.weight.detach().clone()
        return self.weight.sum() * 0

    def write_back(self, *_):
        if self.saved is not None:
            self.weight.data.copy_(self.saved)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(
    "hook", ["on_train_batch_start", "on_train_batch_end", "on_after_backward"]
)
def test_a_fit_that_writes_a_random_draw_back_is_stopped(hook, device):
    model = type("Writer", (WritesBack,), {hook: WritesBack.write_back})()
    means = on_cpu([model.weight])
    trainer = quiet_trainer(WeightNoiseCallback(RULES["relative"]), accelerator=device)
    with pytest.raises(ValueError, match="'weight' got back"):
        trainer.fit(model, DataLoader([0, 1]))
    assert_equal([model.weight], means)


@pytest.fixture
def failing(monkeypatch):
    """Return what makes a kernel's next launch raise, after some of its programs have run."""
    from lightning_sdr.noise.kernels.bank import FusedBank

    launch = FusedBank._launch

    def fail(name, error, programs):
        def instead(bank, kernel, owners, *arguments, **options):
            if kernel.fn.__name__ != name:
                return launch(bank, kernel, owners, *arguments, **options)
            monkeypatch.setattr(FusedBank, "_launch", launch)
            launch(bank, kernel, owners, *arguments, programs=programs)
            raise error

        monkeypatch.setattr(FusedBank, "_launch", instead)

    return fail


@pytest.mark.parametrize("kernel", ["keep_and_draw", "restore"])
@pytest.mark.parametrize("programs", [0, 1, 3])
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_interrupt_or_a_failed_launch_leaves_no_noise(kernel, programs, error, failing, device):
    model = small(device)
    noise = WeightNoise(model, rule=RULES["relative"])
    with noise.sampled():
        pass
    model[0].data += 1  # So what was kept before is of no use.
    model[1].data += 1
    means = on_cpu(model)
    failing(kernel, error, programs)
    with pytest.raises(error), noise.sampled():
        pass
    assert not noise._step.engine.held
    assert_equal(model, means)


def plant(fault, monkeypatch):
    """Make the kernels wrong in one way."""
    from lightning_sdr.noise.kernels import bank, tables

    launch, make = bank.FusedBank._launch, tables.Tables.__init__

    def without_inspection(self, kernel, *arguments, **options):
        if kernel.fn.__name__ != "inspect_gradients":
            launch(self, kernel, *arguments, **options)

    def with_one_part(self, *arguments):
        make(self, *arguments)
        self.rows[:, tables.blocks.PARTS.value] = 1

    if fault == "no Triton":
        monkeypatch.setitem(sys.modules, "lightning_sdr.noise.kernels.check", None)
    elif fault == "wrong values":
        monkeypatch.setattr(bank, "strength_of", lambda *_: 0.49)
    elif fault == "an overflow goes unreported":
        monkeypatch.setattr(bank.FusedBank, "_launch", without_inspection)
    else:
        monkeypatch.setattr(tables.Tables, "__init__", with_one_part)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("absolute", "no Triton"),
        ("absolute", "wrong values"),
        ("delta", "an overflow goes unreported"),
        ("relative", "only the first part is summed"),
    ],
)
def test_kernels_that_fail_their_check_are_never_used(name, fault, monkeypatch, device):
    rule = RULES[name]
    monkeypatch.setattr(kernels_for(variant_of(rule, torch.float32)), "_trusted", {})
    monkeypatch.setattr(_triton, "_reported", set())
    plant(fault, monkeypatch)
    model, twin = small(device), small("cpu")
    noise, oracle = (WeightNoise(each, rule=rule, seed=0) for each in (model, twin))
    for first in (True, False):
        warns = pytest.warns(UserWarning, match="plain PyTorch") if first else nullcontext()
        with warns, launches() as names, noise.sampled(), torch_form(), oracle.sampled():
            assert_close(model, twin)
    assert not names


def test_what_ships_is_the_torch_forms_work(device):
    (model, noise), (twin, oracle) = twins(small, RULES["signed"], device)
    with noise.sampled():
        pass
    means = on_cpu(model)
    with launches() as names, noise.deployed(), oracle.deployed():
        assert_equal(model, twin)
    assert not names
    assert_equal(model, means)


def test_changed_and_loaded_tensors_are_known(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)
    noise, loaded = WeightNoise(model, max_ratio=None), nn.Linear(8, 8).to(device).state_dict()
    with noise.sampled():
        model[1].weight.data[0] += 1
    (bank,) = noise._step.engine.banks
    bank.report_absorbed()
    assert [weight.context.name for weight in bank.weights if weight.absorbed] == ["1.weight"]
    with noise.sampled():
        model[0].load_state_dict(loaded)
    assert torch.equal(model[0].weight, loaded["weight"])
