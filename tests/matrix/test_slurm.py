"""`matrix --slurm`, on a real one-node Slurm that listens on loopback only."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from helpers import RUNS, finish, free_port, process, records, tiny, wait_for

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def slurm(monkeypatch):
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))) or os.geteuid():
        pytest.skip("needs Slurm's daemons, and root")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(CONFIGURATION.format(host=host, home=home, ports=(free_port(), free_port())))
        (home / "key").write_bytes(os.urandom(128))
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        files = [f"--{name}-file={home / name}" for name in ("key", "pid", "seed", "log")]
        for command in (
            ["munged", "-F", "-f", f"--socket={home}/munge.socket", *files],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)
            wait_for((home / "munge.socket").exists, 30)
        stack.callback(ask, "scancel", "--name", "capsbench")
        wait_for(lambda: ask("sinfo", "--noheader", "--format", "%t") == "idle", 90)
        yield


def test_a_matrix_survives_a_requeue_and_a_time_out(cli, slurm):
    cli("new-router", "mine")
    flags = tiny(router="mine.py", max_steps=1200, recon_weight=0)
    cluster = ["--slurm", "--gpus", 0, "--cpus", 1, "--partition", "main", "--slurm-time", "20m", "--parallelism", 2]
    command = ["matrix", *flags[:-2], "--seeds", 2, *cluster, "--checkpoint-seconds", 0.5]
    assert "Slurm refused" in cli(*command, "--partition", "absent", code=1).err

    with process(*command) as started:
        array = next(line for line in started.stderr if "Submitted" in line).split("job ")[1].split(".")[0]
        ids = {}

        def is_training(seed):
            ids.update({record.settings.seed: record.run_id for record in records()})
            return seed in ids and (RUNS / ids[seed] / "checkpoint.safetensors").exists()

        wait_for(lambda: is_training(0))
        subprocess.run(["scontrol", "requeue", f"{array}_0"], check=True)
        wait_for(lambda: is_training(1))
        subprocess.run(["scancel", "--signal", "USR2", f"{array}_1"], check=True)  # what a time limit sends
        for task in (0, 1):  # Slurm holds a requeued job back for two minutes
            wait_for(lambda task=task: ask("squeue", "-h", "-j", f"{array}_{task}", "-o", "%T") == "PENDING")
            subprocess.run(["scontrol", "update", f"JobId={array}_{task}", "StartTime=now"], check=True)
        assert "2 cells: 2 done" in finish(started)[0]

    assert (RUNS / "mlflow.db").exists()
    for record in records():
        whole = cli("run", *flags, "--seed", record.settings.seed, "--results-dir", "whole", "--no-mlflow", "--json")
        assert record.execution.resumed_at_steps and record.weights_sha256 == json.loads(whole.out)["weights_sha256"]
