"""Making the most of a borrowed GPU: the CUDA tests, the benchmark and the standard matrix, into one archive."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from capsbench.console import say
from capsbench.errors import UserError
from capsbench.files import make_writable_folder
from capsbench.kernels.guard import has_bf16
from capsbench.records import archive
from capsbench.records.bench import read_benches
from capsbench.records.folders import read_runs
from capsbench.runs.environment import device_name
from capsbench.settings.study import Grid, declare
from capsbench.settings.wording import flags_for
from capsbench.stop import Stop
from capsbench.studies.cuda_tests import run_cuda_tests
from capsbench.studies.planning import plan_study
from capsbench.training.device import find_device

STUDY = "main-offline"
STAGE_SHARE = 0.3  # of the time, for the tests and for the benchmark, so that each call also trains
STOPPING_SECONDS = 15  # kept back, to save the last checkpoint and the archive


class Contribution(NamedTuple):
    checks: archive.Checks | None
    runs: int
    exit_status: int


def contribute(
    axes: Grid, seconds: float, out: Path, device: str, results_dir: Path, data_dir: Path | None
) -> Contribution:
    if seconds < 4 * STOPPING_SECONDS:
        raise UserError(f"--time-limit must be at least {4 * STOPPING_SECONDS}s.")
    stop, study = Stop(time.time() + seconds - STOPPING_SECONDS), declare(STUDY, axes)

    found = find_device(device)
    first = plan_study(study, has_bf16(found)).rows[0].settings
    for folder in (results_dir, out.parent):
        make_writable_folder(folder)
    if out.exists():
        archive.merge(out, results_dir)
    packed: list[tuple[Path, int]] = []

    def pack_if_changed() -> None:
        files = [(file, file.stat().st_mtime_ns) for file in archive.archived_files(results_dir)]
        if files != packed:
            archive.pack(results_dir, out)
            packed[:] = files

    def stage(share: float, *arguments: object) -> bool:
        assert stop.deadline
        limit = f"{min(share * seconds, stop.deadline - time.time()):.0f}s"
        where = ["--device", found, "--results-dir", results_dir, "--time-limit", limit]
        return stop.requested or _run([*arguments, *where], stop, pack_if_changed)

    with stop.on_signals():
        checks = run_cuda_tests(results_dir, found, time.time() + STAGE_SHARE * seconds)
        pack_if_changed()
        is_well = bool(checks and checks.is_well)
        benches = read_benches(results_dir)[0]
        if not any(b.complete and b.environment.hardware.name == device_name(found) for b in benches):
            routers = [word for router in study.grids[0]["router"] for word in ("--router", router)]
            size = ["--preset", first.preset, "--batch-size", first.batch_size, "--no-sweep"]
            is_well &= stage(STAGE_SHARE, "bench", *routers, *size)
        chosen = [word for name, values in axes.items() for value in values for word in flags_for({name: value})]
        is_well &= stage(1, "matrix", STUDY, *chosen, "--no-mlflow", *(["--data-dir", data_dir] if data_dir else []))

    if not (read_runs(results_dir)[0] or stop.signal_number):
        say("Nothing was trained. Fetch the data first with `capsbench data --fetch`, or give more time.")
        is_well = False
    exit_status = 128 + stop.signal_number if stop.signal_number else int(not is_well)
    return Contribution(checks, len(list(results_dir.glob("*/record.json"))), exit_status)


def _run(arguments: Sequence[object], stop: Stop, meanwhile: Callable[[], None]) -> bool:
    """In a process of its own, since an error on a GPU spoils the process for all later work."""
    command = [sys.executable, "-m", "capsbench", *map(str, arguments)]
    with subprocess.Popen(command, stdout=sys.__stderr__) as process:
        while process.returncode is None:
            if stop.signal_number:
                process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
            meanwhile()
    return process.returncode == 0
