"""The memory that this process may use: the machine's, or less by a limit such as a Slurm job's."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from capsbench.console import size
from capsbench.errors import UserError

CGROUPS = Path("/sys/fs/cgroup")


class Memory(NamedTuple):
    free: int
    total: int
    limit: str  # what sets it

    def __str__(self) -> str:
        return f"{size(self.free)} free of {self.limit}, {size(self.total)}"


def host_memory() -> Memory:
    process, machine = psutil.Process(), psutil.virtual_memory()
    used = process.memory_info()
    limits = [Memory(machine.available, machine.total, "the machine's memory")]
    limits += [Memory(total - used.rss, total, "the memory limit of this job") for total in _job_limits()]
    for name, taken in (("RLIMIT_AS", used.vms), ("RLIMIT_DATA", getattr(used, "data", 0))):
        if hasattr(psutil, name) and (total := process.rlimit(getattr(psutil, name))[0]) > 0:
            limits.append(Memory(total - taken, total, "the memory limit of this process"))
    return min(limits)


def require_memory(what: object, needed: int, advice: str) -> None:
    if 3 * needed > (memory := host_memory()).free:  # splitting makes copies
        raise UserError(
            f"{what} would take {size(needed)} once loaded, and three times that while it is split, with {memory}. "
            + advice
        )


def _job_limits() -> list[int]:
    limits = []
    with suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().split()):
            own = CGROUPS / controllers / group.lstrip("/")
            files = (
                folder / name for folder in (own, *own.parents) for name in ("memory.max", "memory.limit_in_bytes")
            )
            limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdecimal()]
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", per_cpu))
    return [*limits, megabytes * 2**20] if megabytes else limits
