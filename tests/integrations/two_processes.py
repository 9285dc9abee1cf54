"""Trains every rule in one of two processes, and saves what the test compares."""

import os

import torch

from lightning_sdr.integrations.transformers import WeightNoiseCallback
from tests.integrations.support import WEIGHT, make_trainer
from tests.rules import RULES

if __name__ == "__main__":
    os.environ.update(RANK=os.environ["LOCAL_RANK"], WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    found = {}
    for name, rule in RULES.items():
        ends = []
        for resume in (None, f"{name}/checkpoint-2"):
            callback = WeightNoiseCallback(rule)
            saving = {"output_dir": name, "save_strategy": "steps", "save_steps": 2}
            trainer = make_trainer(callback, ddp_backend="gloo", **saving)
            trainer.train(resume_from_checkpoint=resume)
            ends.append({"weights": trainer.model.state_dict(), "sigma": callback.sigma})
            torch.distributed.barrier()
        found[name] = {"ends": ends, "draw": trainer.draws[0][WEIGHT]}
    torch.save(found, f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
