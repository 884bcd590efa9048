"""Running a study: its tuning first, then its seeds, as far as the results folder does not hold them already."""

import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from capsbench.console import counted, progress_bar, say
from capsbench.data.catalog import archives, forget_own_data, is_present
from capsbench.data.download import fetch
from capsbench.errors import UserError
from capsbench.files import make_writable_folder
from capsbench.kernels.guard import has_bf16
from capsbench.records.folders import read_runs
from capsbench.records.identity import RunIndex
from capsbench.records.plans import Plan, PlannedRuns, Row, merged, planned_runs, read_plans, save_plan
from capsbench.records.results import read_results
from capsbench.records.status import RunState, survey
from capsbench.runs.classes import is_unwritten
from capsbench.runs.prepare import encode_ahead, say_data
from capsbench.runs.runtime import Runtime
from capsbench.settings.definition import EXTENSIBLE, Settings
from capsbench.settings.resources import Resources
from capsbench.settings.study import Study
from capsbench.stop import Stop, Stopped
from capsbench.studies.planning import attach_data, estimate_seconds, plan_study, shard_of
from capsbench.studies.slurm import run_on_slurm
from capsbench.studies.workers import Watcher, make_workers, retiring, run_here, run_in_workers
from capsbench.tracking.mirror import Mirror
from capsbench.tracking.store import server_uri
from capsbench.training.device import find_device


class Preview(NamedTuple):
    statement: Study
    states: list[RunState]
    left: int  # runs whose size is known
    seconds: float  # for those, roughly
    device: str


def run_study(study: Study, runtime: Runtime, resources: Resources, stop: Stop, mlflow: bool = True) -> list[RunState]:
    """Returns the state of each of its runs. One whose data cannot be had is missing."""
    plan, runtime, devices = _planned(study, runtime, resources)
    if resources.workers or resources.cluster:
        _require_source(plan)
    make_writable_folder(runtime.results_dir)
    if stop.deadline and (download := _download(plan, runtime)):  # the time is not spent waiting for it
        states = _run_plan(plan.model_copy(deep=True), False, runtime, resources, devices, stop, mlflow)
        while download.is_alive() and not stop.requested:
            download.join(1)
        if stop.requested:
            return states
    return _run_plan(plan, True, runtime, resources, devices, stop, mlflow)


def preview(study: Study, runtime: Runtime, resources: Resources, estimate: bool = True) -> Preview:
    """Nothing is downloaded or written."""
    plan, runtime, devices = _planned(study, runtime, resources)
    absent = attach_data(plan, runtime.data_dir, runtime.results_dir, fetch=False)
    results = read_results(runtime.results_dir)
    rows = shard_of(plan.rows, *resources.shard) if resources.shard else plan.rows
    planned = planned_runs(rows, results.index)
    unsized = absent - {
        row.settings.data_hash for row in rows if row.settings.extension("dataset").declared("image", None)
    }
    runs = planned.tuning + planned.seeds + planned.waiting
    left = _left(runs, runtime, unsized) + _later_trials(rows, results.index, unsized) if estimate else []
    seconds = estimate_seconds(left, results.records, find_device(devices[0]), runtime.data_dir) if left else 0
    return Preview(plan.statement, survey(results, rows), len(left), seconds / len(devices), devices[0])


def _planned(study: Study, runtime: Runtime, resources: Resources) -> tuple[Plan, Runtime, list[str]]:
    if cluster := resources.cluster:
        devices, bf16 = ["cuda" if cluster.gpus else "cpu"], cluster.gpus > 0  # a login node cannot see the cards
    else:
        found = [find_device(device) for device in resources.devices or [None]]
        devices, bf16 = [str(device) for device in found], all(map(has_bf16, found))
    forget_own_data()
    results_dir, data_dir = runtime.results_dir.resolve(), runtime.data_dir.resolve()
    return (
        plan_study(study, bf16),
        replace(runtime, results_dir=results_dir, data_dir=data_dir, device=devices[0]),
        devices,
    )


