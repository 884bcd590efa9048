"""`sync` and `ui`: MLflow."""

import time
from pathlib import Path
from typing import Annotated

import typer

from capsbench.cli import flags
from capsbench.console import counted, say
from capsbench.errors import UserError
from capsbench.records.folders import DEFAULT_RESULTS_DIR, NO_RUNS, read_runs
from capsbench.runs.stop import Stop, Stopped
from capsbench.tracking.mirror import Mirror
from capsbench.tracking.store import server_uri
from capsbench.tracking.ui import HOST, require_free, runs_link, serving


def sync(results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR) -> None:
    """Mirror a results folder into MLflow.

    Into the server that MLFLOW_TRACKING_URI names, or else the folder's own store.
    """
    _sync(results_dir)


def ui(
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
) -> None:
    """Browse the runs in MLflow's UI."""
    uri = server_uri()
    if uri and uri.startswith("http"):
        print(runs_link(uri, _sync(results_dir).experiment_id))
        return
    require_free(port)
    experiment_id = _sync(results_dir).experiment_id
    say("Starting MLflow. Ctrl-C ends it.")
    try:
        with Stop().on_signals() as stop, serving(results_dir, uri, port, stop.check) as server:
            print(runs_link(f"http://{HOST}:{port}", experiment_id), flush=True)
            while server.poll() is None:
                time.sleep(0.3)
                stop.check()
    except Stopped:
        return
    raise UserError("MLflow's server ended by itself.")


def _sync(results_dir: Path) -> Mirror:
    runs, problems = read_runs(results_dir)
    for problem in problems:
        say(f"Left out: {problem}")
    if not runs:
        raise UserError(NO_RUNS.format(results_dir))
    mirror = Mirror(results_dir)
    updated = mirror.sync(runs)
    say(f"MLflow holds this folder's {counted(len(runs), 'run')}; {updated:,} needed mirroring.")
    return mirror
