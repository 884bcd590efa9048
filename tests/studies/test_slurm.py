"""`matrix --slurm`, on a real one-node Slurm that listens on loopback only."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from capsbench.data.catalog import data_hash
from capsbench.runs.resolve import resolve
from capsbench.runs.run import Runtime
from capsbench.studies.slurm import share_out

from helpers import RUNS, TINY, finish, free_port, process, records, tiny, wait_for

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
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=ALL Default=YES State=UP GraceTime=60
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_preempted_job_is_requeued_and_a_cancelled_one_is_not(slurm):
    flags = [*tiny(max_steps=100_000)[:-2], "--router", "none", "--seeds", 1, "--no-mlflow"]
    with process("matrix", *flags, "--slurm", "--gpus", 0, "--cpus", 1) as started:
        array = next(line for line in started.stderr if "Submitted" in line).split("job ")[1].split(".")[0]

        def state():
            return ask("squeue", "-h", "-j", array, "-o", "%T")

        wait_for(records)
        subprocess.run(["sbatch", "--partition", "urgent", "--cpus-per-task", "2", "--wrap", "true"], check=True)
        wait_for(lambda: state() in ("PENDING", ""))
        assert state() == "PENDING" and list(RUNS.glob("*/checkpoint.safetensors"))
        subprocess.run(["scontrol", "update", f"JobId={array}", "StartTime=now"], check=True)
        wait_for(lambda: records()[0].execution.resumed_at_steps)
        subprocess.run(["scancel", array], check=True)
        assert "1 interrupted" in finish(started, code=1)[0] and not state()


@pytest.mark.slow
def test_a_job_with_two_gpus_gives_each_a_run():
    cells = [resolve(TINY | {"seed": seed, "test_limit": 20}) for seed in range(3)]
    cells = [cell.model_copy(update={"data_hash": data_hash(cell, Path())}) for cell in cells]
    first, second = share_out(cells, Runtime(RUNS, Path(), "cuda"), gpus=2, deadline=None)
    assert (first.runs, second.runs, first.devices) == (cells[::2], cells[1:2], ["cuda:0", "cuda:1"])
    replace(first, devices=["cpu", "cpu"])()
    assert [(r.status, r.environment.hardware.shared) for r in records()] == [("done", True)] * 2


@pytest.mark.slow
def test_a_tuned_study_goes_to_slurm_a_round_at_a_time(cli, slurm):
    flags = [*tiny(router="none", test_limit=2)[:-2], "--seeds", 1, "--tune", "--no-mlflow"]
    err = cli("matrix", *flags, "--slurm", "--gpus", 0, "--cpus", 1).err
    assert "Submitted 3 runs" in err and "The seeds: 1 run." in err
    assert "0 to run" in cli("matrix", *flags, "--device", "cpu").err