def _run_plan(
    plan: Plan,
    may_fetch: bool,
    runtime: Runtime,
    resources: Resources,
    devices: Sequence[str],
    stop: Stop,
    mlflow: bool,
) -> list[RunState]:
    absent = attach_data(plan, runtime.data_dir, runtime.results_dir, may_fetch)
    results_dir = runtime.results_dir
    rows = shard_of(plan.rows, *resources.shard) if resources.shard else plan.rows
    save_plan(plan, results_dir)
    named = merged(plans := read_plans(results_dir)[0]).get(plan.design, plan)
    # Shards may share a network file system, where SQLite is not safe.
    mirror = Mirror(results_dir, mlflow and (not resources.shard or bool(server_uri())), named.name, plans)
    _announce(named, _look(rows, runtime), runtime, absent)

    tried = set[str]()
    with mirror, stop.on_signals(), retiring(make_workers(runtime, devices, resources.workers)) as workers:
        if not resources.cluster and (devices[0] == "cpu" or not workers):  # here, with every thread and a bar
            with suppress(Stopped):
                for run in _left([run for runs in _look(rows, runtime)[:3] for run in runs], runtime, absent):
                    encode_ahead(run, runtime.data_dir, find_device(devices[0]), stop)
        while not stop.requested:
            planned = _look(rows, runtime)
            tuning, seeds = (_left([r for r in runs if r.run_id not in tried], runtime, absent) for runs in planned[:2])
            # No seed starts while a search can go on, so that a study cut short is still a whole table.
            if not (runs := tuning or seeds):
                break
            if tuning or tried:
                say(f"{'Tuning' if tuning else 'The seeds'}: {counted(len(runs), 'run')}.")
            with progress_bar() as bar:
                watcher = Watcher(len(runs), bar, mirror.follow)
                if resources.cluster:
                    run_on_slurm(runs, runtime, resources.cluster, stop, watcher)
                elif workers:
                    run_in_workers(runs, workers, stop, watcher)
                else:
                    run_here(runs, runtime, stop, watcher)
            tried |= {run.run_id for run in runs}
    save_plan(plan, results_dir)
    results = read_results(results_dir)
    for problem in results.problems:
        say(f"Left out: {problem}")
    return survey(results, rows)


def _look(rows: Sequence[Row], runtime: Runtime) -> PlannedRuns:
    return planned_runs(rows, RunIndex(read_runs(runtime.results_dir)[0].values()))


def _left(runs: Sequence[Settings], runtime: Runtime, absent: Collection[str]) -> list[Settings]:
    return [run for run in runs if run.data_hash not in absent and not runtime.folder(run).has_ended()]


def _later_trials(rows: Sequence[Row], index: RunIndex, absent: Collection[str]) -> list[Settings]:
    """A run as long as each trial that depends on those before it."""
    searches = {(found.settings.run_id, row.trials): found for row in rows if (found := row.search(index))}
    later = (run for (_, trials), own in searches.items() for run in [own.settings] * (trials - len(own.trials)))
    return [run for run in later if run.data_hash not in absent]


def _announce(plan: Plan, planned: PlannedRuns, runtime: Runtime, absent: Collection[str]) -> None:
    left = _left(named := planned.tuning + planned.seeds, runtime, absent)
    for run in {run.data_hash: run for run in left}.values():
        say_data(run, runtime.data_dir)
    later = f", and {len(planned.waiting):,} more once they are tuned" if planned.waiting else ""
    say(f"{plan.statement.summary}\n{counted(len(named), 'cell')}, {len(left):,} to run{later}.")


def _download(plan: Plan, runtime: Runtime) -> threading.Thread | None:
    """Of the data that is not here yet, in the background. What fails is tried again and explained afterwards."""
    lacking = [row.settings for row in plan.rows if not row.settings.data_path]
    datasets = dict.fromkeys(s.extension("dataset") for s in lacking if not is_present(s, runtime.data_dir))
    wanted = [archive for dataset in datasets for archive in archives(dataset, runtime.data_dir)]

    def fetch_all() -> None:
        for archive in wanted:
            with suppress(UserError, OSError):
                fetch(archive, runtime.data_dir)

    if not wanted:
        return None
    (thread := threading.Thread(target=fetch_all, daemon=True)).start()
    return thread


def _require_source(plan: Plan) -> None:
    extensions = (row.settings.extension(kind) for row in plan.rows for kind in EXTENSIBLE)
    if unwritten := next((extension for extension in extensions if is_unwritten(extension.source)), None):
        raise UserError(
            f"The {unwritten.title} cannot be sent to other processes, since it can be neither written out nor "
            "pickled. Put it in a file, or use one job."
        )
