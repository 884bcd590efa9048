"""Bringing MLflow up to date with records, as often as one likes and without duplicates."""

import getpass
import platform
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from capsbench.console import progress_bar, say
from capsbench.errors import UserError, describe
from capsbench.records.folders import RunFolder
from capsbench.records.plans import Plan
from capsbench.records.schema import Record
from capsbench.settings.definition import digest
from capsbench.tracking import content
from capsbench.tracking.artifacts import dataset_inputs, log_files
from capsbench.tracking.store import (
    artifact_uri,
    connect,
    find_experiment,
    import_mlflow,
    open_local,
    search_all,
    server_uri,
)
from capsbench.tracking.view import saved_views

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

LIVE_SECONDS = 5  # between updates of a run in training
RETRY_SECONDS = 120  # after a failure, until a run in training is tried again
LOCK_SECONDS = 60
PATIENCE_SECONDS = 10  # at the end, for a server to take the next update


class Mirror:
    """A server is written to by a thread, so that training never waits for it. Leaving the context waits a little."""

    def __init__(
        self, results_dir: Path, is_on: bool = True, study: str | None = None, plans: Sequence[Plan] = ()
    ) -> None:
        self.results_dir, self.is_on, self.study, self.plans = results_dir, is_on, study, plans
        self._opened: tuple[MlflowClient, str] | None = None
        self._due: dict[str, float] = {}
        self._waiting: dict[str, tuple[RunFolder, Record, bool]] = {}  # only a run's latest state is sent
        self._unfinished: dict[str, tuple[RunFolder, Record]] = {}
        self._changed = threading.Condition()
        self._is_sending = False
        self._has_warned = False

    def __enter__(self) -> "Mirror":
        if self.is_on and server_uri():
            with suppress(UserError):
                import_mlflow()  # in the thread, this would hold the interpreter while steps are timed
        return self

    def __exit__(self, *_: object) -> None:
        for folder, record in list(self._unfinished.values()):
            if _is_stopped(folder, record):
                self._post(folder, record, is_stopped=True)
        with self._changed:
            while self._is_sending:
                if not self._changed.wait(PATIENCE_SECONDS):
                    self._waiting.clear()
                    return self._warn(f"It gave no answer for {PATIENCE_SECONDS} s.")

    def follow(self, folder: RunFolder, record: Record) -> None:
        """For use during training: it never raises, and it keeps its own pace."""
        if not self.is_on or (record.status == "running" and time.monotonic() < self._due.get(record.run_id, 0)):
            return
        self._due[record.run_id] = time.monotonic() + LIVE_SECONDS
        record = record.model_copy(update={"studies": [self.study] if self.study else []}, deep=True)
        self._unfinished[record.run_id] = folder, record
        if record.status != "running":
            del self._unfinished[record.run_id]
        self._post(folder, record)

    def _post(self, folder: RunFolder, record: Record, is_stopped: bool = False) -> None:
        if not server_uri():
            return self._send(folder, record, is_stopped)
        with self._changed:
            self._waiting[record.run_id] = folder, record, is_stopped
            if not self._is_sending:
                self._is_sending = True
                threading.Thread(target=self._send_waiting, daemon=True).start()

    def sync(self, runs: Mapping[RunFolder, Record]) -> int:
        """Returns how many runs were out of date."""
        with _explained():
            with self._store() as (client, experiment):
                tags = [run.data.tags for run in search_all(client, experiment, with_deleted=True)]
            known, stale = {own.get(content.DIGEST): own for own in tags}, []
            for folder, record in runs.items():
                own = known.get(content.record_digest(record, folder.picture.exists(), _is_stopped(folder, record)))
                if own is None or not content.study_tags(record).items() <= own.items():
                    stale.append((folder, record))
            with progress_bar() as bar:
                for folder, record in bar.track(stale, description="Mirroring"):
                    with self._store() as (client, experiment):
                        _update(client, experiment, folder, record, _is_stopped(folder, record))
        return len(stale)

    @property
    def experiment_id(self) -> str:
        with _explained(), self._store() as (_, experiment):
            return experiment

    def _send_waiting(self) -> None:
        while True:
            with self._changed:
                self._is_sending = bool(self._waiting)
                self._changed.notify_all()
                if not self._waiting:
                    return
                update = self._waiting.pop(next(iter(self._waiting)))
            self._send(*update)

    def _send(self, folder: RunFolder, record: Record, is_stopped: bool) -> None:
        is_live = record.status == "running" and not is_stopped
        try:
            with self._store(0 if is_live else LOCK_SECONDS) as (client, experiment):
                _update(client, experiment, folder, record, is_stopped)
            self._due[record.run_id] = time.monotonic() + LIVE_SECONDS
        except Exception as error:
            if not (is_live and isinstance(error, Timeout)):  # another process has the store, and the next look will do
                self._due[record.run_id] = time.monotonic() + RETRY_SECONDS
                self._warn(describe(error))

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            say(f"MLflow was not updated, which costs no run; `capsbench sync` catches up. {cause}")
        self._has_warned = True

    @contextmanager
    def _store(self, lock_seconds: float = LOCK_SECONDS) -> Iterator[tuple["MlflowClient", str]]:
        uri = server_uri()
        home = user_cache_path("capsbench") if uri else self.results_dir  # a server may mirror a read-only folder
        with FileLock(home / "mlflow.lock", timeout=lock_seconds):
            if self._opened is None:
                client = connect(uri) if uri else open_local(self.results_dir)
                tags = {name: text for plan in self.plans for name, text in content.plan_tags(plan, bool(uri)).items()}
                tags |= dict(view.tag for view in saved_views(self.plans))
                self._opened = client, find_experiment(client, None if uri else artifact_uri(self.results_dir), tags)
            yield self._opened


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"MLflow could not be updated. {describe(error)}") from error


