"""The state of each run in a results folder, and of each planned cell. Free of torch."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from capsbench.records.folders import RunFolder
from capsbench.records.plans import without_runs
from capsbench.records.schema import Record
from capsbench.settings.schema import Settings

STATES = ("done", "running", "interrupted", "failed", "diverged", "missing")


class Cell(NamedTuple):
    settings: Settings
    state: str
    detail: str = ""


def survey(runs: Mapping[RunFolder, Record], planned: Iterable[Settings]) -> list[Cell]:
    cells = [Cell(record.settings, *state_of(folder, record)) for folder, record in runs.items()]
    missing = without_runs(planned, [cell.settings for cell in cells])
    return cells + [Cell(settings, "missing") for settings in missing]


def state_of(folder: RunFolder, record: Record) -> tuple[str, str]:
    if record.metrics and record.status == "done":
        return "done", f"test accuracy {record.metrics.test_accuracy:.2%}"
    if record.status == "running":
        return ("running" if folder.is_training() else "interrupted", f"step {record.step:,} of {record.total_steps:,}")
    return record.status, record.error or ""
