"""Saves one model from two processes, whole and sharded."""

import os

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lightning_sdr import save_pretrained
from tests.formats.support import Q4_0, tiny

if __name__ == "__main__":
    rank = int(os.environ["LOCAL_RANK"])
    distributed.init_process_group("gloo", rank=rank, world_size=2)
    model = tiny(tie_word_embeddings=True)
    save_pretrained(model, Q4_0, "by_all")
    if rank == 0:
        save_pretrained(model, Q4_0, "by_the_first")
    mesh = init_device_mesh("cpu", (2,))
    for part in (model.model.layers[0], model):
        fully_shard(part, mesh=mesh)
    save_pretrained(model, Q4_0, "sharded")
    save_pretrained(model, Q4_0, "sharded_floats", packed=False)
    torch.save({}, f"rank{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()
