"""One run, in this process."""

import time
from typing import Any

from capsbench.api.keywords import as_choices, split_runtime
from capsbench.console import duration, progress_bar, quietly, say
from capsbench.data.catalog import forget_own_data
from capsbench.files import make_writable_folder
from capsbench.kernels.guard import has_bf16
from capsbench.records.schema import Diverged, Record
from capsbench.runs.prepare import encode_ahead, identified, say_data
from capsbench.runs.resolve import all_options, resolve
from capsbench.runs.run import Busy, run
from capsbench.runs.runtime import Runtime
from capsbench.settings.definition import Settings
from capsbench.settings.presets import SMALL_PRESETS
from capsbench.settings.resources import Resources
from capsbench.settings.study import MARGIN, Study
from capsbench.settings.wording import title
from capsbench.stop import Stop, Stopped
from capsbench.studies.running import Preview, preview
from capsbench.tracking.mirror import Mirror
from capsbench.training.device import configured, find_device

LONG_SECONDS = 600
PLAIN_PROGRESS_SECONDS = 60  # between lines of progress in a log, where no bar can be drawn


def train(*, mlflow: bool = True, force: bool = False, quiet: bool = False, **keywords: Any) -> Record:
    """Train one run, or resume it, and give its record. A run that is done is not trained again, unless `force`.

    Each setting is a keyword named as its flag is, and so are `results_dir`, `device` and the other flags of
    `capsbench run`. `options={...}` holds the router's own. An extension may be a class. `dataset` may be
    `(images, labels)`, a torch or Hugging Face data set, or one for each split.
    """
    runtime, settings = split_runtime(keywords)
    found, results_dir = find_device(runtime.device), runtime.results_dir
    forget_own_data()
    with quietly(quiet), configured(found, runtime.deterministic):
        chosen = identified(resolve(as_choices(settings, results_dir), has_bf16(found)), runtime.data_dir, results_dir)
        folder = runtime.folder(chosen)
        if folder.has_ended() and not force and (record := folder.read()):
            say(f"The run is already {record.status}. --force trains it again.")
        else:
            make_writable_folder(results_dir)
            say_data(chosen, runtime.data_dir)
            with Mirror(results_dir, is_on=mlflow) as mirror:
                record = watched(chosen, runtime, mirror, force)
        for warning in record.warnings.values():
            say(f"Warning: {warning}")
    if record.status == "diverged":
        raise Diverged(record)
    return record


def preview_run(*, mlflow: bool = True, force: bool = False, **keywords: Any) -> Preview:
    """What `train` would do, as a study of one cell. Nothing is downloaded or written."""
    runtime, settings = split_runtime(keywords)
    choices = as_choices(settings, runtime.results_dir)
    chosen = resolve(choices)
    grid = {name: [value] for name, value in ({"dataset": chosen.dataset, "seed": chosen.seed} | choices).items()}
    return preview(Study(name="one run", margin=MARGIN, grids=[grid]), runtime, Resources([runtime.device]))


def watched(settings: Settings, runtime: Runtime, mirror: Mirror | None = None, force: bool = False) -> Record:
    """`run`, with a progress bar, and with patience if another process has the run."""
    folder, last_line = runtime.folder(settings), 0.0

    def observe(record: Record) -> None:
        nonlocal last_line
        left = (record.total_steps - record.step) * record.train_seconds / record.step
        if not last_line:
            _announce(record, left)
            last_line = time.monotonic()
        elif bar.disable and time.monotonic() - last_line > PLAIN_PROGRESS_SECONDS:
            say(f"{record.place.capitalize()}, {duration(left)} left.")
            last_line = time.monotonic()
        doing = "Testing" if record.step == record.total_steps else f"Epoch {len(record.history) + 1}, {record.place}"
        bar.update(task, completed=record.step, total=record.total_steps, description=doing)
        if mirror:
            mirror.follow(folder, record)

    say(f"Run {settings.run_id}: {title(settings, all_options(settings))}")
    if folder.path.exists() and folder.is_training():
        say("Another process is training this run. Waiting for it.")
    record = None
    with Stop().on_signals() as stop:
        encode_ahead(settings, runtime.data_dir, find_device(runtime.device), stop)
    with progress_bar() as bar, Stop().on_signals() as stop:
        task = bar.add_task("Warming up", total=None)
        while record is None:
            try:
                record = run(settings, runtime, stop, observe, force)
            except Busy:
                stop.check()
                force = False
            except Stopped as stopped:
                if force and folder.record.exists():
                    stopped.advice = "The earlier result stands."
                elif force:
                    stopped.advice = "The same command without --force resumes from here."
                raise
    if mirror:
        mirror.follow(folder, record)
    return record


def _announce(record: Record, seconds: float) -> None:
    assert record.environment
    hardware, resumed = record.environment.hardware, record.execution.resumed_at_steps
    start = f"Resumed at step {resumed[-1]:,}. " if resumed else ""
    message = f"{start}{record.total_steps:,} steps on {hardware.label}: about {duration(seconds)} to go."
    if hardware.device == "cpu" and seconds > LONG_SECONDS and record.settings.preset not in SMALL_PRESETS:
        message += "\nOn a CPU, --preset quick takes a few minutes."
    say(message)
