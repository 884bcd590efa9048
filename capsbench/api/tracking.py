"""Bringing MLflow up to date with a results folder, and serving it. Free of torch."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from capsbench.api.results import read_folder
from capsbench.console import counted, say
from capsbench.errors import UserError
from capsbench.files import make_writable_folder
from capsbench.records.folders import NO_RUNS
from capsbench.records.results import Results
from capsbench.stop import Stop, Stopped
from capsbench.tracking.mirror import Mirror
from capsbench.tracking.store import server_uri
from capsbench.tracking.ui import own_link, require_free, runs_link, serving
from capsbench.tracking.view import SavedView, saved_views


def sync(results_dir: Path) -> None:
    if not (results := read_folder(results_dir)).records:
        raise UserError(NO_RUNS.format(results_dir))
    _mirror(results, Mirror(results_dir, plans=results.plans))


def _mirror(results: Results, mirror: Mirror) -> None:
    results.name_studies()
    newest_first = sorted(results.records, key=lambda record: record.started, reverse=True)
    updated = mirror.sync({results.folders[record.run_id]: record for record in newest_first})
    say(f"MLflow holds this folder's {counted(len(results.records), 'run')}; {updated:,} needed mirroring.")


def serve(results_dir: Path, port: int, show_link: Callable[[str], None]) -> None:
    """Until Ctrl-C. A team's server needs only its links: to all runs, and to each study."""

    def show_links(link: Callable[[str, SavedView], str]) -> None:
        first, *others = views
        show_link(link(experiment_id, first))
        for view in others:
            show_link(f"{link(experiment_id, view)}  {view.name}")

    def mirror_meanwhile() -> None:
        try:
            _mirror(results, mirror)
        except UserError as error:
            say(str(error))

    uri = server_uri()
    if not (is_remote := uri and uri.startswith("http")):
        require_free(port)
    results = read_folder(results_dir)
    if not uri:
        make_writable_folder(results_dir)
    mirror = Mirror(results_dir, plans=results.plans)
    experiment_id, views = mirror.experiment_id, saved_views(mirror.plans)
    if is_remote:
        show_links(partial(runs_link, str(uri)))
        return _mirror(results, mirror)
    say("Starting MLflow. Ctrl-C ends it.")
    threading.Thread(target=mirror_meanwhile, daemon=True).start()
    with suppress(Stopped), Stop().on_signals() as stop, serving(results_dir, uri, port, stop.check) as server:
        show_links(partial(own_link, port))
        while server.poll() is None:
            time.sleep(0.3)
            stop.check()
        raise UserError("MLflow's server ended by itself.")
