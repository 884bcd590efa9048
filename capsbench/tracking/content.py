"""A record as MLflow's params, tags and metrics, and back."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from capsbench.records.schema import Record, parse
from capsbench.settings.schema import digest

RUN_ID, STARTED, DIGEST, RECORD = (f"capsbench.{name}" for name in ("run_id", "started", "digest", "record"))
TAG_LENGTH = 5000  # the least that any MLflow store allows


def params(record: Record) -> dict[str, str]:
    settings = record.settings.model_dump(exclude={"options", "router_source", "router_path", "data_path"})
    values = record.router_options | settings | {"router": record.settings.method}
    return {name: str(value) for name, value in values.items()}


def tags(record: Record) -> dict[str, str]:
    values = {"status": record.status, "error": record.error, "weights_sha256": record.weights_sha256}
    if record.environment:
        values |= {"hardware": record.environment.hardware.label} | {
            f"code.{name}": value for name, value in record.environment.code.items()
        }
    if record.status != "running":  # all that the tables need, so that a report takes no download for each run
        text = record.model_dump_json(exclude={"history", "loss_curve"})
        starts = range(0, len(text), TAG_LENGTH)
        values |= {f"{RECORD}.{part}": text[start : start + TAG_LENGTH] for part, start in enumerate(starts)}
        values[RECORD] = str(len(starts))
    return {name: value[:TAG_LENGTH] for name, value in values.items() if value}


def record_in(tags: Mapping[str, str], origin: str) -> Record:
    return parse(Record, "".join(tags.get(f"{RECORD}.{part}", "") for part in range(int(tags[RECORD]))), origin)


def record_digest(record: Record) -> str:
    return digest(record.model_dump_json())


def metrics(record: Record) -> Iterator[tuple[str, float, int]]:
    """Name, value and step."""
    for step, loss in record.loss_curve:
        yield "loss", loss, step
    for epoch in record.history:
        for name, value in epoch.model_dump(exclude={"step"}, exclude_none=True).items():
            yield name, value, epoch.step
    if record.metrics:
        for name, value in record.metrics.model_dump(exclude={"validation_accuracy"}, exclude_none=True).items():
            yield name, value, record.step
    if record.matched and record.matched.affine_accuracy is not None:
        yield "matched_affine_accuracy", record.matched.affine_accuracy, record.step
    evidence = record.evidence.model_dump(exclude_none=True) if record.evidence else {}
    for name, value in evidence.items():
        yield from ((f"evidence/{name}", point, step) for step, point in _points(value, record.step))


def _points(value: Any, last_step: int) -> Iterable[tuple[int, float]]:
    if isinstance(value, list):  # by routing pass
        return enumerate(value, 1)
    if isinstance(value, dict):  # by angle
        return value.items()
    return [(last_step, value)]
