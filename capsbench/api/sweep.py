"""Many runs, from Python."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capsbench.api.keywords import as_choices, as_grid
from capsbench.api.view import reference_to
from capsbench.console import counted, parse_duration, quietly
from capsbench.errors import UserError
from capsbench.records.folders import DEFAULT_RESULTS_DIR, read_runs
from capsbench.records.frame import runs_frame
from capsbench.runs.run import Runtime
from capsbench.settings.resources import Cluster, Resources, data_folder
from capsbench.settings.study import declare
from capsbench.stop import Stop
from capsbench.studies.running import run_study
from capsbench.training.device import configured, find_device

if TYPE_CHECKING:
    from pandas import DataFrame


def sweep(
    study: str | Path | None = None,
    *,
    seeds: int | Sequence[int] | None = None,
    tune: bool | None = None,
    tune_on: Mapping[str, Any] | None = None,
    trials: int | None = None,
    name: str | None = None,
    question: str | None = None,
    baseline: str | Path | type | None = None,
    comparisons: str | Sequence[str] | None = None,
    margin: float | None = None,
    results_dir: str | Path = DEFAULT_RESULTS_DIR,
    data_dir: str | Path | None = None,
    device: object = None,
    devices: Sequence[object] = (),
    jobs: int | None = None,
    slurm: Cluster | None = None,
    shard: tuple[int, int] | None = None,
    time_limit: str | float | None = None,
    mlflow: bool = True,
    deterministic: bool = False,
    compile: bool | None = None,
    shared_device: bool = False,
    checkpoint_seconds: float = 30,
    quiet: bool = False,
    **settings: Any,
) -> "DataFrame":
    """Run a study, as `capsbench matrix` does, and give its runs as `load_results` does.

    Settings are those of `train`, and a list is an axis. With one job, the runs train in this process.
    `question`, `baseline`, `comparisons` and `margin`, in points, declare the study as its file would.
    """
    results_dir = Path(results_dir).expanduser()
    seconds = parse_duration(time_limit, "time_limit") if isinstance(time_limit, str) else time_limit
    stop = Stop(seconds and time.time() + seconds)
    how = (deterministic, compile, shared_device, checkpoint_seconds)
    with quietly(quiet), configured(find_device("cpu")):
        is_list = seeds is not None and not isinstance(seeds, int)
        axes = as_grid(settings | ({"seed": seeds} if is_list else {}), results_dir)
        declared = declare(
            study,
            axes,
            None if is_list else seeds,
            tune,
            as_choices(tune_on or {}, results_dir),
            trials,
            name=name,
            question=question,
            baseline=reference_to(baseline),
            comparisons=comparisons if isinstance(comparisons, str | None) else list(comparisons),
            margin=margin,
        )
        runtime = Runtime(results_dir, data_folder(data_dir), None, *how)
        states = run_study(declared, runtime, Resources(devices or [device], jobs, slurm, shard), stop, mlflow)
    if stop.signal_number:
        stop.check()
    if failed := [own for own in states if own.state == "failed" or (own.state == "missing" and not stop.requested)]:
        first = min(failed, key=lambda own: own.state)
        cause = first.detail if first.state == "failed" else f"{first.settings.dataset} cannot be had."
        raise UserError(f"{counted(len(failed), 'run')} of the study did not finish. The first cause: {cause}")
    wanted = {own.settings.run_id for own in states if not own.settings.is_tuning}
    return runs_frame([record for record in read_runs(results_dir)[0].values() if record.run_id in wanted])
