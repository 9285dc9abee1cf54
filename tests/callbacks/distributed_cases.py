"""Run by every process of `test_sdr_distributed`; each case's assertions run on both ranks."""

import os
import sys
import warnings
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from lightning_sdr import (
    AnalogNoise,
    EvolutionalDropoutCallback,
    Rounding,
    StochasticDeltaRule,
    WeightNoise,
    WeightNoiseCallback,
)
from lightning_sdr._versions import is_older
from lightning_sdr.noise.batch_norm import calls
from tests.callbacks.sdr_support import Probe, fit, loss_of, on, standstill, weights_in
from tests.callbacks.test_batch_norm import BATCHES, Normed, assert_measured_on, train
from tests.helpers import assert_same, snapshot
from tests.rules import RULES

NODES = int(os.environ.get("GROUP_WORLD_SIZE", "1"))
OPTIONS = {"devices": 2 // NODES, "num_nodes": NODES, "use_distributed_sampler": False}


def from_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def whole(tensors):
    return snapshot(
        {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in dict(tensors).items()}
    )


def save_at(step, path):
    return on("on_train_batch_end", lambda t, _: t.global_step == step and t.save_checkpoint(path))


def ddp(module, *callbacks, **options):
    return fit(module, *callbacks, strategy="ddp", **OPTIONS | options)


def ddp_shares_sigma_and_not_noise():
    module, callback = Probe(hidden=nn.Dropout), StochasticDeltaRule(every_n_steps=1)
    masks = []
    peek = on("on_before_backward", lambda _, m: masks.append(m.net[1](torch.ones(4, 50))))
    ddp(module, callback, EvolutionalDropoutCallback(), peek)
    assert_same(*from_both(snapshot(callback.sigma)))
    assert_same(*from_both(module.state_dict()))
    for ours, theirs in zip(*from_both(module.draws[1:]), strict=True):
        assert (ours["net.0.weight"] != theirs["net.0.weight"]).float().mean() > 0.9
    assert not torch.equal(*from_both(masks[0]))


def ddp_sigma_follows_the_mean_gradient():
    module = Probe()
    callback = StochasticDeltaRule(
        max_ratio=None, every_n_steps=1, sigma_init=0.1, early_layer_factor=1
    )
    ddp(module, callback, max_steps=1)
    oracle = Probe()
    for rank, draws in enumerate(from_both(module.draws)):
        oracle.load_state_dict(draws[0])
        (loss_of(oracle.net, rank) / 2).backward()
    expected = {n: 0.7 * (0.1 + 0.05 * p.grad.abs()) for n, p in oracle.named_parameters()}
    torch.testing.assert_close(callback.sigma, expected)


def ddp_resumes_exactly():
    for settings, step in [({}, 4), ({"noise_ratio": 0.2}, 6)]:
        runs = []
        for restart, options in enumerate(({}, {"ckpt_path": "two.ckpt"})):
            # As in an unseeded run, each process and restart has its own 64-bit seed.
            torch.manual_seed(2**63 + 2 * restart + dist.get_rank())
            module, callback = Probe(hidden=nn.Dropout), StochasticDeltaRule(**settings)
            ddp(
                module, callback, EvolutionalDropoutCallback(), save_at(step, "two.ckpt"), **options
            )
            runs.append({**module.state_dict(), **{f"σ {n}": s for n, s in callback.sigma.items()}})
        assert_same(*runs)


def ddp_continues_from_one_process():
    saved = torch.load("one.ckpt", weights_only=True)["callbacks"]["StochasticDeltaRule"]["sigma"]
    module, callback = Probe(), StochasticDeltaRule()
    check = on("on_train_start", lambda *_: assert_same(callback.state_dict()["sigma"], saved))
    ddp(module, callback, check, ckpt_path="one.ckpt")
    assert len(module.draws) == 6
    assert_same(*from_both(snapshot(callback.sigma)))


def ddp_warns_of_late_unfreezing():
    module = Probe()
    module.net[0].requires_grad_(False)
    unfreeze = on("on_train_epoch_end", lambda _, m: m.requires_grad_(True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ddp(module, StochasticDeltaRule(), unfreeze)
    said = [w for w in caught if "'net.0.weight' became trainable after DDP" in str(w.message)]
    assert from_both(len(said)) == [1, 0]


def ddp_stays_together_when_forward_writes_to_the_weights():
    class Normalising(Probe):
        def training_step(self, batch, batch_idx):
            if self.global_step >= self.begins:
                self.net[0].weight.data.copy_(nn.functional.normalize(self.net[0].weight.data))
            return super().training_step(batch, batch_idx)

    for first in (0, 3):
        module = Normalising(partial(torch.optim.SGD, lr=0.01))
        module.begins = first
        ddp(module, StochasticDeltaRule(max_ratio=None))
        assert_same(*from_both(module.state_dict()))
        assert module.net[0].weight.norm(dim=1).tolist() == pytest.approx([1] * 8, abs=0.1), first


def plain_ddp_shares_sigma_and_not_noise():
    module = nn.parallel.DistributedDataParallel(Probe().net)
    noise = WeightNoise(module, seed=0, include="0.*", max_ratio=None)
    with noise.sampled():
        drawn = module.module[0].weight.detach().clone()
        loss_of(module, dist.get_rank()).backward()
    noise.update()
    assert not torch.equal(*from_both(drawn))
    assert_same(*from_both(snapshot(noise.sigma)))


class Sharded(Probe):
    """The root stays gathered after validation, and the last layer has an empty shard."""

    def configure_model(self):
        if not isinstance(self.net[0].weight, DTensor):
            mesh = self.device_mesh["data_parallel"]
            fully_shard(self.net[0], mesh=mesh)
            fully_shard(self.net, mesh=mesh, reshard_after_forward=False)
            self.used = []
            self.net[2].register_forward_pre_hook(self.note_weight)

    def note_weight(self, layer, _):
        self.used.append((self.trainer.training, layer.weight.detach().clone()))

    def training_step(self, batch, batch_idx):
        self.draws.append(whole(self.named_parameters()))
        return loss_of(self.net, batch_idx + self.global_rank)


def fsdp(module, *callbacks, distributed_checkpoint=False, **options):
    strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=distributed_checkpoint)
    return fit(module, *callbacks, strategy=strategy, validate=True, **OPTIONS | options)


def fsdp_shards_sigma_and_follows_the_rule():
    module = Sharded()
    callback = StochasticDeltaRule(
        max_ratio=None, every_n_steps=1, sigma_init=0.1, early_layer_factor=1
    )
    fsdp(module, callback, max_steps=1)
    assert callback.sigma["net.0.weight"].to_local().shape == (4, 5)
    assert callback.sigma["net.0.weight"].placements == module.net[0].weight.placements
    top, bottom = (module.draws[0]["net.0.weight"] - module.first["net.0.weight"]).chunk(2)
    assert (top - bottom).abs().mean() > 0.03
    oracle = Probe()
    oracle.load_state_dict(module.draws[0])
    ((loss_of(oracle.net, 0) + loss_of(oracle.net, 1)) / 2).backward()
    expected = {n: 0.7 * (0.1 + 0.05 * p.grad.abs()) for n, p in oracle.named_parameters()}
    torch.testing.assert_close(whole(callback.sigma), expected)
    mean = torch.cat([sigma.flatten() for sigma in expected.values()]).mean().item()
    assert callback.summary()["sigma_mean"] == pytest.approx(mean, rel=1e-5)


def fsdp_trains_at_the_draw_and_validates_and_saves_the_means():
    module, callback = Sharded(standstill), StochasticDeltaRule(noise_ratio=0.2)
    save = on(
        "on_before_backward", lambda t, _: t.global_step == 1 and t.save_checkpoint("in.ckpt")
    )
    fsdp(module, callback, save, val_check_interval=2, num_sanity_val_steps=1)
    for training, weight in module.used:
        assert torch.equal(weight, module.first["net.2.weight"]) != training
    module.assert_unmoved(torch.load("in.ckpt", weights_only=True)["state_dict"])
    level = 0.2 * module.first["net.0.weight"].square().mean().sqrt()
    torch.testing.assert_close(whole(callback.sigma)["net.0.weight"], level.expand(8, 5))


def fsdp_resumes_exactly():
    makers = StochasticDeltaRule, partial(WeightNoiseCallback, Rounding(3))
    for distributed, make in product((False, True), makers):
        runs, path = [], f"sharded-{distributed}.ckpt"
        for options in ({}, {"ckpt_path": path}):
            module, callback = Sharded(), make()
            fsdp(module, callback, save_at(4, path), distributed_checkpoint=distributed, **options)
            runs.append((whole(module.state_dict()), whole(callback.sigma)))
        torch.testing.assert_close(*runs, rtol=0, atol=0)


def every_rule_resumes_exactly(train, make):
    for name, rule in RULES.items():
        runs = []
        for options in ({}, {"ckpt_path": "rule.ckpt"}):
            module = make(partial(torch.optim.SGD, lr=0.01, momentum=0.5))
            callback = WeightNoiseCallback(rule)
            train(module, callback, save_at(4, "rule.ckpt"), max_epochs=1, **options)
            runs.append(whole(module.state_dict()))
        assert_same(*runs)
        assert_same(*from_both(runs[0]))
        yield name, module


def ddp_runs_every_rule():
    for name, module in every_rule_resumes_exactly(ddp, Probe):
        same_draw = torch.equal(*from_both(module.draws[0]["net.0.weight"]))
        assert same_draw == (name in ("rounding", "quantizer")), name


def fsdp_runs_every_rule():
    assert len(list(every_rule_resumes_exactly(fsdp, Sharded))) == len(RULES)


def fsdp_rounds_and_clips_as_whole_tensors_do():
    clipping = [AnalogNoise(0, clip=1.2, clip_per=per) for per in ("channel", "tensor")]
    for rule in (RULES["rounding"], *clipping):
        sharded, replicated = Sharded(), Probe()
        fsdp(sharded, WeightNoiseCallback(rule), max_epochs=1)
        ddp(replicated, WeightNoiseCallback(rule), max_epochs=1)
        torch.testing.assert_close(whole(sharded.state_dict()), replicated.state_dict())
        torch.testing.assert_close(sharded.used[-1][1], replicated.net[2].weight)


def fsdp_skips_an_overflow_on_every_shard():
    table = nn.Embedding(4, 3, padding_idx=3)
    fully_shard(table)
    noise = WeightNoise(table, sigma_init=0.1)
    table.weight.grad = torch.ones_like(table.weight)
    table.weight.grad.to_local()[0, 0] = float("inf") if dist.get_rank() else 1.0
    noise.update()
    assert whole(noise.sigma)["weight"][:, 0].tolist() == pytest.approx([0.1, 0.1, 0.1, 0])


def fsdp_applies_a_write_to_one_shard():
    for rule in RULES.values():
        torch.manual_seed(0)
        fully_shard(layer := nn.Linear(8, 6))
        noise, expected = WeightNoise(layer, rule=rule, total_steps=9), whole(layer.state_dict())
        with noise.sampled():
            layer.weight.detach().to_local().data[1] += dist.get_rank()
            with noise.exact():
                inside = whole(layer.named_parameters())
        expected["weight"][4] += 1
        torch.testing.assert_close([inside, whole(layer.state_dict())], [expected] * 2)


def fsdp_holds_a_changed_draw_on_every_shard():
    class Writing(Sharded):
        def training_step(self, batch, batch_idx):
            self.net[0].weight.detach().to_local()[0, 0] += self.global_rank
            return super().training_step(batch, batch_idx)

        def on_after_backward(self):
            with callback.exact():
                self.seen = whole(self.named_parameters())["net.0.weight"][4, 0]

    module, callback = Writing(standstill), StochasticDeltaRule(noise_ratio=0.2)
    fsdp(module, callback, max_steps=2)
    torch.testing.assert_close(module.seen, module.first["net.0.weight"][4, 0] + 2)


def fsdp_bounds_sigma_by_the_whole_tensors_step():
    for rows in (6, 1):
        layer = nn.Linear(8, rows, bias=False)
        nn.init.ones_(layer.weight)
        noise = WeightNoise(fully_shard(layer) or layer)
        with noise.sampled():
            layer.weight.grad = torch.full_like(layer.weight, 1e4)
            layer.weight.grad.to_local().mul_(1 + 2 * dist.get_rank())
        noise.update()
        torch.optim.SGD(layer.parameters(), 1e-6).step()
        step = 0.01 * (5**0.5 if rows > 1 else 1)
        expected = torch.full((rows, 8), 3 * step)
        torch.testing.assert_close(whole(noise.sigma)["weight"], expected, rtol=1e-4, atol=0)


def fsdp_takes_a_write_to_a_state_dict():
    fully_shard(layer := nn.Linear(8, 6))
    expected = {name: value / 2 for name, value in whole(layer.state_dict()).items()}
    with WeightNoise(layer, sigma_init=0.1).sampled():
        state = layer.state_dict()
        for value in state.values():
            value.mul_(0.5)
    assert_same(whole(layer.state_dict()), expected)
    assert_same(whole(state), expected)


def shifted_by_rank(module, x):
    return module(x + module.global_rank)


def ddp_measures_batch_norm_and_leaves_the_first_processs():
    module, callback = Normed(shifted_by_rank), WeightNoiseCallback(Rounding(2))
    save = on("on_train_epoch_end", lambda trainer, _: trainer.save_checkpoint("normed.ckpt"))
    train(module, callback, save, strategy="ddp", max_epochs=1, **OPTIONS)
    assert module.passes.count(False) == 4
    for state in (module.state_dict(), module.validated[0], weights_in("normed.ckpt")):
        assert_measured_on(BATCHES[-4:], state)


class Synced(nn.SyncBatchNorm):
    """Torch's own runs only on a GPU. This one also sums over all processes at every call."""

    def forward(self, x):
        if self.training:
            shift = x.detach().mean(0)
            dist.all_reduce(shift)
            x = x - x.detach().mean(0) + shift / 2
        return nn.modules.batchnorm._BatchNorm.forward(self, x)


def plain_ddp_repeats_as_many_batches_on_every_process_under_sync_batch_norm():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), Synced(4))
    noise = WeightNoise(model, rule=Rounding(2))
    # The second process can keep only two of its batches.
    with mock.patch.object(calls, "MOST_BYTES", (16, 2)[dist.get_rank()] * BATCHES[0].nbytes):
        for batch in BATCHES:
            with noise.sampled():
                model(batch + dist.get_rank())
    if dist.get_rank():
        model.eval().state_dict()  # One process alone must not wait for the other.
    with noise.deployed():
        expected = model[0](BATCHES[-2:] + 0.5).mean((0, 1))
        torch.testing.assert_close(model[1].running_mean, expected)


