"""What each `matrix` command set out to do: its study's statement, and a row for each router under each setting."""

import json
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from capsbench.errors import unknown
from capsbench.files import make_writable_folder, write_atomically
from capsbench.records.folders import read_documents, read_runs
from capsbench.records.identity import RunIndex
from capsbench.records.schema import Document, Record
from capsbench.records.tuning import Alternative, Search, Trial, search
from capsbench.settings.definition import Option, Settings, digest
from capsbench.settings.presets import departures
from capsbench.settings.study import Study
from capsbench.training.progress import Stored

ABSENT = "absent:"  # starts the data hash of a row whose data set could not be had
ADDED_LATER: dict[str, Any] = {"repeated": True, "rows": {"__all__": {"trial_ids", "run_ids"}}}


class Row(Stored):
    settings: Settings
    router_options: dict[str, Option]
    seeds: list[int]
    tuned_on: Settings | None = None  # the search on these settings chooses for the row
    trials: int = 0  # of that search; 0 for as many as its rate needs
    alternatives: list[Alternative] = []  # that it tries beside rates
    is_published: bool = False  # its runs ship with capsbench, and are not trained again
    declared: datetime | None = Field(None, exclude=True)  # its plan's date, once plans are merged
    trial_ids: list[str] = []  # of its search's runs so far
    run_ids: dict[int, str] = {}  # by seed, once nothing is left to choose

    @classmethod
    def of(cls, record: Record) -> "Row":
        """For a run by itself."""
        ids = {record.settings.seed: record.run_id}
        return cls(settings=record.settings, router_options=record.router_options, seeds=[*ids], run_ids=ids)

    def with_ids(self, index: RunIndex) -> "Row":
        """Those that it holds stand if their runs are there. So no later change to the search can lose them."""
        if self.run_ids and all(map(index.get, self.run_ids.values())):
            return self
        found = self.search(index)
        runs = [] if found and not found.chosen else self.runs(found.chosen if found else None)
        trial_ids = [index.adopt(run).run_id for run in found.runs()] if found else []
        return self.model_copy(
            update={"trial_ids": trial_ids, "run_ids": {r.seed: index.adopt(r).run_id for r in runs}}
        )

    def search(self, index: RunIndex) -> Search | None:
        if self.tuned_on is None:
            return None
        if (key := (self.tuned_on.model_dump_json(), self.trials, repr(self.alternatives))) not in index.searches:
            index.searches[key] = search(self.tuned_on, index, self.trials, self.alternatives)
        return index.searches[key]

    def runs(self, chosen: Trial | None = None) -> list[Settings]:
        settings = chosen.applied(self.settings) if chosen else self.settings
        return [settings.model_copy(update={"seed": seed}) for seed in self.seeds]


class Plan(Document):
    study: Study | None = None
    declared: datetime = datetime.min.replace(tzinfo=UTC)
    repeated: datetime | None = None  # when the same was last declared
    rows: list[Row]

    @property
    def name(self) -> str | None:
        return self.study.name if self.study else None

    @property
    def statement(self) -> Study:
        """As it bears on these rows."""
        assert self.study
        return self.study.on(row.settings.dataset for row in self.rows)

    @property
    def ids(self) -> set[str]:
        """Of its runs and its trials."""
        return {run_id for row in self.rows for run_id in (*row.trial_ids, *row.run_ids.values())}

    def with_ids(self, index: RunIndex) -> "Plan":
        return self.model_copy(update={"rows": [row.with_ids(index) for row in self.rows]})

    @property
    def has_comparisons(self) -> bool:
        """Without any, its runs are only exploratory."""
        return bool(self.study and self.study.comparisons)

    @property
    def design(self) -> str:
        """Plans of one design are one study. They differ only in data sets and seeds, or in the question's words."""
        arms = {
            repr((s.method, s.preset, s.protocol_version, departures(s), sorted(s.options.items()), tuning))
            for s, tuning in ((row.settings, row.tuned_on and row.trials) for row in self.rows)
        }
        return digest([self.name, self.study and self.study.model_dump(exclude={"question"}), sorted(arms)])

    def as_json(self, as_declared: bool = False) -> str:
        stored = self.model_dump(mode="json", exclude_defaults=True, exclude=ADDED_LATER if as_declared else None)
        return json.dumps({"format_version": self.format_version} | stored)


