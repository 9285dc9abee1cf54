"""The fused kernels give what the plain form gives on a CPU, in few launches and with no wait."""

import math
import random
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from benchmarks.bench_gpu_step import all_launches, fused_launches
from lightning_sdr import (
    AbsoluteNoise,
    DeltaRule,
    RelativeNoise,
    Rounding,
    WeightNoise,
    WeightNoiseCallback,
)
from lightning_sdr.noise.model.shards import local
from lightning_sdr.noise.step import FIRST_STEPS
from tests.helpers import cuda_must_not_synchronise, quiet_trainer
from tests.kernels import launches, on_kernel_devices, torch_form
from tests.noise.kernel_support import (
    DTYPES,
    RULES,
    Conv1D,
    assert_close,
    assert_equal,
    fused_names,
    on_cpu,
    rules,
    small,
    twins,
    unaligned,
)

pytestmark = on_kernel_devices


def layouts(seed, dtype, device):
    """Each layout once, in shapes that the seed chooses, with masks, zeros and ties."""
    size = random.Random(seed).choice
    torch.manual_seed(seed)
    model = nn.ModuleDict(
        {
            "rows": nn.Linear(size([72, 136]), size([29, 35]), bias=False),
            "columns": Conv1D(size([16, 72]), size([8, 24])),
            "transposed": nn.Linear(size([8, 24]), size([3, 7])),
            "unaligned": nn.Conv1d(size([8, 16]), size([2, 3]), size([1, 3]), bias=False),
            "channels_last": nn.Conv2d(size([16, 40]), size([2, 6]), size([3, (2, 3)]), bias=False),
            "padded": nn.Embedding(size([4, 9]), 8, padding_idx=size([0, 3])),
        }
    ).to(device, dtype)
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape))
    model.channels_last.to(memory_format=torch.channels_last)
    model.transposed.weight.data = model.transposed.weight.data.T.contiguous().T
    model.unaligned.weight.data = unaligned(model.unaligned.weight.data)
    rows = model.rows.weight.data
    rows[0, :3] = torch.tensor([-math.inf, math.nan, torch.finfo(dtype).min])
    rows[1], rows[2], rows[3], rows[4] = 0, -0.0, 0.5, rows[4] * 1e-6
    rows[5, [1, 2, 70]] = torch.tensor([-6.0, 6, 6]).to(rows)
    rows[6, [1, 2, 70]] = torch.tensor([6.0, -6, -6]).to(rows)
    return model


