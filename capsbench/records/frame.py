"""Records as one tidy table, with a row for each run. Verdicts, tables and `load_results` all read these rows."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from capsbench.probes.results import Evidence
from capsbench.records.schema import Metrics, ProbeResult, Record
from capsbench.settings.definition import CHOICES, EXTENSIBLE
from capsbench.settings.presets import departures, option_departures
from capsbench.settings.wording import assignments, qualified

if TYPE_CHECKING:
    from pandas import DataFrame

FIRST_COLUMNS = ["run_id", "router", "dataset", "seed", "status", *Metrics.model_fields]
EVIDENCE = [name for name in Evidence.model_fields if name not in ("layers", "assignment", "rotation_accuracy")]


def runs_frame(records: Iterable[Record]) -> "DataFrame":
    from pandas import DataFrame  # slow to import, and the terminal's report does without it

    ordered = sorted(records, key=lambda r: (r.settings.dataset, r.settings.method, r.settings.seed, r.run_id))
    rows = [_settings(record) | _names(record) | measures(record) | _course(record) for record in ordered]
    return DataFrame(rows, columns=list(dict.fromkeys([*FIRST_COLUMNS, *(name for row in rows for name in row)])))


def probes_frame(results: Iterable[tuple[Record, ProbeResult]]) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(
        _names(record) | {"probe": result.probe, "strength": point.strength, "accuracy": None} | point.measures
        for record, result in results
        for point in result.points
    )


def measures(record: Record) -> dict[str, Any]:
    """The columns of its row that say how it went."""
    row = {"status": record.status, "learned": record.has_learned} | dict(record.metrics or {})
    row["classifier_parameters"] = record.classifier_parameters
    if data := record.data:
        row |= {"uneven": data.is_uneven, "independent_test_images": data.independent_test_images}
    if environment := record.environment:
        row |= {"hardware": environment.hardware.label, "machine": record.machine}
        row["alone"] = not environment.hardware.shared
    if record.matched:
        row["matched_accuracy"] = record.matched.affine_accuracy
    if evidence := record.evidence:
        row |= {f"evidence/{name}": getattr(evidence, name) for name in EVIDENCE}
        if (assigned := evidence.assignment) and assigned.by_pass:
            row |= {assigned.name: assigned.by_pass[-1], f"{assigned.name}_by_pass": assigned.by_pass}
    return row | {f"router/{name}": curve[-1][1] for name, curve in record.router_curves.items() if curve}


def _course(record: Record) -> dict[str, Any]:
    epochs = [epoch for epoch in record.history if epoch.validation_accuracy is not None]
    row = {name: getattr(record, name) for name in ("studies", "started", "finished", "train_seconds", "loss_curve")}
    row["validation_curve"] = [(epoch.step, epoch.validation_accuracy) for epoch in epochs]
    return row | {"study": next(iter(record.studies), None)}


def _settings(record: Record) -> dict[str, Any]:
    settings = record.settings
    labels = {kind: settings.extension(kind).label for kind in EXTENSIBLE}
    return record.router_options | settings.model_dump(include=set(CHOICES)) | labels | {"tuning": settings.is_tuning}


def _names(record: Record) -> dict[str, Any]:
    settings = record.settings
    names = {"run_id": record.run_id, "router": settings.method, "dataset": settings.dataset, "seed": settings.seed}
    options = assignments(option_departures(settings, record.router_options))
    return names | {"options": options, "protocol": qualified(settings.preset, departures(settings))}
