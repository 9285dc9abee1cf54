"""One of the two processes that `test_two_devices.py` starts. It saves what it saw, on the CPU."""

import os
import sys

import torch
from torch import nn

from lightning_sdr import EvolutionalDropoutCallback, StochasticDeltaRule, WeightNoiseCallback
from tests.callbacks.sdr_support import Probe, fit, on
from tests.rules import RULES


def on_cpu(tensors):
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def run(accelerator, callback, ckpt_path=None):
    torch.manual_seed(0)
    module, masks = Probe(hidden=nn.Dropout), []

    def peek(trainer, module):
        masks.append(module.net[1](torch.ones(4, 50, device=module.device)).cpu())

    def save(trainer, module):
        if trainer.global_step == 4:
            trainer.save_checkpoint("step4.ckpt")

    fit(
        module,
        callback,
        EvolutionalDropoutCallback(sampler="bernoulli"),
        on("on_before_backward", peek),
        on("on_train_batch_end", save),
        accelerator=accelerator,
        devices=2,
        strategy="ddp",
        use_distributed_sampler=False,
        max_epochs=1,
        ckpt_path=ckpt_path,
    )
    return {
        "weights": on_cpu(module.state_dict()),
        "sigma": on_cpu(callback.sigma) if isinstance(callback, StochasticDeltaRule) else {},
        "draw": module.draws[0]["net.0.weight"].cpu(),
        "mask": masks[0],
    }


if __name__ == "__main__":
    makers = {name: lambda rule=rule: WeightNoiseCallback(rule) for name, rule in RULES.items()}
    makers["sdr"] = lambda: StochasticDeltaRule(every_n_steps=1, sigma_init=0.1)
    results = {
        name: [run(sys.argv[1], make(), path) for path in (None, "step4.ckpt")]
        for name, make in makers.items()
    }
    torch.save(results, f"rank{os.environ['LOCAL_RANK']}.pt")
    torch.distributed.destroy_process_group()