def give_gradients(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        values = torch.randn(parameter.shape, generator=generator)
        parameter.grad = torch.empty_like(parameter).copy_(values)


def sigmas(noise):
    """Return what is stored: each σ, and what bounds it."""
    state = noise.state_dict()
    return [*state["sigma"].values(), *(t for own in state["state"].values() for t in own.values())]


def one_step(model, noise, seed):
    """Return what each stage leaves."""
    parameters, found = list(model.parameters()), {}
    with noise.sampled():
        found["draw"] = on_cpu(parameters)
    found["restored"] = on_cpu(parameters)
    give_gradients(model, seed)
    parameters[seed % len(parameters)].grad = None
    noise.update(epoch=seed, grad_scale=2.0)
    found["gradients"] = on_cpu(parameter.grad for parameter in parameters)
    for parameter in parameters if noise.rule.stores_sigma else ():
        parameter.data.mul_(1.0625)
    noise.after_step()
    return found | {"sigma": sigmas(noise), "clipped": on_cpu(parameters)}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", RULES)
def test_a_step_agrees_with_the_torch_form(name, dtype, device):
    rule, seed = RULES[name], 3 * list(RULES).index(name) + DTYPES.index(dtype)
    fused, oracle = twins(partial(layouts, seed, dtype), rule, device)
    assert len(fused[1]._step.engine.banks) == 1
    rounds = isinstance(rule, Rounding)
    for step in range(len(rule.widths) if rounds else 1 + rule.stores_sigma):
        means = on_cpu(fused[0].parameters())
        with launches() as names:
            ours = one_step(*fused, seed + step)
        with torch_form():
            theirs = one_step(*oracle, seed + step)
        assert {"keep_and_draw", "restore"} <= set(names)
        assert [bits(t) for t in ours["restored"]] == [bits(t) for t in means]
        assert_equal([ours["draw"][0][0, :3]], [means[0][0, :3]])
        if rounds:
            assert list(map(bits, ours["draw"])) == list(map(bits, theirs["draw"]))
        for stage in ours:
            assert_close(ours[stage], theirs[stage], 8 if stage == "gradients" else 2)


class Experts(nn.Module):
    def __init__(self, inputs, outputs, is_transposed):
        super().__init__()
        self.is_transposed, sizes = is_transposed, (inputs, outputs)
        self.weight = nn.Parameter(torch.randn(2, *(sizes if is_transposed else sizes[::-1])))


def shuffled(seed, device):
    """Any layers, whose axes lie in memory in any order. The first is sure to be fused."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    makers = [
        nn.Linear,
        Conv1D,
        partial(nn.Conv3d, kernel_size=(2, 1, 3)),
        partial(nn.ConvTranspose2d, kernel_size=chance.choice([1, 2])),
        lambda inputs, outputs: nn.ConvTranspose1d(2 * inputs, 2 * outputs, 2, groups=2),
        partial(Experts, is_transposed=chance.random() < 0.5),
    ]
    layers = [nn.Linear, *chance.sample(makers, 3)]
    model = nn.Sequential(*(m(chance.choice([8, 24, 40]), chance.randint(1, 12)) for m in layers))
    for weight in model.to(device, chance.choice(DTYPES)).parameters():
        order = chance.sample(range(weight.dim()), weight.dim())
        back = [order.index(axis) for axis in range(weight.dim())]
        weight.data = weight.data.permute(order).contiguous().permute(back)
    return model


@pytest.mark.parametrize("seed", range(len(RULES)))
def test_any_layers_in_any_order_take_any_writes(seed, device):
    found = []
    for model, noise in twins(
        partial(shuffled, seed), [*RULES.values()][seed % len(RULES)], device
    ):
        chance, means = torch.Generator().manual_seed(seed), on_cpu(model.parameters())
        written = [torch.rand(mean.shape, generator=chance) < 0.02 for mean in means]
        with torch_form() if found else ExitStack(), noise.sampled():
            drawn = on_cpu(model.parameters())
            for weight, where in zip(model.parameters(), written, strict=True):
                weight.data += where.to(weight)
        for weight, mean, where in zip(on_cpu(model.parameters()), means, written, strict=True):
            assert_equal([weight[~where]], [mean[~where]])
        found.append(drawn + on_cpu(model.parameters()))
    assert_close(*found)


def bits(tensor):
    return tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16).tolist()


def test_epsilon_is_the_torch_forms_bit_for_bit_in_every_layout(device):
    def zeros(device):
        model = layouts(1, torch.float32, device)
        model["scalar"] = nn.ParameterList([torch.zeros((), device=device)])
        for parameter in model.parameters():
            parameter.data.zero_()
        return model

    (model, noise), (twin, oracle) = twins(zeros, AbsoluteNoise(1.0), device)
    with noise.sampled(), torch_form(), oracle.sampled():
        assert_equal(model.parameters(), twin.parameters())
        assert model.rows.weight.std().item() == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("grid", ["torchao", "signed"])
@pytest.mark.parametrize("group_size", [1, 3, 96])
def test_groups_of_any_size_round_alike(grid, group_size, device):
    def make(device):
        torch.manual_seed(group_size)
        return nn.ParameterList([torch.randn(192), torch.randn(2, 96, 2)]).to(device)

    rule = Rounding(3, group_size=group_size, grid=grid, min_dims=1)
    (model, noise), (twin, oracle) = twins(make, rule, device)
    with noise.sampled(), torch_form(), oracle.sampled():
        assert_equal(model, twin)


def test_a_tensors_rms_is_summed_over_its_parts(device):
    def make(device):
        return nn.ParameterList([torch.linspace(0, 9, 8400).view(84, 100).to(device)])

    (model, noise), (twin, oracle) = twins(make, RULES["relative"], device)
    with noise.sampled(), torch_form(), oracle.sampled():
        assert_close(model, twin)


@pytest.mark.parametrize("max_ratio", [None, 0.2])
@pytest.mark.parametrize("rate", [1e-3, 1.0])
def test_a_draw_is_bounded_by_its_weight_and_by_a_step_in_several_parts(max_ratio, rate, device):
    def make(device):
        return nn.ParameterList([torch.linspace(-3, 3, 8400).view(84, 100).to(device)])

    found = []
    for model, noise in twins(make, DeltaRule(0.5, max_ratio=max_ratio), device):
        give_gradients(model)
        model[0].grad[-1] *= 50
        noise.update()
        torch.optim.SGD(model, rate).step()
        with noise.sampled():
            pass
        noise.after_step()  # One that moves nothing.
        with noise.sampled():
            found.append(on_cpu(model))
    assert_close(*found)


def test_sigma_follows_gradients_of_every_layout_and_a_scale_on_the_device(device):
    def make(device):
        model = small(device)
        model.append(torch.ones(4, 8, device=device))
        return model

    found = []
    for model, noise in twins(make, DeltaRule(0.5, sigma_init=0.25), device):
        for step in range(2):
            give_gradients(model, step)
            model[0].grad = model[0].grad.T.contiguous().T if step else unaligned(model[0].grad)
            model[2].grad = model[2].grad.to_sparse()
            with torch_form() if found else ExitStack():
                noise.update(grad_scale=torch.tensor(0.5, device=model[0].device))
        found.append(sigmas(noise))
    assert_close(*found)
    assert found[0][0].max() > 1


def test_the_scales_gradient_reaches_a_gradient_of_another_layout(device):
    found = []
    for model, noise in twins(small, RULES["signed"], device):
        give_gradients(model)
        model[0].grad, model[1].grad = model[0].grad.T.contiguous().T, model[1].grad.to_sparse()
        with torch_form() if found else ExitStack():
            noise.update()
        found.append([parameter.grad for parameter in model])
    assert_close(*found)


@rules("delta", "ratio")
@pytest.mark.parametrize("where", ["fused", "odd"])
def test_one_gradient_that_is_not_finite_skips_every_update(rule, where, device):
    model = small(device)
    model.extend([torch.randn(9, device=device), torch.randn(9, 2, device=device)[:, 0]])
    noise = WeightNoise(model, rule=rule)
    assert fused_names(noise) == [["0", "1", "2"]]
    before, stored = sigmas(noise), noise.state_dict()["sigma"]
    give_gradients(model)
    model[0 if where == "fused" else 3].grad[-1] = math.nan if rule.drains else -math.inf
    noise.update()
    assert_equal(sigmas(noise), before)
    give_gradients(model)
    noise.update()
    assert not any(torch.equal(noise.state_dict()["sigma"][n], stored[n]) for n in "23")


@rules("per-channel")
def test_odd_tensors_leave_the_rest_fused(rule, device):
    def make(device):
        torch.manual_seed(0)
        odd = [torch.randn(4, 3, 5).to(device).permute(2, 1, 0), torch.randn(4, 4).to(device)[::2]]
        layers = nn.Linear(8, 4), nn.ConvTranspose2d(4, 3, 2), nn.Linear(3, 3).double()
        return nn.Sequential(*layers, nn.ParameterList(odd)).to(device)

    (model, noise), (twin, oracle) = twins(make, rule, device)
    assert fused_names(noise) == [["0.weight"]]
    fused_names(oracle)  # It must be at the same draw.
    with noise.sampled(), torch_form(), oracle.sampled():
        assert_close(model.parameters(), twin.parameters())


class Subclass(RelativeNoise):
    pass


def test_users_own_code_is_never_fused(device):
    law = AbsoluteNoise(0.1, distribution=torch.distributions.Laplace(0.0, 1.0))
    for rule in (Subclass(0.1), law, Rounding(quantizer=torch.round)):
        assert not fused_names(WeightNoise(small(device), rule=rule))


@pytest.fixture
def second_of_two_processes():
    """Torch's fake backend communicates with nobody."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    yield
    torch.distributed.destroy_process_group()


@rules("delta", "absolute", "per-channel", "signed")
@pytest.mark.usefixtures("second_of_two_processes")
def test_shards_are_fused_even_if_empty(rule, device):
    def make(device):
        torch.manual_seed(0)
        mesh, model = DeviceMesh(device, [0, 1]), nn.ParameterList()
        for rows, own in ((7, 3), (1, 0)):
            whole = {"shape": torch.Size([rows, 8]), "stride": (8, 1)}
            part = torch.randn(own, 8).to(device)
            model.append(DTensor.from_local(part, mesh, [Shard(0)], **whole))
        return model

    (model, noise), (twin, oracle) = twins(make, rule, device)
    means = on_cpu(map(local, model))
    assert [len(bank.weights) for bank in noise._step.engine.banks] == [2]
    with noise.sampled(), torch_form(), oracle.sampled():
        assert_close(map(local, model), map(local, twin))
    assert_equal(map(local, model), means)


def test_the_launches_do_not_grow_with_the_layers(device):
    few, many = (fused_launches(RULES["signed"], device, layers) for layers in (1, 3))
    assert few == many == ["measure", "keep_and_draw", "restore", "upload", "correct_gradients"]


class Reads(TorchFunctionMode):
    """Lists the calls that bring a tensor's values to the host."""

    NAMES = ("tolist", "item", "__bool__", "__float__", "__int__", "cpu", "equal", "allclose")

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES:
            self.names.append(function.__name__)
        return function(*args, **kwargs or {})


class Watched(LightningModule):
    """Notes all that happens from the start of a batch past the first ones to that of the next."""

    def __init__(self):
        super().__init__()
        self.layer, self.watching = nn.Linear(8, 4), ExitStack()

    def on_train_batch_start(self, batch, batch_idx):
        self.watching.close()
        if batch_idx == FIRST_STEPS + 1:
            self.launches = self.watching.enter_context(all_launches())
            self.reads = self.watching.enter_context(Reads()).names
            if self.device.type == "cuda" and type(self) is Watched:
                self.watching.enter_context(cuda_must_not_synchronise())

    def training_step(self, batch):
        return self.layer(batch).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Hooked(Watched):
    def on_before_optimizer_step(self, optimizer):
        self.norm = self.layer.weight.grad.norm()


class Gan(Watched):
    def __init__(self):
        super().__init__()
        self.other, self.automatic_optimization = nn.Linear(8, 4), False

    def training_step(self, batch):
        for layer, optimizer in zip((self.layer, self.other), self.optimizers(), strict=True):
            self.manual_backward(layer(batch).square().sum())
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), 0.01) for layer in (self.layer, self.other)]