def _is_stopped(folder: RunFolder, record: Record) -> bool:
    return record.status == "running" and not folder.is_training()


def _update(client: "MlflowClient", experiment: str, folder: RunFolder, record: Record, is_stopped: bool) -> None:
    from mlflow.entities import Metric, Param, RunTag

    run = _run_for(client, experiment, folder, record)
    if run is None:
        return
    now, points = int(time.time() * 1000), list(content.metrics(record))
    logged = {
        (name, metric.step): repr(metric.value)  # the latest, since a probe may be measured again
        for name in {name for name, _, _ in points} & run.data.metrics.keys()
        for metric in sorted(client.get_metric_history(run.info.run_id, name), key=lambda own: own.timestamp)
    }
    client.log_batch(
        run.info.run_id,
        metrics=[
            Metric(name, own, now, step) for name, own, step in points if logged.get((name, step)) != repr(float(own))
        ],
        params=[Param(name, value) for name, value in content.params(record).items() if name not in run.data.params],
        tags=[RunTag(name, value) for name, value in content.tags(record, bool(server_uri())).items()],
    )
    if not (run.inputs and run.inputs.dataset_inputs) and (inputs := dataset_inputs(record)):
        client.log_inputs(run.info.run_id, inputs)
    if record.status == "running":
        client.update_run(run.info.run_id, "KILLED" if is_stopped else "RUNNING")
    else:
        log_files(client, run, folder, record)
        end = int(record.finished.timestamp() * 1000) if record.finished else now
        client.set_terminated(run.info.run_id, "FINISHED" if record.status == "done" else "FAILED", end)
    state = content.record_digest(record, folder.picture.exists(), is_stopped)
    client.set_tag(run.info.run_id, content.DIGEST, state)  # last of all


def _run_for(client: "MlflowClient", experiment: str, folder: RunFolder, record: Record) -> "Run | None":
    """The run's one mirror. That of this folder's earlier training goes to MLflow's bin, once this one is whole."""
    started = record.started.isoformat()
    home = digest([platform.node(), getpass.getuser(), str(folder.path.parent.resolve())])[:12]
    runs = list(search_all(client, experiment, f"tags.`{content.RUN_ID}` = '{record.run_id}'", with_deleted=True))
    standing = [run for run in runs if run.info.lifecycle_stage == "active"]
    own = [run for run in standing if not server_uri() or run.data.tags.get(content.FOLDER) == home]
    if any(run.info.status == "FINISHED" and run.data.tags[content.STARTED] > started for run in own):
        return None  # a later, finished one stands
    kept = next((run for run in standing if run.data.tags[content.STARTED] == started), None)
    if kept is None and any(run.data.tags[content.STARTED] == started for run in runs):
        return None  # it was deleted
    for run in own:
        if run is not kept and (record.is_final or run.info.status != "FINISHED"):
            client.delete_run(run.info.run_id)
    identity = {content.RUN_ID: record.run_id, content.STARTED: started, content.FOLDER: home}
    return kept or client.create_run(
        experiment, int(record.started.timestamp() * 1000), identity, content.run_name(record)
    )
