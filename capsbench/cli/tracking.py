"""`sync` and `ui`: MLflow."""

from functools import partial
from typing import Annotated

import typer

from capsbench.api import tracking
from capsbench.cli import flags
from capsbench.records.folders import DEFAULT_RESULTS_DIR


def sync(results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR) -> None:
    """Mirror a results folder into MLflow.

    Into the server that MLFLOW_TRACKING_URI names, or else the folder's own store.
    """
    tracking.sync(results_dir)
    flags.name_next(results_dir, "ui")


def ui(
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
) -> None:
    """Browse the runs in MLflow's UI."""
    tracking.serve(results_dir, port, partial(print, flush=True))
    flags.name_next(results_dir, "report")
