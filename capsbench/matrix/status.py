"""The state of each run in a results folder, and of each planned cell. Free of torch."""

from collections.abc import Sequence
from typing import NamedTuple

from capsbench.records.folders import RunFolder
from capsbench.records.plans import without_runs
from capsbench.records.results import Results
from capsbench.records.schema import Record
from capsbench.settings.schema import Settings

STATES = ("done", "running", "interrupted", "failed", "diverged", "missing")


class Cell(NamedTuple):
    settings: Settings
    state: str
    detail: str = ""


def survey(results: Results, only: Sequence[Settings] | None = None) -> list[Cell]:
    """The cells in `only`; or else all that were run or planned."""
    wanted = results.folders.keys() if only is None else {cell.run_id for cell in only}
    records = [record for record in results.records if record.run_id in wanted]
    missing = without_runs(results.plan.cells() if only is None else only, records)
    cells = [Cell(record.settings, *state_of(results.folders[record.run_id], record)) for record in records]
    return cells + [Cell(settings, "missing") for settings in missing]


def state_of(folder: RunFolder, record: Record) -> tuple[str, str]:
    if record.metrics and record.status == "done":
        return "done", f"test accuracy {record.metrics.test_accuracy:.2%}"
    if record.status == "running":
        return ("running" if folder.is_training() else "interrupted", f"step {record.step:,} of {record.total_steps:,}")
    return record.status, record.error or ""
