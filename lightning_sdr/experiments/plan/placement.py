"""Where runs go: this process, one process a GPU, or Slurm."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import CUDAAccelerator

from lightning_sdr._checks import check_integer
from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.stored import Json

_MOST_DEVICES = 256
_GPU = ("gpu", "cuda")
_ALL_DEVICES = ("auto", -1, "-1", None)
_ONE_DEVICE = (1, "1", [0], "0,")


def _gpu_requests(parameters: Json) -> Json:
    """Return the parameters that ask for GPUs, which `mem_per_gpu` or a `gres` of disk do not."""
    keys = ("gpus", "num_gpus", "gpus_per_node", "gpus_per_task", "gpus_per_socket")
    requests = {key: parameters[key] for key in keys if key in parameters}
    gres = [one for one in str(parameters.get("gres")).split(",") if one.split(":")[0] == "gpu"]
    return requests | ({"gres": ",".join(gres)} if gres else {})


def _count(request: object) -> int:
    """Read a number, or Slurm's `a100:2,v100`."""
    ends = (one.rpartition(":")[2] for one in str(request).split(","))
    return sum(int(end) if end.isdecimal() else 1 for end in ends)


def _slurm(settings: Settings, accelerator: object) -> Json:
    if find_spec("submitit") is None:
        raise RefusalError("slurm needs submitit; pip install submitit.")
    for command in ("sbatch", "squeue", "srun"):
        if shutil.which(command) is None:
            raise RefusalError(f"slurm needs the {command} command; run this on a login node.")
    own = {key: value for key, value in settings.slurm.items() if value is not None}
    if not isinstance(more := own.get("additional_parameters", {}), Mapping):
        raise RefusalError(f"slurm's additional_parameters must be a mapping, got {more!r}.")
    every = own | {str(key).replace("-", "_"): value for key, value in more.items()}
    gpus = _gpu_requests(every)
    for key, value in every.items():
        if (
            key in ("nodes", "ntasks", "ntasks_per_node", *gpus)
            and _count(gpus.get(key, value)) > 1
        ):
            raise RefusalError(f"Each run has one task and one GPU, but slurm's {key} is {value}.")
    # The time is in minutes. A job that runs out of it is queued again, and continues.
    usual: Json = {"time": 60}
    if "cpus_per_gpu" not in every:  # Slurm takes only one of the two.
        usual["cpus_per_task"] = settings.threads
    # Parameters for each GPU say that one is wanted, whatever the accelerator.
    if not gpus and (accelerator in _GPU or {"mem_per_gpu", "cpus_per_gpu"} & set(every)):
        usual["gpus_per_task" if "cpus_per_gpu" in every else "gpus_per_node"] = 1
    if "gpus_per_task" in usual | own:
        usual["ntasks_per_node"] = 1
    check_integer("slurm's time, in minutes,", (usual | own)["time"], 3)
    return usual | own


def _gpus(devices: int | str | list[int]) -> list[int]:
    if str(devices).isdecimal():
        check_integer("trainer.devices", int(str(devices)), 1, _MOST_DEVICES)
    try:
        return CUDAAccelerator.parse_devices(-1 if devices in _ALL_DEVICES else devices) or []
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise RefusalError(f"trainer.devices: {' '.join(str(error).split())}") from None


def place(settings: Settings, trainer: Json, notes: list[str]) -> Settings:
    """`trainer` is the shared config's section. What may surprise goes to `notes`."""
    if trainer.get("num_nodes", 1) != 1:
        raise RefusalError(
            f"compare trains each run on one device, but trainer.num_nodes is "
            f"{trainer['num_nodes']}; set it to 1, and use --slurm to spread runs over a cluster."
        )
    accelerator, devices = trainer.get("accelerator", "auto"), trainer.get("devices", "auto")
    several = devices not in (*_ALL_DEVICES, *_ONE_DEVICE)
    if settings.slurm:
        settings = replace(settings, slurm=_slurm(settings, accelerator))
    else:
        on_gpus = torch.cuda.device_count() and accelerator in (*_GPU, "auto")
        if several and not on_gpus:
            raise RefusalError(
                f"compare trains each run on one device, but trainer.devices is {devices!r} and "
                "these are no GPUs; use --jobs to train several runs at once."
            )
        gpus = _gpus(devices) if on_gpus else []
        settings = replace(settings, gpus=gpus, jobs=settings.jobs or len(gpus) or 1)
        several = len(gpus) > 1
    if several:
        notes.append(
            "Each run trains on one device, so a step takes one batch of the data's size. For the "
            "step of several devices together, set trainer.accumulate_grad_batches to their number."
        )
    return settings
