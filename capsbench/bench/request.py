"""A benchmark as users ask for it: its sizes, the command that names it, and its file."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from capsbench.bench.measure import run_bench, run_layers
from capsbench.console import say
from capsbench.data.catalog import load_source
from capsbench.errors import UserError
from capsbench.extensions.finding import find
from capsbench.files import make_writable_folder
from capsbench.records.bench import ROUNDS, Bench, Size, save_bench
from capsbench.settings.choices import Choices
from capsbench.settings.names import controls
from capsbench.settings.presets import SMALL_PRESETS
from capsbench.settings.resources import data_folder
from capsbench.settings.wording import flags_for
from capsbench.stop import Stop
from capsbench.training.device import configured, find_device

SWEEPS: dict[str, tuple[int, ...]] = {"batch": (128, 32, 512), "image_size": (28, 32, 40), "classes": (10, 100)}


@dataclass
class Request:
    routers: Sequence[str]
    choices: Choices  # the preset, and the routers' options
    paths: Sequence[str] = ("tuned",)
    axes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by the fields of Size, the base value first
    sweep: bool | None = False  # the other axes too; with None, on CUDA
    datasets: Sequence[str] = ()
    pass_sizes: Sequence[tuple[int, ...]] = ()
    peers: Sequence[Path] = ()
    rounds: int = ROUNDS
    startup: bool = False
    layers: bool = False  # the grid of layers, in place of all else


def benchmark(request: Request, device: object, results_dir: Path, stop: Stop) -> Bench:
    """It is saved as it grows."""
    found = find_device(device)
    command = "capsbench bench --layers" + ("" if request.rounds == ROUNDS else f" --rounds {request.rounds}")
    stages = run_layers(found, request.rounds, command) if request.layers else _networks(request, found)
    make_writable_folder(results_dir)
    with configured(found):
        for bench in stages:
            path = save_bench(bench, results_dir)
            if stop.requested and not bench.complete:
                say("The time is up, so the benchmark is not complete.")
                break
    say(f"Saved {path}")
    return bench


def _networks(request: Request, found: torch.device) -> Iterator[Bench]:
    if request.datasets and "image_size" in request.axes:
        raise UserError("Give --dataset or --image-size, not both.")
    shapes = [_shape_of(name) for name in request.datasets]
    is_swept = found.type == "cuda" if request.sweep is None else request.sweep
    axes = {axis: values if is_swept else values[:1] for axis, values in SWEEPS.items()}
    axes |= {axis: tuple(dict.fromkeys(values)) for axis, values in request.axes.items()}
    if shapes:
        del axes["image_size"]
    base = {axis: values[0] for axis, values in axes.items()} | (shapes[0] if shapes else {})
    changes = [{}, *shapes[1:], *({axis: value} for axis, values in axes.items() for value in values[1:])]
    sizes = [Size(**base | change) for change in changes]
    command = _command(request, axes, shapes)
    if found.type == "cpu" and request.choices["preset"] not in SMALL_PRESETS:
        say("On a CPU this takes some minutes for each size. --preset quick is faster.")
    entrants = [request.choices | {"model" if name in controls() else "router": name} for name in request.routers]
    how = (request.rounds, request.startup, command, request.peers, request.pass_sizes)
    return run_bench(entrants, request.paths, sizes, found, *how)


def _shape_of(reference: str) -> dict[str, Any]:
    dataset = find("dataset", reference)
    if dataset.declared("input", "") == "capsules":
        loaded = load_source(dataset, data_folder())
        _, children, numbers = loaded.train.images.shape
        return {
            "dataset": dataset.reference,
            "colours": numbers,
            "image_size": children,
            "classes": len(loaded.classes),
        }
    if not (image := dataset.declared("image", None)):
        raise UserError(f"bench does not know the shape of {dataset.name}. Give --image-size and --classes.")
    return {"dataset": dataset.reference, "colours": image[0], "image_size": image[1]}


def _command(request: Request, axes: Mapping[str, Sequence[int]], shapes: Sequence[dict[str, Any]]) -> str:
    lists: dict[str, Sequence[object]] = {
        "preset": [request.choices["preset"]],
        "router": [Path(router).name for router in request.routers],
        "path": request.paths,
        "batch_size": axes["batch"],
        "image_size": axes.get("image_size", ()),
        "classes": axes["classes"],
        "capsule_layers": axes.get("capsule_layers", ()),
        "dataset": [shape["dataset"] for shape in shapes],
        "pass_size": ["x".join(map(str, sizes)) for sizes in request.pass_sizes],
    }
    words = flags_for({name: ",".join(map(str, values)) for name, values in lists.items() if values})
    words += [word for file in request.peers for word in ("--peer", file.name)]
    words += [] if request.rounds == ROUNDS else ["--rounds", str(request.rounds)]
    words += flags_for({name: value for name, value in request.choices.items() if name not in ("preset", "precision")})
    return shlex.join(["capsbench", "bench", *words, *([] if request.startup else ["--no-startup"])])
