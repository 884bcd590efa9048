"""Opening MLflow: the server that MLFLOW_TRACKING_URI names, or an SQLite store in the results folder."""

import os
import shutil
import sqlite3
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from urllib.parse import quote

from capsbench.console import say
from capsbench.errors import UserError
from capsbench.files import set_aside

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, Run

EXPERIMENT, IS_DEFAULT = "capsbench", "capsbench.default"  # the tag finds it again once it is renamed
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # by default a dead server is retried for minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",  # no connection stays open, for Windows cannot move an open file
}


def server_uri() -> str | None:
    """`mlflow.set_experiment` names an experiment by its id, which holds only in the store that MLflow then had."""
    if os.environ.get("MLFLOW_EXPERIMENT_ID"):
        import_mlflow()
        from mlflow import get_tracking_uri

        return get_tracking_uri()
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def local_uri(results_dir: Path) -> str:
    return f"sqlite:///{quote((results_dir.resolve() / 'mlflow.db').as_posix(), safe='/: ')}"


def connect(uri: str) -> "MlflowClient":
    return import_mlflow()(uri)


def import_mlflow() -> type["MlflowClient"]:
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", "IProgress not found")  # MLflow's import asks a notebook for widgets
    warnings.filterwarnings("ignore", ".*An input example was not provided")  # MLflow would load each model to try it
    try:
        from mlflow import MlflowClient
    except ImportError as error:
        raise UserError("MLflow is not installed. Install it, or pass --no-mlflow.") from error
    return MlflowClient


def open_local(results_dir: Path) -> "MlflowClient":
    """The caller holds the store's lock."""
    database = results_dir / "mlflow.db"
    for leftover in results_dir.glob(".mlflow-*"):  # of a killed process
        shutil.rmtree(leftover, ignore_errors=True)
    if database.exists() and not _is_whole(database):
        aside = set_aside(database)
        say(f"{database} is damaged. It is set aside as {aside.name}, and `capsbench sync` fills a new one.")
    if not database.exists():  # built aside, since a store whose creator was killed never opens again
        with TemporaryDirectory(dir=results_dir, prefix=".mlflow-") as draft:
            connect(local_uri(Path(draft))).search_experiments()
            Path(draft, database.name).replace(database)
    _follow_move(database, artifact_uri(results_dir))
    return connect(local_uri(results_dir))


def artifact_uri(results_dir: Path) -> str:
    return (results_dir.resolve() / "mlflow-artifacts").as_uri()


def chosen_experiment(client: "MlflowClient") -> "Experiment | None":
    """As MLflow's own variables choose it, or else ours."""
    if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return client.get_experiment(number)
    if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
        return client.get_experiment_by_name(name)
    if experiment := client.get_experiment_by_name(EXPERIMENT):
        return experiment
    return next(iter(client.search_experiments(filter_string=f"tags.`{IS_DEFAULT}` = 'true'")), None)


def find_experiment(client: "MlflowClient", artifacts: str | None, tags: Mapping[str, str]) -> str:
    """It gets those of `tags` that it lacks."""
    if (experiment := chosen_experiment(client)) is None:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        kind = {"mlflow.experimentKind": "custom_model_development"}
        experiment = client.get_experiment(client.create_experiment(name, artifacts, kind))
    if experiment.lifecycle_stage == "deleted":  # it would block its name
        client.restore_experiment(experiment.experiment_id)
    if experiment.name == EXPERIMENT:
        tags = {**tags, IS_DEFAULT: "true"}
    for name, text in tags.items():
        if name not in experiment.tags:
            client.set_experiment_tag(experiment.experiment_id, name, text)
    return experiment.experiment_id


def search_all(
    client: "MlflowClient", experiment_id: str, where: str = "", with_deleted: bool = False
) -> Iterator["Run"]:
    from mlflow.entities import ViewType

    token, shown = None, ViewType.ALL if with_deleted else ViewType.ACTIVE_ONLY
    while True:
        page = client.search_runs([experiment_id], where, shown, page_token=token)
        yield from page
        if not (token := page.token):
            return


def _is_whole(database: Path) -> bool:
    with closing(sqlite3.connect(database, timeout=30)) as connection:
        try:
            has_runs = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'runs'").fetchone()
            return bool(has_runs) and connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
        except sqlite3.OperationalError:  # it is locked or cannot be opened, which is no damage
            raise
        except sqlite3.DatabaseError:
            return False


def _follow_move(database: Path, artifacts: str) -> None:
    """MLflow stores absolute artifact paths, and has no call to change them."""
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        stale = "SELECT experiment_id, artifact_location AS place FROM experiments WHERE place LIKE ? AND place != ?"
        for experiment_id, old in connection.execute(stale, ("file:%/mlflow-artifacts", artifacts)).fetchall():
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                update = f"UPDATE {table} SET {column} = replace({column}, ?, ?) WHERE experiment_id = ?"
                connection.execute(update, (old, artifacts, experiment_id))