def fsdp_measures_batch_norm():
    class ShardedNormed(Normed):
        def configure_model(self):
            if not isinstance(self.net[0].weight, DTensor):
                for part in (self.net[3], self.net):
                    fully_shard(part, mesh=self.device_mesh["data_parallel"])

        def validation_step(self, batch):
            self.net(BATCHES[0])

    module = ShardedNormed(lambda module, x: module.net(x))
    strategy = ModelParallelStrategy(2, 1)
    train(module, WeightNoiseCallback(Rounding(2)), strategy=strategy, **OPTIONS)
    assert_measured_on(BATCHES[-4:], whole(module.state_dict()))


def fsdp_refuses_tensor_parallelism():
    with pytest.raises(ValueError, match=r"tensor parallelism.*tensor_parallel_size=1"):
        fit(Sharded(), StochasticDeltaRule(), strategy=ModelParallelStrategy(1, 2), **OPTIONS)


# In older releases, FSDP2 runs only on CUDA.
KINDS = ("ddp_", "plain_ddp_") + (() if is_older("torch", "2.7") else ("fsdp_",))
CASES = [name for name in list(globals()) if name.startswith(KINDS)]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in sys.argv[1:]:
        torch.manual_seed(dist.get_rank())
        globals()[case]()
        print(f"passed {case} on rank {dist.get_rank()}", flush=True)
    dist.destroy_process_group()
