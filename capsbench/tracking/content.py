"""A record as MLflow's params, tags and metrics, and back."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from capsbench.records.archive import without_paths
from capsbench.records.plans import Plan
from capsbench.records.schema import ProbeResult, Record, parse
from capsbench.settings.definition import EXTENSIBLE, digest
from capsbench.settings.presets import departures, option_departures
from capsbench.settings.wording import qualified

RUN_ID, STARTED, DIGEST, FOLDER = "capsbench.run_id", "capsbench.started", "capsbench.digest", "capsbench.folder"
RECORD, PROBES, PLAN = "capsbench.record", "capsbench.probes", "capsbench.plan"
TAG_LENGTH = 5000  # the least that any MLflow store allows
NAME_LENGTH = 250
SEED, TUNING = "seed", "tuning"
LAYOUT = 3  # of what is logged. A run that was mirrored in an earlier one is brought up to date.


def params(record: Record) -> dict[str, str]:
    settings = record.settings.model_dump(
        exclude={"options", "router_source", "router_fingerprint", "router_path", "data_path", "sources", "paths"}
    )
    labels = {kind: record.settings.extension(kind).label for kind in EXTENSIBLE if kind != "dataset"}
    values = record.router_options | settings | labels | {"router": record.settings.method}
    return {name: str(v).removesuffix(".0") if isinstance(v, float) else str(v) for name, v in values.items()}


def study_tag(study: str) -> str:
    """A name that loses characters gains a hash, or `lr<0.01` and `lr>0.01` would be one."""
    plain = _plain(study).replace("/", "-")
    return f"study.{plain}" if plain == study else f"study.{plain}-{digest(study)[:6]}"


def study_tags(record: Record) -> dict[str, str]:
    """A tag has one value, so `study` names only the first, and each study has a tag of its own."""
    role = TUNING if record.settings.is_tuning else SEED
    return dict(zip(["study"], record.studies, strict=False)) | {study_tag(study): role for study in record.studies}


def tags(record: Record, for_server: bool = False) -> dict[str, str]:
    values = {"status": record.status, "error": record.error, "weights_sha256": record.weights_sha256}
    values |= study_tags(record) | {"warnings": " ".join(record.warnings.values())}
    if record.environment:
        values["device"] = "shared" if record.environment.hardware.shared else "alone"
        values |= {"hardware": record.environment.hardware.label} | {
            f"code.{name}": value for name, value in record.environment.code.items()
        }
    if record.status != "running":  # all that the tables need, so that a report takes no download for each run
        text = record.model_dump_json(exclude={"history", "loss_curve"})
        values |= _in_parts(RECORD, without_paths(text) if for_server else text)
        values |= _in_parts(PROBES, _probe_lines(record)) if record.probes else {}
    return {name: value[:TAG_LENGTH] for name, value in values.items() if value}


def record_in(tags: Mapping[str, str], origin: str) -> Record:
    record = parse(Record, _joined(RECORD, tags), origin)
    record.probes = [parse(ProbeResult, line, origin) for line in _joined(PROBES, tags).split("\n") if line]
    return record


def plan_tags(plan: Plan, for_server: bool = False) -> dict[str, str]:
    """For the experiment, so that a report from MLflow has the same studies as one from the folder."""
    name = f"{PLAN}-{digest(text := plan.as_json(as_declared=True))[:12]}"
    return _in_parts(name, without_paths(text) if for_server else text)


def plans_in(tags: Mapping[str, str], origin: str) -> list[Plan]:
    return [parse(Plan, _joined(name, tags), origin) for name in sorted(tags) if re.fullmatch(rf"{PLAN}-\w+", name)]


def record_digest(record: Record, has_picture: bool, is_stopped: bool) -> str:
    return digest([record.model_dump_json(), _probe_lines(record), has_picture, is_stopped, LAYOUT])


def run_name(record: Record) -> str:
    """The seed comes early, since the UI cuts a name short."""
    settings = record.settings
    arm = qualified(settings.method, option_departures(settings, record.router_options))
    which = f"tuning at {settings.lr:g}" if settings.is_tuning else f"seed {settings.seed}"
    return f"{arm}, {which}, {settings.dataset}, {qualified(settings.preset, departures(settings))}"[:NAME_LENGTH]


def metrics(record: Record) -> Iterator[tuple[str, float, int]]:
    """Name, value and step."""
    for step, loss in record.loss_curve:
        yield "loss", loss, step
    for name, curve in record.router_curves.items():
        yield from ((f"router/{name}", value, step) for step, value in curve)
    for epoch in record.history:
        for name, value in epoch.model_dump(exclude={"step"}, exclude_none=True).items():
            yield name, value, epoch.step
    if record.metrics:
        for name, value in record.metrics.model_dump(exclude={"validation_accuracy"}, exclude_none=True).items():
            yield name, value, record.step
    if record.matched and record.matched.affine_accuracy is not None:
        yield "matched_affine_accuracy", record.matched.affine_accuracy, record.step
    evidence = record.evidence.model_dump(exclude_none=True) if record.evidence else {}
    if len(layers := evidence.pop("layers", [])) > 1:
        evidence |= {f"layer {n}/{name}": value for n, own in enumerate(layers, 1) for name, value in own.items()}
    if assigned := record.evidence and record.evidence.assignment:
        evidence |= {f"{assigned.name}/{name}": value for name, value in evidence.pop("assignment").items()}
    for name, value in evidence.items():
        yield from ((f"evidence/{name}", point, step) for step, point in _points(value, record.step))
    yield from (found for result in record.probes for found in _probe_metrics(result))


def _probe_metrics(result: ProbeResult) -> Iterator[tuple[str, float, int]]:
    """Curves whose step is the strength, in thousandths if that is a fraction; and to sort by, each accuracy alone."""
    scale = 1 if all(float(point.strength).is_integer() for point in result.points) else 1000
    chart = f"probe/{result.probe} on {result.images} images"
    unit = result.unit or "strength"
    for point in result.points:
        for name, value in point.measures.items():
            if isinstance(value, list):
                key = _plain(f"{chart}/{name} at {unit} {point.strength:g} by pass")
                yield from ((key, own, number) for number, own in enumerate(value, 1))
            elif value is not None:
                key = _plain(f"{chart}/{name} by {unit}{' in thousandths' if scale > 1 else ''}")
                yield key, value, round(scale * point.strength)
                if name == "accuracy":
                    yield _plain(f"{chart}/accuracy at {unit} {point.strength:g}"), value, 0


def _plain(name: str) -> str:
    return re.sub(r"[^\w./ -]|\.(?=\.)", "-", name)


def _probe_lines(record: Record) -> str:
    return "\n".join(result.model_dump_json() for result in record.probes)


def _in_parts(name: str, text: str) -> dict[str, str]:
    starts = range(0, len(text), TAG_LENGTH)
    return {f"{name}.{n}": text[start : start + TAG_LENGTH] for n, start in enumerate(starts)} | {
        name: str(len(starts))
    }


def _joined(name: str, tags: Mapping[str, str]) -> str:
    return "".join(tags.get(f"{name}.{part}", "") for part in range(int(tags.get(name, 0))))


def _points(value: Any, last_step: int) -> Iterable[tuple[int, float]]:
    if isinstance(value, list):  # by routing pass
        return enumerate(value, 1)
    if isinstance(value, dict):  # by angle
        return value.items()
    return [(last_step, value)]
