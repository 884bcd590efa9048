"""All that a results folder holds."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from capsbench.records.bench import Bench, read_benches
from capsbench.records.folders import RunFolder, read_runs
from capsbench.records.identity import RunIndex
from capsbench.records.plans import Plan, merged, read_plans
from capsbench.records.schema import Record

if TYPE_CHECKING:
    import numpy as np


@dataclass
class Results:
    records: list[Record]
    problems: list[str] = field(default_factory=list)  # files that were left out, and why
    plans: list[Plan] = field(default_factory=list)
    benches: list[Bench] = field(default_factory=list)
    folders: dict[str, RunFolder] = field(default_factory=dict)

    @cached_property
    def index(self) -> RunIndex:
        return RunIndex(self.records)

    @cached_property
    def studies(self) -> list[Plan]:
        """Each holds its runs' ids."""
        return [plan.with_ids(self.index) for plan in merged(self.plans).values()]

    def runs_of(self, plan: Plan) -> list[Record]:
        """Those that have begun, with its trials."""
        return list(filter(None, map(self.index.get, sorted(plan.ids))))

    def name_studies(self) -> None:
        """Gives each record the studies that planned it."""
        for plan in (plan for plan in self.studies if plan.name):
            for record in self.runs_of(plan):
                record.studies = list(dict.fromkeys([*record.studies, str(plan.name)]))

    def plus(self, other: "Results") -> "Results":
        """A run that both hold counts once: the finished one, or else this one's."""
        ended = {record.run_id for record in other.records if record.is_final}
        own = {record.run_id: record for record in self.records if record.is_final or record.run_id not in ended}
        return Results(
            [*own.values(), *(record for record in other.records if record.run_id not in own)],
            self.problems + other.problems,
            self.plans + other.plans,
            self.benches + [bench for bench in other.benches if bench not in self.benches],
            other.folders | {run_id: folder for run_id, folder in self.folders.items() if run_id in own},
        )

    def predictions(self, record: Record) -> "dict[str, np.ndarray] | None":
        """None where only the record was kept."""
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        with suppress(KeyError, OSError, SafetensorError):
            return load_file(self.folders[record.run_id].predictions)
        return None


def read_results(results_dir: Path) -> Results:
    runs, run_problems = read_runs(results_dir)
    plans, plan_problems = read_plans(results_dir)
    benches, bench_problems = read_benches(results_dir)
    folders = {record.run_id: folder for folder, record in runs.items()}
    return Results(list(runs.values()), run_problems + plan_problems + bench_problems, plans, benches, folders)
