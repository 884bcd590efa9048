"""Where runs find their data and are trained: on this machine's devices, or on Slurm."""

import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

from capsbench.console import parse_duration
from capsbench.errors import UserError
from capsbench.stop import Stop

WARNING_SECONDS = 60  # before its time is up, a job requeues itself


def data_folder(chosen: str | Path | None = None) -> Path:
    return Path(chosen or os.environ.get("CAPSBENCH_DATA") or user_cache_path("capsbench") / "data").expanduser()


def stop_after(time_limit: str | float | None) -> Stop:
    """In seconds, or with its unit."""
    if isinstance(time_limit, str):
        time_limit = parse_duration(time_limit, "--time-limit")
    return Stop(None if time_limit is None else time.time() + time_limit)


@dataclass(frozen=True)
class Cluster:
    """What a study asks of Slurm. Each but `parallelism` is for one job."""

    partition: str | None = None
    gpus: int = 1
    cpus: int = 2
    memory_gb: int | None = None
    minutes: int = 60
    parallelism: int = 16
    account: str | None = None

    def check(self) -> None:
        if not find_spec("submitit"):
            raise UserError('--slurm needs submitit. In the checkout: pip install ".[slurm]"')
        if not shutil.which("sbatch"):
            raise UserError("--slurm needs sbatch, which is not on the PATH. Run this on a login node.")
        if self.minutes * 60 < 3 * WARNING_SECONDS:
            raise UserError("--slurm-time must be at least 3 minutes: a job gives up its last one to requeue.")


@dataclass(frozen=True)
class Resources:
    devices: Sequence[object] = ()  # by default the fastest
    jobs: int | None = None  # by default one a device
    cluster: Cluster | None = None
    shard: tuple[int, int] | None = None  # part I of N, counted from 1
    isolated: bool = False  # even one job gets a worker, so that a crash costs only its own run

    def __post_init__(self) -> None:
        if self.shard and not 1 <= self.shard[0] <= self.shard[1]:
            raise UserError("--shard cannot be {}/{}: give I/N with I from 1 to N, such as 1/4.".format(*self.shard))
        if self.cluster:
            self.cluster.check()

    @property
    def workers(self) -> int:
        """On this machine. With none, the runs train in this process."""
        jobs = self.jobs or len(self.devices) or 1
        return jobs if jobs > 1 or self.isolated else 0
