"""Training a study's runs as a Slurm job array, through submitit."""

import math
import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from capsbench.console import counted, progress_bar, say
from capsbench.errors import UserError
from capsbench.runs.run import Runtime
from capsbench.settings.definition import Settings
from capsbench.settings.resources import WARNING_SECONDS, Cluster
from capsbench.stop import Stop
from capsbench.studies.workers import Watcher, attempt, make_workers, retiring, run_in_workers

MAX_ARRAY = 1000  # Slurm's usual limit; beyond it, a job takes several runs
MAX_REQUEUES = 1000
POLL_SECONDS = 5


@dataclass(frozen=True)
class Job:
    runs: Sequence[Settings]
    runtime: Runtime
    deadline: float | None
    devices: Sequence[str] = ()  # if it has several, each trains a run at a time

    def __call__(self) -> None:
        if len(self.devices) > 1:
            workers = make_workers(self.runtime, self.devices, len(self.devices))
            with progress_bar() as bar, Stop(self.deadline).on_signals() as stop, retiring(workers):
                run_in_workers(self.runs, workers, stop, Watcher(len(self.runs), bar, lambda folder, record: None))
        else:
            self._run_in_turn()
        if not all(self.runtime.folder(settings).record.exists() for settings in self.runs):
            _requeue_if_preempted()

    def _run_in_turn(self) -> None:
        for settings in self.runs:
            while (outcome := attempt(settings, self.runtime, self.deadline)) == "busy":
                time.sleep(POLL_SECONDS)
            if outcome == "stopped":
                return

    def checkpoint(self) -> Any:
        """submitit requeues only jobs that have this. Each run resumes from its own folder."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def run_on_slurm(runs: Sequence[Settings], runtime: Runtime, cluster: Cluster, stop: Stop, watcher: Watcher) -> None:
    """Submits, then waits. The records and squeue tell the truth; submitit's states need Slurm's accounting."""
    waiting = [runtime.folder(settings) for settings in runs]
    for folder in waiting:
        folder.set_aside_damage()
    array = _submit(runs, runtime, cluster, stop.deadline)
    say(f"Submitted {counted(len(runs), 'run')} as job {array}. Logs: {runtime.results_dir / 'slurm'}")
    while stop.signal_number is None:
        queued = _is_queued(array)
        for folder in [folder for folder in waiting if not queued or folder.has_ended()]:
            waiting.remove(folder)
            watcher.close(folder)
        if not waiting:
            return
        watcher.look(waiting)
        time.sleep(POLL_SECONDS)
    say(f"The jobs go on. Follow them with `capsbench status`, or end them with `scancel {array}`.")


def share_out(runs: Sequence[Settings], runtime: Runtime, gpus: int, deadline: float | None) -> list[Job]:
    """A run for each GPU of a job, and more where the array would be too long."""
    count = min(MAX_ARRAY, math.ceil(len(runs) / max(1, gpus)))
    devices = [f"cuda:{n}" for n in range(gpus)]
    return [Job(runs[n::count], runtime, deadline, devices) for n in range(count)]


def _submit(runs: Sequence[Settings], runtime: Runtime, cluster: Cluster, deadline: float | None) -> str:
    import submitit
    from submitit.core.utils import FailedJobError

    executor = submitit.SlurmExecutor(runtime.results_dir / "slurm", max_num_timeout=MAX_REQUEUES)
    executor.update_parameters(
        job_name="capsbench",
        partition=cluster.partition,
        account=cluster.account,
        time=cluster.minutes,
        cpus_per_task=cluster.cpus,
        gres=f"gpu:{cluster.gpus}" if cluster.gpus else None,
        mem=f"{cluster.memory_gb}G" if cluster.memory_gb else None,
        array_parallelism=cluster.parallelism,
        signal_delay_s=WARNING_SECONDS,
        stderr_to_stdout=True,
        additional_parameters={"requeue": True},
        setup=[f"export OMP_NUM_THREADS={cluster.cpus}"],
    )
    try:
        jobs = executor.submit_array(share_out(runs, runtime, cluster.gpus, deadline))
    except FailedJobError as error:
        raise UserError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from error
    return jobs[0].job_id.partition("_")[0]


def _requeue_if_preempted() -> None:
    """Slurm takes a job that ends within its grace time for finished. SIGTERM alone could also be `scancel`."""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # the last task's own id names the whole array
        job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    answer = subprocess.run(["squeue", "-h", "--jobs", job, "--Format", "PreemptTime"], capture_output=True, text=True)
    if answer.stdout[:1].isdigit():
        subprocess.run(["scontrol", "requeue", job], check=False)


def _is_queued(array: str) -> bool:
    answer = subprocess.run(["squeue", "--noheader", "--jobs", array], capture_output=True, text=True)
    if answer.returncode:  # a controller that does not answer is asked again; one that forgot the job is done
        return "Invalid job id" not in answer.stderr
    return bool(answer.stdout.strip())
