"""What is asked of Slurm, and how its answers are taken. Shell scripts stand for its commands."""

import os
import pickle
import re
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.plan.placement import place
from lightning_sdr.experiments.run import slurm
from tests.experiments.conftest import FIRST, learned

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a shell and signals")
SBATCH = 'n=$(ls | grep -c ^script); cp "$1" script$n; echo Submitted batch job $((70 + n))'


def install(name, text):
    Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
    Path("bin", name).chmod(0o755)


@pytest.fixture
def start(tmp_path, monkeypatch):
    Path("bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_SECONDS_BETWEEN_QUERIES", 0)
    monkeypatch.setattr(slurm, "_SECONDS_BETWEEN_LOOKS", 0.01)
    for name in ("srun", "scancel", "sacct"):
        install(name, "")
    install("sbatch", SBATCH)
    install("squeue", "echo 70")

    def outcomes(calls=(int,), jobs=0, **parameters):
        return slurm.on_slurm(calls, Settings(output=tmp_path, slurm=parameters, jobs=jobs))

    return outcomes


def at_each_look(monkeypatch, action):
    """Call `action` with the number of each look at the jobs, in place of the wait before it."""
    looks = count(1)
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: action(next(looks)))
    monkeypatch.setattr(slurm, "time", clock)


def interrupt_at(last):
    def action(look):
        if look == last:
            raise KeyboardInterrupt

    return action


def asked(**parameters):
    return place(Settings(slurm=parameters), {"accelerator": "gpu"}, []).slurm


@pytest.mark.parametrize(
    ("parameters", "added"),
    [
        ({"mem_per_gpu": "16G"}, {"gpus_per_node"}),
        ({"gres": "tmpfs:10G"}, {"gpus_per_node"}),
        ({"gpus_per_node": None}, {"gpus_per_node"}),
        ({"cpus_per_gpu": 4}, {"gpus_per_task"}),
        ({"gpus_per_node": "a100:1"}, set()),
        ({"gres": "tmpfs:10G,gpu:a100"}, set()),
        ({"additional_parameters": {"gpus-per-task": "1"}}, set()),
    ],
)
def test_one_gpu_is_asked_for_exactly_once(start, parameters, added):
    sent = asked(**parameters)
    assert {key for key in sent if key.startswith("gpus") and sent[key] == 1} == added
    assert ("cpus_per_task" in sent) != ("cpus_per_gpu" in sent)


@pytest.mark.parametrize(
    "parameters",
    [{"gpus_per_node": "a100:2"}, {"gres": "gpu:4"}, {"additional_parameters": {"ntasks": 2}}],
)
def test_more_than_a_run_can_use_is_refused(start, parameters):
    with pytest.raises(ValueError, match="one task and one GPU"):
        asked(**parameters)


def test_jobs_holds_for_all_arrays_together(start, monkeypatch):
    monkeypatch.setattr(slurm, "_ARRAY_SIZE", 5)
    at_each_look(monkeypatch, interrupt_at(1))
    with pytest.raises(KeyboardInterrupt):
        next(start([int] * 11, jobs=3, dependency="afterok:9", array_parallelism=4))
    scripts = [path.read_text() for path in sorted(Path().glob("script*"))]
    assert [re.findall("--(?:array|dependency)=(.*)", script) for script in scripts] == [
        ["0-4%3", "afterok:9"],
        ["0-4%3", "afterok:9,afterany:70"],
        ["afterok:9,afterany:70:71"],
    ]


@pytest.mark.parametrize("variable", ["SQUEUE_STATES", "SQUEUE_PARTITION", "SQUEUE_NAMES"])
def test_the_users_filters_hide_no_job(start, monkeypatch, variable):
    monkeypatch.setenv(variable, "other")
    monkeypatch.setenv("SCANCEL_STATE", "RUNNING")
    install("squeue", f'echo >> queries; [ -n "${variable}" ] || echo 70')
    install("scancel", 'echo "$SCANCEL_STATE$*" > cancelled')
    at_each_look(monkeypatch, interrupt_at(5))
    with pytest.raises(KeyboardInterrupt):
        next(start())
    assert (Path("queries").read_text(), Path("cancelled").read_text()) == ("\n" * 4, "70\n")


@pytest.mark.parametrize("fault", [b"\0", b"#!/bin/sh\nexit 1", b"#!/bin/sh\nexec sleep 9"])
def test_a_queue_that_does_not_answer_neither_loses_a_job_nor_hangs(start, monkeypatch, fault):
    monkeypatch.setattr(slurm, "_SECONDS_FOR_AN_ANSWER", 0.05)
    Path("bin/squeue").write_bytes(fault)

    def finish(look):
        if look == 4:
            Path("slurm/70_0_result.pkl").write_bytes(pickle.dumps(("success", 7)))

    at_each_look(monkeypatch, finish)
    assert list(start()) == [(0, 7)]


@pytest.mark.slow
def test_a_job_that_may_not_be_queued_again_is_lost_and_no_failure(start, monkeypatch):
    install("scontrol", "exit 1")
    install("squeue", "")
    as_srun = os.environ | {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "70"}
    as_srun["PYTHONPATH"] = os.pathsep.join(sys.path)

    def run_out_of_time(look):
        if look > 1:
            return
        command = [sys.executable, "-m", "submitit.core._submit", "slurm"]
        with subprocess.Popen(command, env=as_srun) as job:
            while job.poll() is None and not Path("began").exists():
                time.sleep(0.1)
            job.send_signal(signal.SIGUSR2)

    at_each_look(monkeypatch, run_out_of_time)
    call = partial(exec, "import time; open('began', 'w').close(); time.sleep(99)", {})
    ((_, outcome),) = start([call])
    assert Path("began").exists()
    assert isinstance(outcome, slurm.Lost)


@pytest.mark.slow
def test_a_job_scores_as_this_process_does(start, regress, events, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    as_srun = f"SUBMITIT_EXECUTOR=slurm SLURM_JOB_ID=70 {sys.executable} -m submitit.core._submit"
    install("sbatch", f"(sleep 1; {as_srun} {FIRST}/slurm) > job.log 2>&1 &\n{SBATCH}")
    on_slurm = regress(slurm=True)
    assert events("fit") == []
    assert learned(on_slurm) == learned(regress(output="here"))
