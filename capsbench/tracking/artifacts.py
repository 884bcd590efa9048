"""A run's files in MLflow: its record, its picture, its model, and a description of its data."""

import json
import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np

from capsbench.errors import UserError, describe
from capsbench.records.archive import portable
from capsbench.records.folders import RunFolder
from capsbench.records.schema import Record
from capsbench.settings.definition import digest
from capsbench.tracking.store import connect, local_uri, server_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import DatasetInput, Run

MODEL, RUN = "model", "model/data/run"  # the second is laid out as a run's folder


def log_files(client: "MlflowClient", run: "Run", folder: RunFolder, record: Record) -> None:
    """A server gets no path of the user's, and none of their images."""
    if folder.record.exists():
        client.log_text(run.info.run_id, _record_text(folder), folder.record.name)
    if folder.picture.exists() and not (server_uri() and record.settings.is_on_own_data):
        client.log_artifact(run.info.run_id, str(folder.picture))
    if record.status == "done" and folder.weights.exists() and not record.settings.is_tuning:
        _log_model(client, run, folder, record)


def download_run(mlflow_id: str, results_dir: Path, to: str) -> Path:
    if not (server_uri() or (results_dir / "mlflow.db").exists()):
        raise UserError(f"{results_dir} has no MLflow store, and MLFLOW_TRACKING_URI names none.")
    try:
        return Path(connect(server_uri() or local_uri(results_dir)).download_artifacts(mlflow_id, RUN, to))
    except Exception as error:
        raise UserError(f"MLflow has no model for the run {mlflow_id}. {describe(error)}") from error


def dataset_inputs(record: Record) -> list["DatasetInput"]:
    from mlflow.data.code_dataset_source import CodeDatasetSource
    from mlflow.entities import Dataset, DatasetInput, InputTag

    if not (data := record.data):
        return []
    name, content_hash, inputs = record.settings.dataset, record.settings.data_hash, []
    for context, role, images in (("train", "training", data.train_images), ("test", "test", data.test_images)):
        source = {"capsbench.data_hash": content_hash, "split": data.origins.get(role, f"its {role} set")}
        profile = json.dumps({"num_rows": images, "shape": data.image, "classes": len(data.classes)})
        own = digest([source, profile, context])[:8]
        dataset = Dataset(name, own, "code", CodeDatasetSource(source).to_json(), profile=profile)
        inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", context)]))
    return inputs


def _record_text(folder: RunFolder) -> str:
    text = folder.record.read_bytes()
    return (portable(folder.record.name, text) if server_uri() else text).decode()


def _log_model(client: "MlflowClient", run: "Run", folder: RunFolder, record: Record) -> None:
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model
    from mlflow.types import Schema, TensorSpec

    assert record.data
    scene = record.data.image[1:] if record.settings.input == "capsules" else record.data.image
    takes, gives = (Schema([TensorSpec(np.dtype("f4"), (-1, *own))]) for own in (scene, [len(record.data.classes)]))
    with TemporaryDirectory() as draft:
        (data := Path(draft, Path(RUN).name)).mkdir()
        (data / folder.record.name).write_text(_record_text(folder), "utf-8")
        save_model(
            model := str(Path(draft, MODEL)),
            loader_module="capsbench.api.loading",
            data_path=str(data),
            signature=ModelSignature(takes, gives),
            pip_requirements=[f"capsbench>={version('capsbench')}"],
            metadata={"classes": record.data.classes},
        )
        client.log_artifacts(run.info.run_id, model, MODEL)
    if not server_uri():  # a second name for the same file takes no room, where the file system has such links
        with suppress(OSError):
            weights = Path(url2pathname(urlparse(run.info.artifact_uri).path), RUN, folder.weights.name)
            weights.unlink(missing_ok=True)
            return os.link(folder.weights, weights)
    client.log_artifact(run.info.run_id, str(folder.weights), RUN)
