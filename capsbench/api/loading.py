"""A finished run's model, from a results folder or from MLflow."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from capsbench.records.folders import DEFAULT_RESULTS_DIR, find_model
from capsbench.runs.trained import TrainedModel, presences_of
from capsbench.tracking.artifacts import download_run

MLFLOW_RUN = re.compile(r"(?:runs:/)?([0-9a-f]{32})(?:/model)?")


def load(run: str | Path, results_dir: str | Path = DEFAULT_RESULTS_DIR, *, trust_source: bool = False) -> TrainedModel:
    """The model of a run, given by its id, its folder or MLflow's id: on the CPU, in float32 and in evaluation mode.

    `"example"` is a small MNIST model that ships with capsbench.
    """
    if in_mlflow := MLFLOW_RUN.fullmatch(str(run)):
        with TemporaryDirectory() as folder:
            return load(download_run(in_mlflow[1], Path(results_dir), folder), trust_source=trust_source)
    return TrainedModel(*find_model(run, Path(results_dir)), trust_source)


class ServedModel:
    """As MLflow calls a model: an array [B, C, H, W] in [0, 1] gives the presences [B, J]."""

    def __init__(self, model: TrainedModel) -> None:
        self.model = model

    def predict(self, images: Any, params: object = None) -> Any:
        return presences_of(self.model, torch.tensor(images)).numpy()

    def get_raw_model(self) -> TrainedModel:
        return self.model


def _load_pyfunc(folder: str) -> ServedModel:
    """MLflow's name for it. To load any of MLflow's models is to run its code, so the run's own is trusted."""
    return ServedModel(load(folder, trust_source=True))
