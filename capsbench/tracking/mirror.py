"""Bringing MLflow up to date with records, as often as one likes and without duplicates."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from platformdirs import user_cache_path

from capsbench.console import progress_bar, say
from capsbench.errors import UserError, describe
from capsbench.records.folders import RunFolder
from capsbench.records.schema import Record
from capsbench.tracking import content
from capsbench.tracking.store import artifact_uri, connect, find_experiment, open_local, search_all, server_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

LIVE_SECONDS = 5  # between updates of a run in training
RETRY_SECONDS = 120  # after a failure, until a run in training is tried again
LOCK_SECONDS = 60


class Mirror:
    def __init__(self, results_dir: Path) -> None:
        self.results_dir = results_dir
        self._opened: tuple[MlflowClient, str] | None = None
        self._due: dict[str, float] = {}
        self._has_warned = False

    def follow(self, folder: RunFolder, record: Record) -> None:
        """For use during training: it never raises, and it keeps its own pace."""
        if record.status == "running" and time.monotonic() < self._due.get(record.run_id, 0):
            return
        try:
            with self._store() as (client, experiment):
                _update(client, experiment, folder, record)
            self._due[record.run_id] = time.monotonic() + LIVE_SECONDS
        except Exception as error:
            self._due[record.run_id] = time.monotonic() + RETRY_SECONDS
            if not self._has_warned:
                say(f"MLflow was not updated, which costs no run; `capsbench sync` catches up. {describe(error)}")
            self._has_warned = True

    def sync(self, runs: Mapping[RunFolder, Record]) -> int:
        """Returns how many runs were out of date."""
        try:
            with self._store() as (client, experiment):
                current = {run.data.tags.get(content.DIGEST) for run in search_all(client, experiment)}
            stale = [
                (folder, record) for folder, record in runs.items() if content.record_digest(record) not in current
            ]
            with progress_bar() as bar:
                for folder, record in bar.track(stale, description="Mirroring"):
                    with self._store() as (client, experiment):
                        _update(client, experiment, folder, record)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"MLflow could not be updated. {describe(error)}") from error
        return len(stale)

    @property
    def experiment_id(self) -> str:
        with self._store() as (_, experiment):
            return experiment

    @contextmanager
    def _store(self) -> Iterator[tuple["MlflowClient", str]]:
        uri = server_uri()
        home = user_cache_path("capsbench") if uri else self.results_dir  # a server may mirror a read-only folder
        with FileLock(home / "mlflow.lock", timeout=LOCK_SECONDS):
            if self._opened is None:
                client = connect(uri) if uri else open_local(self.results_dir)
                self._opened = (client, find_experiment(client, None if uri else artifact_uri(self.results_dir)))
            yield self._opened


def _update(client: "MlflowClient", experiment: str, folder: RunFolder, record: Record) -> None:
    from mlflow.entities import Metric, Param, RunTag

    run = _run_for(client, experiment, record)
    if run is None:
        return
    now, points = int(time.time() * 1000), list(content.metrics(record))
    logged = {
        (name, metric.step)
        for name in {name for name, _, _ in points} & run.data.metrics.keys()
        for metric in client.get_metric_history(run.info.run_id, name)
    }
    client.log_batch(
        run.info.run_id,
        metrics=[Metric(name, value, now, step) for name, value, step in points if (name, step) not in logged],
        params=[Param(name, value) for name, value in content.params(record).items() if name not in run.data.params],
        tags=[RunTag(name, value) for name, value in content.tags(record).items()],
    )
    if record.status == "running":
        client.update_run(run.info.run_id, "RUNNING")
    else:
        for file in (folder.record, folder.picture):
            if file.exists():
                client.log_artifact(run.info.run_id, str(file))
        end = int(record.finished.timestamp() * 1000) if record.finished else now
        client.set_terminated(run.info.run_id, "FINISHED" if record.status == "done" else "FAILED", end)
    client.set_tag(run.info.run_id, content.DIGEST, content.record_digest(record))  # last: the mirror is whole


def _run_for(client: "MlflowClient", experiment: str, record: Record) -> "Run | None":
    """The run's one mirror. That of an earlier training goes to MLflow's bin; a later, finished one stands."""
    started, kept = record.started.isoformat(), None
    runs = list(search_all(client, experiment, f"tags.`{content.RUN_ID}` = '{record.run_id}'"))
    if any(run.info.status == "FINISHED" and run.data.tags[content.STARTED] > started for run in runs):
        return None
    for run in runs:
        if kept is None and run.data.tags[content.STARTED] == started:
            kept = run
        else:
            client.delete_run(run.info.run_id)
    identity = {content.RUN_ID: record.run_id, content.STARTED: started}
    return kept or client.create_run(experiment, int(record.started.timestamp() * 1000), identity, record.title)
