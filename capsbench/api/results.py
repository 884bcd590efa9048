"""Reading results: as DataFrames, or as the report. Free of torch."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capsbench.api.view import View, reference_to
from capsbench.console import say
from capsbench.errors import UserError, without_secrets
from capsbench.records.folders import DEFAULT_RESULTS_DIR, NO_RUNS, PUBLISHED_DIR
from capsbench.records.frame import runs_frame
from capsbench.records.plans import Plan
from capsbench.records.results import Results, read_results
from capsbench.tracking.reading import read_mlflow

if TYPE_CHECKING:
    from pandas import DataFrame

    from capsbench.report.build import Report

Folders = str | Path | Sequence[str | Path] | None


def load_results(
    results_dir: Folders = None, *, tuning: bool = False, published: bool = False, from_mlflow: str | None = None
) -> "DataFrame":
    """A row for each run: its id, studies, metrics, settings, times and curves. Accuracies are fractions.

    The runs that only chose a learning rate are left out, unless `tuning`.
    """
    (results := gather_results(results_dir, published, from_mlflow)).name_studies()
    return runs_frame([record for record in results.index.records if tuning or not record.settings.is_tuning])


def compare(
    results_dir: Folders = None,
    baseline: str | Path | type | None = None,
    *,
    study: str | None = None,
    probe: str | None = None,
    select: str | None = None,
    names: Mapping[str, str] | None = None,
    published: bool = False,
    from_mlflow: str | None = None,
) -> "DataFrame":
    """A row for each verdict of each study, or of one: on test accuracy, or on accuracy under a `probe`.

    `baseline` replaces each study's own; `planned` is then false, as it is for runs that no study planned.
    `difference`, its 95% `interval` and `margin` are fractions. `p` has Holm's correction, and `n` counts the seeds.
    """
    from pandas import DataFrame

    from capsbench.verdicts.probes import compare_under, probe_groups

    results = gather_results(results_dir, published, from_mlflow)
    view = View(reference_to(baseline), select, names or {}, [study] if study else [])
    rows: dict[object, dict[str, Any]] = {}
    for judged in view.judge(results):
        groups = [g for g in probe_groups(judged.arms) if probe in (g.name, re.split("[@ ]", g.name)[0])]
        for pair in [c for group in groups for c in compare_under(group, judged)] if probe else judged.comparisons:
            row = judged.row(pair)
            # Studies may share a comparison, and the first one's verdict stands.
            same = pair.arm.key, pair.control.key, pair.probe, pair.strength, *sorted(pair.arm.runs), row["margin"]
            rows.setdefault(same, row)
    if not rows:
        under = f" under the probe {probe!r}" if probe else ""
        routers = f"{view.baseline} and another router" if view.baseline else "two routers"
        raise UserError(f"There is nothing to compare{under}: that takes {routers} on one data set.")
    return DataFrame(rows.values())


def make_report(results: Results, view: View | None = None, in_brief: bool = False) -> "Report":
    from capsbench.report.build import build_report

    view = view or View()
    return build_report(results, view.judge(results), view.filter(results), view.labels(results), in_brief)


def gather_results(results_dir: Folders, published: bool = False, from_mlflow: str | None = None) -> Results:
    given = [results_dir] if isinstance(results_dir, str | Path) else results_dir or []
    folders = [Path(folder).expanduser() for folder in given] or ([] if from_mlflow else [DEFAULT_RESULTS_DIR])
    sources = [read_results(folder) for folder in ([*folders, PUBLISHED_DIR] if published else folders)]
    for folder, source in zip(given, sources, strict=False):
        if len(sources) > 1 and not source.records and not source.benches:
            say(f"There are no runs in {folder}.")
    results = reduce(Results.plus, [read_mlflow(from_mlflow), *sources] if from_mlflow else sources)
    _name_problems(results)
    if not results.records and not results.benches:
        raise UserError(NO_RUNS.format(without_secrets(from_mlflow or "") or " or ".join(map(str, folders))))
    return _with_published_rivals(results)


def _with_published_rivals(results: Results) -> Results:
    """An entry is compared with runs that ship with capsbench."""
    if not (rows := [row for plan in results.plans for row in plan.rows if row.is_published]):
        return results
    published = read_results(PUBLISHED_DIR)
    return results.plus(Results(published.runs_of(Plan(rows=rows).with_ids(published.index))))


def read_folder(results_dir: Path) -> Results:
    return _name_problems(read_results(results_dir))


def _name_problems(results: Results) -> Results:
    for problem in results.problems:
        say(f"Left out: {problem}")
    return results
