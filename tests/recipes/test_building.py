import copy
import shlex
from pathlib import Path

import pytest
import torch

from lightning_sdr.recipes import build, resolve
from tests.cli.commands import OWN_MODEL, TINY, load

SILENT = {"logger": False, "enable_checkpointing": False}


def test_building_depends_on_the_seed_alone_and_touches_nothing():
    config = resolve(shlex.split(f"{TINY} --config sdr --seed_everything 5"))
    before = copy.deepcopy(config)
    own, same, other = (
        next(build(config, seed=seed, **SILENT).model.parameters()) for seed in (None, 5, 0)
    )
    assert torch.equal(own, same)
    assert not torch.equal(own, other)
    assert config == before
    assert not list(Path().iterdir())


def test_optimizer_and_scheduler_keys_replace_the_modules_own():
    flags = "--optimizer Adam --optimizer.lr 0.5 --lr_scheduler StepLR --lr_scheduler.step_size 1"
    run = build(resolve(shlex.split(f"{OWN_MODEL} {flags}")), **SILENT)
    run.trainer.fit(run.model, datamodule=run.data)
    (optimizer,) = run.trainer.optimizers
    assert type(optimizer) is torch.optim.Adam
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5 * 0.1**2)


def test_a_save_that_dies_halfway_leaves_the_old_checkpoint_whole(monkeypatch):
    run = build(resolve(shlex.split(TINY)), max_steps=1, **SILENT)
    run.trainer.fit(run.model, datamodule=run.data)
    run.trainer.save_checkpoint("saved/last.ckpt", weights_only=False)
    written_to = []

    def die(checkpoint, stream):
        written_to.append(Path(stream.name))
        stream.write(b"half a checkpoint")
        raise KeyboardInterrupt

    monkeypatch.setattr(torch, "save", die)
    with pytest.raises(KeyboardInterrupt):
        run.trainer.save_checkpoint("saved/last.ckpt", weights_only=False)
    assert written_to[0].parent == Path("saved").absolute()
    assert load("saved/last.ckpt")["global_step"] == 1
    assert [path.name for path in Path("saved").iterdir()] == ["last.ckpt"]


def test_a_null_seed_is_the_default_one():
    configs = [
        resolve(["--config=quickstart", *flag]) for flag in ([], ["-c={seed_everything: null}"])
    ]
    first, second = (next(build(one, logger=False).model.parameters()) for one in configs)
    assert first.equal(second)
