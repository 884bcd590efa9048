"""Timing contenders in turn, round after round, so that drift in the machine falls on all alike."""

import gc
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import median

import torch

from capsbench.bench.contender import Contender
from capsbench.bench.startup import first_step_seconds
from capsbench.console import progress_bar
from capsbench.errors import UserError
from capsbench.model.networks import Task, router_shape
from capsbench.records.bench import Bench, Measurement, Size, Timing
from capsbench.runs.environment import environment
from capsbench.runs.resolve import resolve
from capsbench.settings.choices import Choices
from capsbench.settings.schema import Settings
from capsbench.settings.wording import qualified
from capsbench.training.device import configure, has_bf16, matmul_rate, seconds_for
from capsbench.training.memory import explaining_memory

SAMPLE_SECONDS = 0.1  # quick work is repeated until a sample is this long

Entrant = tuple[Choices, Settings, Measurement]


def run_bench(
    routers: Sequence[Choices],
    paths: Sequence[str],
    sizes: Sequence[Size],
    device: torch.device,
    rounds: int,
    startup: bool,
    command: str,
) -> Bench:
    started = datetime.now(UTC)
    heats = [[_entrant(router, path, size, device) for router in routers for path in paths] for size in sizes]
    configure(device)
    rates = matmul_rate(device), _copy_rate(device)
    with progress_bar() as bar:
        for heat in bar.track(heats, description="Sizes"):
            contenders = [_prepare(settings, measurement, device) for _, settings, measurement in heat]
            _race([contender for contender in contenders if contender], rounds, rates, device)
            del contenders
            gc.collect()
        for choices, _, measurement in bar.track(heats[0] if startup else [], description="Start-up"):
            if not measurement.error:
                measurement.first_step_seconds = first_step_seconds(choices, measurement, device)
    return Bench(
        started=started,
        command=command,
        preset=routers[0]["preset"],
        rounds=rounds,
        environment=environment(device),
        matmul_flops_per_second=rates[0],
        copy_bytes_per_second=rates[1],
        measurements=[measurement for heat in heats for _, _, measurement in heat],
    )


def _entrant(router: Choices, path: str, size: Size, device: torch.device) -> Entrant:
    choices = router | {"batch_size": size.batch, "path": "plain" if path == "plain" else "tuned"}
    settings = resolve(choices, has_bf16(device))
    children = router_shape(settings, _task(size)).children
    name = qualified(settings.method, settings.options)
    return choices, settings, Measurement(size=size, router=name, path=path, children=children)


def _task(size: Size) -> Task:
    return Task((1, size.image_size, size.image_size), size.classes)


def _prepare(settings: Settings, measurement: Measurement, device: torch.device) -> Contender | None:
    try:
        with explaining_memory(settings, _task(measurement.size), settings.batch_size, device):
            return Contender(settings, measurement, device)
    except UserError as error:
        measurement.error = str(error)
        return None


def _race(contenders: Sequence[Contender], rounds: int, rates: tuple[float, float], device: torch.device) -> None:
    for name in ("step", "inference", "router"):
        works = [contender.work[name] for contender in contenders]
        calls = [math.ceil(SAMPLE_SECONDS / seconds_for(work, device)) for work in works]  # also a warm-up
        turns = list(zip(works, calls, strict=True))
        samples = [[seconds_for(work, device, count) for work, count in turns] for _ in range(rounds)]
        for contender, times in zip(contenders, zip(*samples, strict=True), strict=True):
            floor = contender.floors(*rates)[name]
            contender.measurement.timings[name] = Timing(
                median=median(times), least=min(times), most=max(times), floor=floor
            )


def _copy_rate(device: torch.device) -> float:
    """Bytes read and written a second."""
    source = torch.ones(2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / min(seconds_for(lambda: target.copy_(source), device) for _ in range(6))
