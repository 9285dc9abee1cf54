"""Two CPU processes on loopback. They start once, and run all of `distributed_cases`."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_sdr import (
    EvolutionalDropoutCallback,
    Rounding,
    StochasticDeltaRule,
    WeightNoiseCallback,
)
from tests.callbacks.distributed_cases import CASES
from tests.callbacks.sdr_support import Probe, fit, on, standstill
from tests.helpers import assert_same, free_port
from tests.noise.support import by_torchao

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def test_ddp_and_fsdp2_on_two_nodes_under_torchrun(tmp_path):
    fit(Probe(), StochasticDeltaRule(), max_epochs=1).save_checkpoint("one.ckpt")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    logs = [tmp_path / f"node{rank}.log" for rank in range(2)]
    nodes = []
    for rank, log in enumerate(logs):
        with log.open("w") as output:
            command = [*launch, f"--node-rank={rank}", "-m", "tests.callbacks.distributed_cases"]
            environment = os.environ | {"PYTHONPATH": str(ROOT)}
            nodes.append(
                subprocess.Popen([*command, *CASES], env=environment, stdout=output, stderr=output)
            )
    try:
        codes = [node.wait(timeout=400) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    said = "\n".join(log.read_text()[-5000:] for log in logs)
    assert codes == [0, 0], said
    for rank, log in enumerate(logs):
        assert all(f"passed {case} on rank {rank}" in log.read_text() for case in CASES), said

    saved = torch.load("two.ckpt", weights_only=True)["callbacks"]["StochasticDeltaRule"]["sigma"]
    module, callback = Probe(hidden=nn.Dropout), StochasticDeltaRule(noise_ratio=0.2)
    check = on("on_train_start", lambda *_: assert_same(callback.state_dict()["sigma"], saved))
    fit(module, callback, EvolutionalDropoutCallback(), check, ckpt_path="two.ckpt")
    assert len(module.draws) == 6


def test_ddp_spawn_returns_the_means_and_says_where_sigma_is():
    module, callback = Probe(standstill, nn.Dropout), StochasticDeltaRule(sigma_init=1.0, beta=0)
    callbacks = [callback, EvolutionalDropoutCallback(), ModelCheckpoint(".", "end")]
    fit(module, *callbacks, strategy="ddp_spawn", devices=2, max_epochs=1)
    module.assert_unmoved()
    with pytest.raises(RuntimeError, match=r"ddp_spawn.*checkpoint"):
        _ = callback.sigma
    saved = torch.load("end.ckpt", weights_only=True)["callbacks"]["StochasticDeltaRule"]
    assert saved["sigma"]["net.2.bias"].item() == pytest.approx(0.7**2)


def test_ddp_spawn_returns_the_rounded_weights():
    module = Probe(standstill, partial(nn.BatchNorm1d, 8))
    fit(module, WeightNoiseCallback(Rounding(2)), strategy="ddp_spawn", devices=2, max_epochs=1)
    assert torch.equal(module.net[0].weight, by_torchao(module.first["net.0.weight"], 2))
