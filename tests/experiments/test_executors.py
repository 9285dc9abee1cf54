"""One plan gives the same scores in this process, in others and on Slurm, whatever is killed."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.run.executors import in_processes
from tests.experiments import own_code
from tests.experiments.conftest import FIRST, NOISY_ARMS, learned
from tests.helpers import free_port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals"),
]
WITH_WORKERS = {"data.workers": 1}
SLURM_CONF = """
ClusterName=local
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/none
CredType=cred/none
SlurmUser={user}
SlurmdUser={user}
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_for(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.2)
    pytest.fail("Slurm did not get there.")


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    """Start a cluster of one node that listens on this machine alone, and stop it again."""
    daemons = [shutil.which(name, path="/usr/sbin:/usr/bin") for name in ("slurmctld", "slurmd")]
    if not all(daemons) or os.getuid():
        pytest.skip("needs Slurm's daemons, and root to run them")
    folder = tmp_path_factory.mktemp("slurm")
    names = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
    ports = {"controller_port": free_port(), "node_port": free_port()}
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, **names, **ports))
    for name in ("state", "spool"):
        (folder / name).mkdir()
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    with (folder / "log").open("w") as log:
        started = [subprocess.Popen([one, "-D"], stdout=log, stderr=log) for one in daemons]
    try:
        wait_for(lambda: output_of("sinfo", "--noheader", "--format=%t") == "idle")
        yield
        output_of("scancel", "--partition=main")
        wait_for(lambda: not output_of("squeue", "--noheader"))
    finally:
        for daemon in started:
            daemon.terminate()
            daemon.wait()


def epochs_begun():
    return sorted(path.name.split("-", 2)[:2] for path in Path("epochs").iterdir())


def check_killed_and_continued(regress, events, capsys, cause, **where):
    Path("epochs").mkdir()
    Path("kill-0.5-2").touch()
    with pytest.raises(ChildProcessError, match=f"1 of 2 runs did not finish.*{cause}"):
        regress(WITH_WORKERS, arms=NOISY_ARMS, **where)
    assert f"resume='{FIRST}'" in capsys.readouterr().err
    continued = regress(WITH_WORKERS, arms=NOISY_ARMS, **where, resume=FIRST)
    assert events("fit") == []
    assert {(rate, epoch) for rate, epoch in epochs_begun()} == {
        (rate, epoch) for rate in ("0.0", "0.5") for epoch in "012"
    }
    assert len(epochs_begun()) == 6
    assert learned(continued) == learned(regress(WITH_WORKERS, arms=NOISY_ARMS, output="here"))


def test_two_processes(regress, events, capsys):
    check_killed_and_continued(regress, events, capsys, "killed", jobs=2)


def test_slurm(regress, events, capsys, slurm):
    check_killed_and_continued(regress, events, capsys, "cancelled", slurm={"partition": "main"})
    assert len(list(FIRST.glob("slurm/*_[01]_0_log.out"))) == 2  # An array's.


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"partition": "none"}, "Slurm refused.*partition"),
        ({"partiton": "a"}, "partiton.* partition"),
    ],
)
def test_what_slurm_refuses_is_told(regress, slurm, parameters, message):
    with pytest.raises(ValueError, match=message):
        regress(slurm=parameters)


def test_a_resume_continues_after_the_whole_command_is_killed(regress, events):
    script = (
        "from lightning_sdr.experiments import compare;"
        "from tests.experiments.conftest import TASK;"
        f"compare(TASK, metric='mse', seeds=1, name='sums', arms={NOISY_ARMS})"
    )
    Path("kill-0.5-1").touch()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    killed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr.decode()
    assert f"resume='{FIRST}'" in killed.stderr.decode()
    continued = regress(arms=NOISY_ARMS, resume=FIRST)
    assert [epoch for _, epoch in events("epoch")] == [1, 2]
    assert learned(continued) == learned(regress(arms=NOISY_ARMS, output="unbroken"))


def test_a_mistake_that_another_process_finds_is_still_the_users(with_objects):
    with pytest.raises(ValueError, match="'acc' is not logged") as raised:
        with_objects(model=lambda: own_code.Regressor(lr=0.1), metric="acc", jobs=2)
    assert raised.value.__cause__ is None


def test_each_process_keeps_one_gpu():
    calls = [lambda gpu: (os.getpid(), gpu)] * 8
    seen = {seen for _, seen in in_processes(calls, Settings(jobs=2, gpus=[3, 5]))}
    assert sorted(gpu for _, gpu in seen) == [3, 5]
    assert len({process for process, _ in seen}) == 2


def test_a_killed_process_loses_only_the_call_that_it_was_in():
    calls = [lambda gpu: os.kill(os.getpid(), signal.SIGKILL), *[lambda gpu: "done"] * 2]
    outcomes = dict(in_processes(calls, Settings(jobs=1)))
    assert list(map(str, outcomes.values())) == ["its process was killed", "done", "done"]
