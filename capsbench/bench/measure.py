"""The whole benchmark, a size at a time."""

import gc
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from capsbench.bench.layers import layer_grid, time_layer
from capsbench.bench.passes import time_passes
from capsbench.bench.peer import peer_step
from capsbench.bench.startup import first_step_seconds
from capsbench.bench.timing import Work, time_in_turn
from capsbench.bench.workload import Workload, random_dataset
from capsbench.console import progress_bar, say
from capsbench.data.splits import Splits
from capsbench.errors import UserError, describe
from capsbench.kernels.guard import has_bf16
from capsbench.model.layers import IN_DIM, OUT_DIM
from capsbench.model.networks import RoutedNetwork, Task, network_class
from capsbench.records.bench import Bench, Measurement, Size
from capsbench.runs.environment import environment
from capsbench.runs.resolve import each_that_can_run, resolve
from capsbench.settings.choices import Choices
from capsbench.settings.definition import Settings
from capsbench.settings.wording import backbone_of, qualified
from capsbench.training.graph import STREAMS
from capsbench.training.loop import task_of
from capsbench.training.measuring import matmul_rate, seconds_for
from capsbench.training.memory import explaining_memory

COPIED_NUMBERS = 2**26  # more than any cache holds
T = TypeVar("T")
Entrant = tuple[Choices, Settings, Measurement]


def run_bench(
    routers: Sequence[Choices],
    paths: Sequence[str],
    sizes: Sequence[Size],
    device: torch.device,
    rounds: int,
    startup: bool,
    command: str,
    peers: Sequence[Path],
    pass_sizes: Sequence[tuple[int, ...]],
) -> Iterator[Bench]:
    """The benchmark so far, after each part of it."""
    together: dict[str, list[Entrant]] = {}  # depths share their rounds, so that they can be compared
    for size in sizes:
        entrants = together.setdefault(size.model_dump_json(exclude={"capsule_layers"}), [])
        entrants += each_that_can_run(partial(_entrant, own, path, size, device) for own in routers for path in paths)
    by_size = list(together.values())
    if device.type == "cuda" and max(sum(m.path != "plain" for *_, m in own) for own in by_size) > STREAMS:
        raise UserError(f"At most {STREAMS} CUDA graphs can be timed together. Give fewer routers, paths or depths.")
    peer_steps = {file.stem: peer_step(file, sizes[0], device) for file in peers}
    bench = _begin(command, routers[0]["preset"], rounds, device)
    with progress_bar() as bar:
        for entrants in bar.track(by_size, description="Sizes"):
            bench.measurements += _time_together(entrants, peer_steps if entrants is by_size[0] else {}, bench, device)
            gc.collect()
            yield bench
        base = [
            m for _, s, m in by_size[0] if m.children and s.input == "images" and m.size == sizes[0] and not m.error
        ][-1:]
        own = [(m.size.batch, m.children, IN_DIM, m.size.classes, OUT_DIM) for m in base]
        for pass_size in bar.track([*own, *pass_sizes], description="Passes"):
            bench.passes += time_passes(pass_size, rounds, bench.matmul_flops_per_second, device)
            yield bench
        for choices, settings, measurement in bar.track(by_size[0] if startup else [], description="Start-up"):
            if (
                measurement.size == sizes[0]
                and settings.input == "images"
                and not (measurement.error or measurement.backbone)
            ):
                measurement.first_step_seconds = first_step_seconds(choices, measurement, device)
                yield bench
    bench.complete = True
    yield bench


def run_layers(device: torch.device, rounds: int, command: str) -> Iterator[Bench]:
    bench = _begin(command, "", rounds, device)
    with progress_bar() as bar:
        for layer in bar.track(layer_grid(), description="Layers"):
            bench.layers.append(time_layer(layer, rounds, device))
            yield bench
    bench.complete = True
    yield bench


def _begin(command: str, preset: str, rounds: int, device: torch.device) -> Bench:
    return Bench(
        started=datetime.now(UTC),
        command=command,
        preset=preset,
        rounds=rounds,
        environment=environment(device),
        matmul_flops_per_second=matmul_rate(device),
        copy_bytes_per_second=_copy_rate(device),
        measurements=[],
        complete=False,
    )


def _entrant(router: Choices, path: str, size: Size, device: torch.device) -> Entrant:
    choices = router | {"batch_size": size.batch, "path": "plain" if path == "plain" else "tuned"}
    choices |= {"capsule_layers": size.capsule_layers} if size.capsule_layers else {}
    settings = resolve(choices | ({"dataset": size.dataset} if size.dataset else {}), has_bf16(device))
    network = network_class(settings)
    children = network.router_shapes(settings, _task(size))[-1][1].children if issubclass(network, RoutedNetwork) else 0
    name = qualified(settings.method, settings.options)
    return (
        choices,
        settings,
        Measurement(size=size, router=name, path=path, children=children, backbone=backbone_of(settings)),
    )


def _task(size: Size) -> Task:
    return task_of(Splits(random_dataset(size.model_copy(update={"batch": 1})), False, None, None))


def _time_together(
    entrants: Sequence[Entrant], peers: dict[str, Work], bench: Bench, device: torch.device
) -> list[Measurement]:
    attempts = (_if_it_runs(partial(Workload, s, m, device), s, m, device) for _, s, m in entrants)
    built = [workload for workload in attempts if workload]
    for workload in built:  # each fitted beside those before it, and must now fit beside all
        for work in workload.work.values():
            _if_it_runs(work, workload.settings, workload.measurement, device)
    ready = [workload for workload in built if not workload.measurement.error]
    outsiders = [Measurement(size=entrants[0][2].size, router=name, path="peer", children=0) for name in peers]
    rates = bench.matmul_flops_per_second, bench.copy_bytes_per_second
    for name in ("step", "inference", "router"):
        for workload in ready if name == "router" else ():
            workload.graph_router()
        turns = [(c.measurement, c.work[name], c.floors(*rates)[name]) for c in ready if name in c.work]
        others = [(m, peers[m.router], None) for m in outsiders if name == "step"]
        timings = time_in_turn([(work, floor) for _, work, floor in (*turns, *others)], bench.rounds, device)
        for (measurement, _, _), timing in zip((*turns, *others), timings, strict=True):
            measurement.timings[name] = timing
    return [measurement for _, _, measurement in entrants] + outsiders


def _if_it_runs(work: Callable[[], T], settings: Settings, measurement: Measurement, device: torch.device) -> T | None:
    try:
        with explaining_memory(settings, _task(measurement.size), settings.batch_size, device):
            return work()
    except Exception as error:  # which must not cost the others their timings
        measurement.error = describe(error)
        say(f"{measurement.router} is not timed on the {measurement.path} path: {measurement.error}")
        return None


def _copy_rate(device: torch.device) -> float:
    """Bytes read and written a second."""
    source = torch.ones(COPIED_NUMBERS, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / min(seconds_for(lambda: target.copy_(source), device) for _ in range(6))
