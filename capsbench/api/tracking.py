"""Bringing MLflow up to date with a results folder, and serving it. Free of torch."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from capsbench.api.results import read_folder
from capsbench.console import counted, say
from capsbench.errors import UserError
from capsbench.records.folders import NO_RUNS
from capsbench.stop import Stop, Stopped
from capsbench.tracking.mirror import Mirror
from capsbench.tracking.store import server_uri
from capsbench.tracking.ui import HOST, require_free, runs_link, serving


def sync(results_dir: Path) -> Mirror:
    results = read_folder(results_dir)
    if not results.records:
        raise UserError(NO_RUNS.format(results_dir))
    results.name_studies()
    mirror = Mirror(results_dir, plans=results.plans)
    updated = mirror.sync({results.folders[record.run_id]: record for record in results.records})
    say(f"MLflow holds this folder's {counted(len(results.records), 'run')}; {updated:,} needed mirroring.")
    return mirror


def serve(results_dir: Path, port: int, show_link: Callable[[str], None]) -> None:
    """Until Ctrl-C. A team's server needs only its link."""
    uri = server_uri()
    if uri and uri.startswith("http"):
        return show_link(runs_link(uri, sync(results_dir).experiment_id))
    require_free(port)
    experiment_id = sync(results_dir).experiment_id
    say("Starting MLflow. Ctrl-C ends it.")
    with suppress(Stopped), Stop().on_signals() as stop, serving(results_dir, uri, port, stop.check) as server:
        show_link(runs_link(f"http://{HOST}:{port}", experiment_id))
        while server.poll() is None:
            time.sleep(0.3)
            stop.check()
        raise UserError("MLflow's server ended by itself.")
