"""The state of each run in a results folder, and of each that is planned."""

from collections.abc import Sequence
from typing import NamedTuple

from capsbench.records.folders import RunFolder
from capsbench.records.plans import ABSENT, Row, planned_runs
from capsbench.records.results import Results
from capsbench.records.schema import Record
from capsbench.settings.definition import Settings

STATES = ("done", "running", "interrupted", "failed", "diverged", "missing")
AWAITS_TUNING = "awaits tuning"
TUNING_FAILED = "Its tuning failed: every trial diverged or predicted one class."


class RunState(NamedTuple):
    settings: Settings
    state: str
    detail: str = ""


def survey(results: Results, rows: Sequence[Row] | None = None) -> list[RunState]:
    """The runs of these rows; or else all that were run or planned."""
    index = results.index
    planned = planned_runs([row for plan in results.studies for row in plan.rows] if rows is None else rows, index)
    named = planned.tuning + planned.seeds
    records = results.records if rows is None else filter(None, map(index.find, named))
    states = [RunState(record.settings, *state_of(results.folders[record.run_id], record)) for record in records]
    had = {ABSENT + record.settings.dataset for record in results.records if rows is None}  # it was had later
    states += [RunState(run, "missing") for run in named if not index.find(run) and run.data_hash not in had]
    states += [RunState(run, "failed", TUNING_FAILED) for run in planned.abandoned]
    return states + [RunState(run, "missing", AWAITS_TUNING) for run in planned.waiting if run.data_hash not in had]


def state_of(folder: RunFolder, record: Record) -> tuple[str, str]:
    if record.settings.is_tuning and record.metrics and (accuracy := record.metrics.validation_accuracy) is not None:
        return "done", f"validation accuracy {accuracy:.2%}"
    if record.metrics and record.status == "done":
        return "done", f"test accuracy {record.metrics.test_accuracy:.2%}"
    if record.status == "running":
        return ("running" if folder.is_training() else "interrupted", f"step {record.step:,} of {record.total_steps:,}")
    return record.status, record.error or ""