class PlannedRuns(NamedTuple):
    """What there is to train, each run once. Seeds go outermost, so that a study cut short is still a whole table."""

    tuning: list[Settings]  # of its searches so far
    seeds: list[Settings]  # those that need no tuning, or have had it
    waiting: list[Settings]  # for their search
    abandoned: list[Settings]  # since no trial of their search learned


def planned_runs(rows: Iterable[Row], index: RunIndex) -> PlannedRuns:
    planned = PlannedRuns([], [], [], [])
    for row in (row for row in rows if not row.is_published):
        if not (found := row.search(index)):
            planned.seeds.extend(row.runs())
            continue
        planned.tuning.extend(found.runs())
        for run in row.runs(found.chosen):
            is_abandoned = found.has_failed and not index.find(run)
            (planned.abandoned if is_abandoned else planned.seeds if found.chosen else planned.waiting).append(run)
    distinct = ({index.identity(run): index.adopt(run) for run in runs}.values() for runs in planned)
    return PlannedRuns(*(sorted(runs, key=lambda run: run.seed) for runs in distinct))


def merged(plans: Sequence[Plan]) -> dict[str, Plan]:
    """One plan for each design, oldest first. A later study that took an earlier one's name gets a number."""
    had = {row.settings.dataset for plan in plans for row in plan.rows if not row.settings.data_hash.startswith(ABSENT)}
    designed = [(plan.design, plan) for plan in plans]
    latest = dict(sorted(designed, key=lambda own: own[1].repeated or own[1].declared))
    studies: dict[str, Plan] = {}
    for design, plan in sorted(designed, key=lambda own: own[1].declared):
        whole = studies.setdefault(design, plan.model_copy(update={"rows": []}))
        whole.study = latest[design].study
        rows = (row for row in plan.rows if row.settings.data_hash not in {ABSENT + name for name in had})
        whole.rows += [row.model_copy(update={"declared": plan.declared}) for row in rows]
    given, taken = {plan.name for plan in studies.values()}, set[str]()
    for plan in studies.values():
        if plan.study and plan.has_comparisons:
            numbered = (own for number in count(2) if (own := f"{plan.name} {number}") not in given)
            taken.add(name := next(own for own in chain([plan.study.name], numbered) if own not in taken))
            plan.study = plan.study.model_copy(update={"name": name})
    return studies


def save_plan(plan: Plan, results_dir: Path) -> None:
    """With the ids that the folder's runs give it so far. The first declaration's date stands."""
    stated = plan.model_dump(mode="json", exclude_defaults=True, exclude=ADDED_LATER | {"declared": True})
    path = results_dir / "plans" / f"{digest(stated)[:12]}.json"
    for first in read_documents(Plan, [path])[0]:
        last = max(plan.repeated or plan.declared, first.repeated or first.declared)
        plan = first.model_copy(update={"repeated": last if last > first.declared else None})
    make_writable_folder(path.parent)
    write_atomically(path, plan.with_ids(RunIndex(read_runs(results_dir)[0].values())).as_json().encode() + b"\n")


def withdraw_plans(name: str, results_dir: Path) -> None:
    """Sets aside the declarations of the study that the report calls so. Its runs stay."""
    stored = {path: own for path in results_dir.glob("plans/*.json") for own in read_documents(Plan, [path])[0]}
    names = {design: plan.name for design, plan in merged(list(stored.values())).items()}
    if not (own := [path for path, plan in stored.items() if names[plan.design] == name]):
        raise unknown("study", name, filter(None, set(names.values())))
    make_writable_folder(aside := results_dir / "plans/withdrawn")
    for path in own:
        path.replace(aside / path.name)


def read_plans(results_dir: Path) -> tuple[list[Plan], list[str]]:
    return read_documents(Plan, results_dir.glob("plans/*.json"))
