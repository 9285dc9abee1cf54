"""What tests of every package share."""

import socket
from pathlib import Path

import torch
from lightning.pytorch import Trainer

FIXTURES = Path(__file__).parent / "fixtures"


def quiet_trainer(*callbacks, trainer_class=Trainer, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": any("Checkpoint" in type(c).__name__ for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return trainer_class(callbacks=list(callbacks), **defaults | options)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def snapshot(tensors):
    return {name: tensor.detach().clone() for name, tensor in dict(tensors).items()}


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)
