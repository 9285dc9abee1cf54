from types import SimpleNamespace

import pytest
import torch

from lightning_sdr.noise.model import shards


@pytest.mark.parametrize(
    ("served", "reduced_on"),
    [(["cpu", "meta"], "cpu"), (["meta", "cpu"], "cpu"), (["meta"], "meta")],
)
def test_a_flag_is_summed_on_a_device_that_the_group_serves(served, reduced_on, monkeypatch):
    """`meta` stands for CUDA under NCCL, whatever the backend is called."""

    def all_reduce(tensor, group):
        raise LookupError(tensor.device.type)

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    group = SimpleNamespace(_device_types=list(map(torch.device, served)))
    with pytest.raises(LookupError, match=reduced_on):
        shards.any_process((group,), True)
