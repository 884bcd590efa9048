"""Many runs: what `sweep`, `matrix`, `status` and `enter` all go through."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from capsbench.api.keywords import as_choices, as_grid, split_runtime
from capsbench.api.view import reference_to
from capsbench.console import counted, quietly
from capsbench.errors import UserError
from capsbench.records.frame import runs_frame
from capsbench.records.results import read_results
from capsbench.records.status import RunState
from capsbench.settings.resources import Cluster, Resources, stop_after
from capsbench.settings.study import Study, declare
from capsbench.stop import Stop
from capsbench.studies.running import Preview, preview, run_study
from capsbench.training.device import configured, find_device

if TYPE_CHECKING:
    from pandas import DataFrame


def sweep(
    study: str | Path | None = None, *, time_limit: str | float | None = None, quiet: bool = False, **keywords: Any
) -> "DataFrame":
    """Run a study, as `capsbench matrix` does, and give its runs as `load_results` does.

    It takes the keywords of `train` but `force`, and a list is an axis. `seeds` is a count or a list.
    `tune`, `tune_on={...}` and `trials` say how each arm is tuned. `name`, `question`, `baseline`, `comparisons`
    and `margin`, in points, declare the study as its file would. `devices`, `jobs`, `shard=(i, n)` and
    `slurm=Cluster(...)` spread the runs. With one job, they train in this process.
    """
    with quietly(quiet):
        asked = Sweep(study, stop=stop_after(time_limit), isolated=False, **keywords)
        outcome = asked.run()
    if outcome.failure:
        raise UserError(outcome.failure)
    wanted = {own.settings.run_id for own in outcome.states if not own.settings.is_tuning}
    (results := read_results(asked.runtime.results_dir)).name_studies()
    return runs_frame(record for record in results.records if record.run_id in wanted)


class Outcome(NamedTuple):
    states: list[RunState]
    failure: str | None  # a run that diverged has finished, and one that the time limit cut short has not failed
    is_finished: bool


class Sweep:
    """A study, and where and how it is to run."""

    def __init__(
        self,
        study: Study | str | Path | None,
        *,
        devices: Sequence[object] = (),
        jobs: int | None = None,
        slurm: Cluster | None = None,
        shard: tuple[int, int] | None = None,
        isolated: bool = True,
        stop: Stop | None = None,
        mlflow: bool = True,
        **keywords: Any,
    ) -> None:
        if slurm and (devices or jobs):
            raise UserError("With --slurm, use --gpus and --parallelism in place of --devices and --jobs.")
        self.runtime, keywords = split_runtime(keywords)
        self.study = study if isinstance(study, Study) else _declared(study, self.runtime.results_dir, **keywords)
        self.resources = Resources(devices or [self.runtime.device], jobs, slurm, shard, isolated=isolated)
        self.stop, self.mlflow = stop or Stop(), mlflow

    def preview(self, estimate: bool = True) -> Preview:
        return preview(self.study, self.runtime, self.resources, estimate and not self.resources.cluster)

    def run(self) -> Outcome:
        with configured(find_device("cpu")):
            states = run_study(self.study, self.runtime, self.resources, self.stop, self.mlflow)
        if self.stop.signal_number:
            self.stop.check()
        unfinished = [own for own in states if own.state not in ("done", "diverged")]
        failed = [own for own in unfinished if own.state == "failed" or not self.stop.requested]
        return Outcome(states, _failure(failed) if failed else None, is_finished=not unfinished)


def _declared(
    study: str | Path | None,
    results_dir: Path,
    *,
    seeds: int | Sequence[int] | None = None,
    tune: bool | None = None,
    tune_on: Mapping[str, Any] | None = None,
    trials: int | None = None,
    baseline: str | Path | type | None = None,
    comparisons: str | Sequence[str] | None = None,
    **settings: Any,
) -> Study:
    statement = {key: settings.pop(key, None) for key in ("name", "question", "margin")}
    statement["baseline"] = reference_to(baseline)
    statement["comparisons"] = comparisons if isinstance(comparisons, str | None) else list(comparisons)
    if not isinstance(seeds, int | None):
        settings["seed"], seeds = seeds, None
    with configured(find_device("cpu")):  # a class is tried on a batch as it is stored
        axes, proxy = as_grid(settings, results_dir), as_choices(tune_on or {}, results_dir)
    return declare(study, axes, seeds, tune, proxy, trials, **statement)


def _failure(failed: Sequence[RunState]) -> str:
    settings, state, detail = min(failed, key=lambda own: own.state)
    causes = {"failed": detail, "missing": f"{settings.dataset} cannot be had."}
    cause = causes.get(state, f"{settings.run_id} is {state}, at {detail}.")
    return f"{counted(len(failed), 'run')} of the study did not finish. The first cause: {cause}"
