"""What is asked of Slurm, and how its answers are taken. Shell scripts stand for its commands."""

import os
import pickle
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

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
    monkeypatch.setattr(slurm, "_SECONDS_BETWEEN_QUERIES", 0.01)
    monkeypatch.setattr(slurm, "_SECONDS_BETWEEN_LOOKS", 0.01)
    for name in ("srun", "scancel", "sacct"):
        install(name, "")
    install("sbatch", SBATCH)
    install("squeue", "echo 70")
    started = []

    def executor(jobs=0, **parameters):
        started.append(slurm.SlurmExecutor(tmp_path / "logs", parameters, jobs))
        return started[-1]

    yield executor
    for one in started:
        one.shutdown(cancel_futures=True)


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
    monkeypatch.setattr(slurm, "_SECONDS_BETWEEN_QUERIES", 60)
    executor = start(jobs=3, dependency="afterok:9", array_parallelism=4)
    with executor.array():
        for _ in range(11):
            executor.submit(int)
    scripts = [path.read_text() for path in sorted(Path().glob("script*"))]
    assert [re.findall("--(?:array|dependency)=(.*)", script) for script in scripts] == [
        ["0-4%3", "afterok:9"],
        ["0-4%3", "afterok:9,afterany:70"],
        ["afterok:9,afterany:70:71"],
    ]


def wait_for_queries(count):
    while not Path("queries").exists() or len(Path("queries").read_text()) < count:
        time.sleep(0.01)


@pytest.mark.parametrize("variable", ["SQUEUE_STATES", "SQUEUE_PARTITION", "SQUEUE_NAMES"])
def test_the_users_filters_hide_no_job(start, monkeypatch, variable):
    monkeypatch.setenv(variable, "other")
    monkeypatch.setenv("SCANCEL_STATE", "RUNNING")
    install("squeue", f'echo >> queries; [ -n "${variable}" ] || echo 70')
    install("scancel", 'echo "$SCANCEL_STATE$*" > cancelled')
    future = (executor := start()).submit(int)
    wait_for_queries(4)
    executor.shutdown(cancel_futures=True)
    assert (future.done(), Path("cancelled").read_text()) == (False, "70\n")


@pytest.mark.parametrize("fault", [b"\0", b"#!/bin/sh\nexit 1", b"#!/bin/sh\nexec sleep 9"])
def test_a_queue_that_does_not_answer_neither_loses_a_job_nor_hangs(start, monkeypatch, fault):
    monkeypatch.setattr(slurm, "_SECONDS_FOR_AN_ANSWER", 0.05)
    Path("bin/squeue").write_bytes(fault)
    future = start().submit(int)
    time.sleep(0.3)
    Path("result").write_bytes(pickle.dumps(("success", 7)))
    Path("result").rename("logs/70_0_result.pkl")
    assert future.result(timeout=30) == 7


@pytest.mark.slow
def test_a_job_that_may_not_be_queued_again_is_lost_and_no_failure(start):
    install("scontrol", "exit 1")
    future = start().submit(exec, "import time; open('began', 'w').close(); time.sleep(99)", {})
    as_srun = os.environ | {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "70"}
    as_srun["PYTHONPATH"] = os.pathsep.join(sys.path)
    with subprocess.Popen(
        [sys.executable, "-m", "submitit.core._submit", "logs"], env=as_srun
    ) as job:
        while job.poll() is None and not Path("began").exists():
            time.sleep(0.1)
        job.send_signal(signal.SIGUSR2)
    install("squeue", "")
    assert Path("began").exists()
    assert isinstance(future.exception(timeout=30), slurm.JobLostError)


@pytest.mark.slow
def test_a_job_scores_as_this_process_does(start, regress, events, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    as_srun = f"SUBMITIT_EXECUTOR=slurm SLURM_JOB_ID=70 {sys.executable} -m submitit.core._submit"
    install("sbatch", f"(sleep 1; {as_srun} {FIRST}/slurm) > job.log 2>&1 &\n{SBATCH}")
    on_slurm = regress(slurm=True)
    assert events("fit") == []
    assert learned(on_slurm) == learned(regress(output="here"))