def watched_fit(kind, device, *callbacks):
    torch.manual_seed(0)
    model, batches = kind(), [torch.randn(4, 8).to(device)] * (FIRST_STEPS + 3)
    with model.watching:
        trainer = quiet_trainer(*callbacks, accelerator=device, max_epochs=1)
        trainer.fit(model, DataLoader(batches, batch_size=None))
    return model


@rules()
@pytest.mark.parametrize(("kind", "waits"), [(Watched, 0), (Hooked, 1)])
def test_a_lightning_step_takes_eight_launches_and_waits_only_for_a_hook(rule, kind, waits, device):
    plain = watched_fit(kind, device)
    noisy = watched_fit(kind, device, WeightNoiseCallback(rule, every_n_steps=1))
    assert {"keep_and_draw", "restore"} <= set(noisy.launches)
    assert ("update_sigmas" in noisy.launches) == rule.stores_sigma
    ours = [name for name in noisy.launches if name != "_to_copy"]  # That is the wait, on a GPU.
    assert len(ours) - len([name for name in plain.launches if name != "_to_copy"]) <= 8
    assert len(noisy.reads) == len(plain.reads) + waits


def test_each_of_two_optimisers_gets_its_own_bank_and_never_waits(device):
    noise = partial(WeightNoiseCallback, RULES["delta"], every_n_steps=1, seed=0)
    noisy = watched_fit(Gan, device, noise())
    assert noisy.launches.count("keep_and_draw") == noisy.launches.count("restore") == 2
    assert noisy.reads == watched_fit(Gan, device).reads
    with torch_form():
        assert_close(noisy.parameters(), watched_fit(Gan, device, noise()).parameters())


def test_the_watch_sees_the_plain_form_wait(device):
    with torch_form():
        noisy = watched_fit(Hooked, device, WeightNoiseCallback(RULES["relative"]))
    assert len(noisy.reads) > len(watched_fit(Hooked, device).reads) + 1
