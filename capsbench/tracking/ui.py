"""MLflow's web UI, on loopback."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path
from tempfile import TemporaryFile
from urllib.request import ProxyHandler, build_opener

import psutil

from capsbench.errors import UserError, without_secrets
from capsbench.tracking.store import ENVIRONMENT, artifact_uri, local_uri
from capsbench.tracking.view import ALL_RUNS, SavedView

HOST = "127.0.0.1"
START_SECONDS = 180
APP = "capsbench"  # the plug-in in front.py


def runs_link(address: str, experiment_id: str, view: SavedView = ALL_RUNS) -> str:
    """For any MLflow server. Without the workflow type, it opens on its GenAI view."""
    query = f"workflowType=machine_learning&viewStateShareKey={view.key}"
    return f"{without_secrets(address).rstrip('/')}/#/experiments/{experiment_id}/runs?{query}"


def own_link(port: int, experiment_id: str, view: SavedView) -> str:
    """For the server that `serving` starts."""
    address = f"http://{HOST}:{port}"
    return (
        f"{address}/{APP}?experiment_id={experiment_id}#{view.key}"
        if _has_app()
        else runs_link(address, experiment_id, view)
    )


def require_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise UserError(f"Port {port} is not free. Choose another with --port.") from error


@contextmanager
def serving(
    results_dir: Path, uri: str | None, port: int, check_stop: Callable[[], None]
) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the server once it answers, and ends it with all its workers."""
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--no-serve-artifacts", "--default-artifact-root", artifact_uri(results_dir)]
    command += ["--app-name", APP] if _has_app() else []
    environment = ENVIRONMENT | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | dict(os.environ)
    environment["MLFLOW_BACKEND_STORE_URI"] = uri or local_uri(results_dir)  # others can read a command line
    with TemporaryFile() as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(port):
                check_stop()
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise UserError(f"MLflow's server did not start: {log.read().decode(errors='replace')[-500:]}")
                time.sleep(0.3)
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(server.pid).children(recursive=True):
                    process.terminate()
            server.terminate()


def _has_app() -> bool:
    """A checkout that was not installed has none."""
    return bool(entry_points(group="mlflow.app", name=APP))


def _answers(port: int) -> bool:
    try:
        with build_opener(ProxyHandler({})).open(f"http://{HOST}:{port}/health", timeout=5):
            return True
    except OSError:
        return False
