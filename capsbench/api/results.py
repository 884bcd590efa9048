"""Reading results: as DataFrames, or as the report. Free of torch."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from capsbench.api.view import View, reference_to
from capsbench.console import say
from capsbench.errors import UserError, without_secrets
from capsbench.records.folders import DEFAULT_RESULTS_DIR, NO_RUNS, PUBLISHED_DIR
from capsbench.records.plans import planned_runs
from capsbench.records.results import Results, read_results
from capsbench.records.schema import Metrics, ProbeResult, Record
from capsbench.settings.definition import CHOICES, EXTENSIBLE
from capsbench.settings.presets import departures, option_departures
from capsbench.settings.wording import assignments, qualified
from capsbench.tracking.reading import read_mlflow

if TYPE_CHECKING:
    from pandas import DataFrame

    from capsbench.report.build import Report

Folders = str | Path | Sequence[str | Path] | None
RUN_COLUMNS = ["run_id", "router", "dataset", "seed", "status", *Metrics.model_fields]


def load_results(
    results_dir: Folders = None, *, tuning: bool = False, published: bool = False, from_mlflow: str | None = None
) -> "DataFrame":
    """A row for each run: its id, metrics and settings. Accuracies are fractions.

    The runs that only chose a learning rate are left out, unless `tuning`.
    """
    records = gather_results(results_dir, published, from_mlflow).index.records
    return runs_frame([record for record in records if tuning or not record.settings.is_tuning])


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
    from capsbench.verdicts.statistics import EQUIVALENT, UNDECIDED

    results = gather_results(results_dir, published, from_mlflow)
    view = View(reference_to(baseline), select, names or {}, [study] if study else [])
    rows: dict[object, dict[str, Any]] = {}
    for judged in view.judge(results):
        groups = [g for g in probe_groups(judged.arms) if probe in (g.name, re.split("[@ ]", g.name)[0])]
        for pair in [c for group in groups for c in compare_under(group, judged)] if probe else judged.comparisons:
            arm, control, differences, verdict, *_ = pair
            is_level = pair.word in (EQUIVALENT, UNDECIDED)
            is_itself = arm.router == control.router
            row = {
                "protocol": arm.protocol,
                "dataset": arm.dataset,
                "router": arm.label if is_itself else arm.router,
                "baseline": control.label if is_itself else control.router,
                "difference": fmean(differences) if differences else None,
                "interval": verdict and verdict.interval,
                "p": verdict and verdict.p,
                "n": len(differences),
                "verdict": f"no detectable difference: {pair.wording}" if is_level else pair.wording,
            } | ({"probe": pair.probe, "strength": pair.strength} if probe else {})
            row |= {
                "study": judged.name,
                "planned": judged.status == "planned",
                "margin": judged.statement.margin_on(arm.settings.dataset) / 100,
            }
            row |= {"word": pair.word, "seeds_to_decide": verdict and verdict.seeds_to_decide}
            # Studies may share a comparison, and the first one's verdict stands.
            rows.setdefault((arm.key, control.key, pair.probe, pair.strength, *sorted(arm.runs), row["margin"]), row)
    if not rows:
        under = f" under the probe {probe!r}" if probe else ""
        routers = f"{view.baseline} and another router" if view.baseline else "two routers"
        raise UserError(f"There is nothing to compare{under}: that takes {routers} on one data set.")
    return DataFrame(rows.values())


def make_report(results: Results, view: View | None = None) -> "Report":
    from capsbench.report.build import build_report

    view = view or View()
    return build_report(results, view.judge(results), view.filter(results), view.labels(results))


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
    rows = [row for plan in results.plans for row in plan.rows if row.is_published]
    if not rows:
        return results
    index = read_results(PUBLISHED_DIR).index
    planned = planned_runs(rows, index, with_published=True)
    return results.plus(Results(list(filter(None, map(index.find, planned.tuning + planned.seeds)))))


def read_folder(results_dir: Path) -> Results:
    return _name_problems(read_results(results_dir))


def runs_frame(records: Iterable[Record]) -> "DataFrame":
    from pandas import DataFrame

    rows = []
    for record in sorted(records, key=lambda r: (r.settings.dataset, r.settings.method, r.settings.seed, r.run_id)):
        settings = record.settings
        row = record.router_options | settings.model_dump(include=set(CHOICES))
        row |= {kind: settings.extension(kind).label for kind in EXTENSIBLE} | _names(record)
        row |= {"status": record.status, "tuning": settings.is_tuning} | dict(record.metrics or {})
        if (assigned := record.evidence and record.evidence.assignment) and assigned.by_pass:
            row |= {assigned.name: assigned.by_pass[-1], f"{assigned.name}_by_pass": assigned.by_pass}
        row |= {"hardware": record.environment and record.environment.hardware.label}
        rows.append(row | {f"router/{name}": curve[-1][1] for name, curve in record.router_curves.items() if curve})
    return DataFrame(rows, columns=list(dict.fromkeys([*RUN_COLUMNS, *(name for row in rows for name in row)])))


def probes_frame(results: Iterable[tuple[Record, ProbeResult]]) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(
        _names(record) | {"probe": result.probe, "strength": point.strength, "accuracy": None} | point.measures
        for record, result in results
        for point in result.points
    )


def _names(record: Record) -> dict[str, Any]:
    settings = record.settings
    names = {"run_id": record.run_id, "router": settings.method, "dataset": settings.dataset, "seed": settings.seed}
    options = assignments(option_departures(settings, record.router_options))
    return names | {"options": options, "protocol": qualified(settings.preset, departures(settings))}


def _name_problems(results: Results) -> Results:
    for problem in results.problems:
        say(f"Left out: {problem}")
    return results
