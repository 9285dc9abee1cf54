"""Where runs go: this process, one process a GPU, or Slurm."""

import os
import shutil
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from lightning_sdr._checks import check_integer
from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.plan.options import Options
from lightning_sdr.experiments.records import Placement
from lightning_sdr.experiments.stored import Json

MOST_JOBS = 256
MOST_THREADS = 1024
_GPU = ("gpu", "cuda")


def _asked_for(devices: Any) -> list[int] | None:
    """Return the indices that `trainer.devices` means, or None for all that there are."""
    if devices in ("auto", -1, "-1", None):
        return None
    if isinstance(devices, list | tuple) or "," in str(devices):
        words = devices if isinstance(devices, list | tuple) else devices.split(",")
        indices = [str(word).strip() for word in words if str(word).strip()]
        if indices and all(index.isdecimal() for index in indices):
            return list(dict.fromkeys(map(int, indices)))
    elif str(devices).isdecimal():
        return list(range(check_integer("trainer.devices", int(devices), 1, MOST_JOBS)))
    raise RefusalError(f"trainer.devices must be auto, a count or GPU indices, got {devices!r}.")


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


def _slurm(given: object, accelerator: object, threads: int) -> Json:
    if given is not True and not isinstance(given, Mapping):
        raise RefusalError(f"slurm must be true, or a mapping of its parameters, got {given!r}.")
    if find_spec("submitit") is None:
        raise RefusalError("slurm needs submitit; pip install submitit.")
    for command in ("sbatch", "squeue", "srun"):
        if shutil.which(command) is None:
            raise RefusalError(f"slurm needs the {command} command; run this on a login node.")
    own = {} if given is True else {k: v for k, v in dict(given).items() if v is not None}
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
    usual: Json = {"job_name": "lightning-sdr", "time": 60}
    if "cpus_per_gpu" not in every:  # Slurm takes only one of the two.
        usual["cpus_per_task"] = threads
    # Parameters for each GPU say that one is wanted, whatever the accelerator.
    if not gpus and (accelerator in _GPU or {"mem_per_gpu", "cpus_per_gpu"} & set(every)):
        usual["gpus_per_task" if "cpus_per_gpu" in every else "gpus_per_node"] = 1
    if "gpus_per_task" in usual | own:
        usual["ntasks_per_node"] = 1
    check_integer("slurm's time, in minutes,", (usual | own)["time"], 3)
    return usual | own


def place(options: Options, trainer: Json, notes: list[str]) -> Placement:
    """`trainer` is the shared config's section. What may surprise goes to `notes`."""
    if trainer.get("num_nodes", 1) != 1:
        raise RefusalError(
            f"compare trains each run on one device, but trainer.num_nodes is "
            f"{trainer['num_nodes']}; set it to 1, and use --slurm to spread runs over a cluster."
        )
    jobs = 0 if options.jobs is None else check_integer("jobs", options.jobs, 1, MOST_JOBS)
    # A fixed number keeps sums in one order on every executor, and no thread waits for a busy core.
    usual = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(int(usual), 1) if usual.isdecimal() else 1
    if options.threads is not None:
        threads = check_integer("threads", options.threads, 1, MOST_THREADS)
    accelerator, devices = trainer.get("accelerator"), trainer.get("devices")
    asked, present = _asked_for(devices), list(range(torch.cuda.device_count()))
    slurm, gpus = None, []
    if options.slurm is not False:
        slurm = _slurm(options.slurm, accelerator, threads)
    elif present and accelerator in (*_GPU, "auto"):
        gpus = asked or present
        if not set(gpus) <= set(present):
            raise RefusalError(f"trainer.devices is {devices!r}, but the GPUs here are {present}.")
    elif asked not in (None, [0]):
        raise RefusalError(
            f"compare trains each run on one device, but trainer.devices is {devices!r} and "
            "these are no GPUs; use --jobs to train several runs at once."
        )
    if (count := len(gpus or asked or [])) > 1:
        notes.append(
            f"Each run trains on one device, not on {count} together, so a step takes one batch "
            f"of the data's size. trainer.accumulate_grad_batches={count} gives {count} devices' "
            "step."
        )
    if not isinstance(options.output, str | os.PathLike) or "://" in str(options.output):
        raise RefusalError(f"output must be a local folder, got {options.output!r}.")
    jobs = jobs or (0 if slurm else len(gpus) or 1)
    output = Path(options.output).expanduser()
    return Placement(jobs, gpus, threads, slurm, output, bool(options.keep_weights))
