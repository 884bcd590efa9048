"""`bench`: how fast each router is."""

import re
from pathlib import Path
from typing import Annotated

import typer

from capsbench.cli import flags
from capsbench.cli.flags import Texts
from capsbench.errors import UserError, unknown
from capsbench.records.bench import ROUNDS
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.settings.choices import check_choice
from capsbench.settings.study import main_routers

PATHS = ("plain", "tuned", "compiled")
LIMITS = {"batch": (1, 65536), "image_size": (1, 1024), "classes": (2, 10000), "capsule_layers": (1, 8)}
MAX_PASS_NUMBERS = 2**27  # in any tensor of a pass timed alone


def bench(
    router: Annotated[
        Texts, typer.Option("--router", "--routers", help="Or controls. By default the main four.")
    ] = None,
    option: Annotated[Texts, typer.Option("--option", "-o", metavar="NAME=VALUE", help="Of the routers.")] = None,
    preset: Annotated[str, typer.Option(help="The network, such as standard or quick.")] = "standard",
    path: Annotated[Texts, typer.Option(help="Of plain, tuned and compiled. By default plain,tuned.")] = None,
    dataset: Annotated[Texts, typer.Option(help="Shape and augment the random images like these.")] = None,
    batch_size: Annotated[Texts, typer.Option(help="By default 128; swept: 32, 512.")] = None,
    image_size: Annotated[Texts, typer.Option(help="By default 28; swept: 32, 40.")] = None,
    classes: Annotated[Texts, typer.Option(help="By default 10; swept: 100.")] = None,
    capsule_layers: Annotated[Texts, typer.Option(help="Depths, such as 1,2,4,8.")] = None,
    sweep: Annotated[bool | None, typer.Option(help="Sweep the axes that have no list. By default on CUDA.")] = None,
    pass_size: Annotated[Texts, typer.Option(metavar="BxIxKxJxD", help="Time the passes alone here too.")] = None,
    peer: Annotated[list[Path] | None, typer.Option(help="A .py file with another CapsNet, to time too.")] = None,
    time_limit: Annotated[str | None, typer.Option(help="Stop after, say, 5m, keeping what is measured.")] = None,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Samples of each time.")] = ROUNDS,
    startup: Annotated[bool, typer.Option(help="Time new processes up to their first step.")] = True,
    device: flags.Device = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    json: flags.Json = False,
) -> None:
    """Time each router's plain and tuned paths side by side.

    Lists are comma-separated. The first value of each gives the base size; the others vary one at a time.
    """
    stop = flags.stop_after(time_limit)
    paths = flags.split_list(path, "--path") or PATHS[:2]
    if others := sorted(set(paths) - set(PATHS)):
        raise unknown("path", others[0], PATHS)
    if dataset and image_size:
        raise UserError("Give --dataset or --image-size, not both.")
    lists = {"batch": batch_size, "image_size": image_size, "classes": classes, "capsule_layers": capsule_layers}

    from capsbench.bench.request import Request, benchmark
    from capsbench.report.bench import bench_tables
    from capsbench.report.terminal import tables_lines

    request = Request(
        routers=flags.split_list(router, "--router") or main_routers(),
        choices=flags.single(flags.option_grid(option)) | {"preset": check_choice("preset", preset, from_text=True)},
        paths=paths,
        axes={axis: _numbers(axis, texts) for axis, texts in lists.items() if texts},
        sweep=sweep,
        datasets=flags.split_list(dataset, "--dataset"),
        pass_sizes=[_pass_sizes(text) for text in flags.split_list(pass_size, "--pass-size")],
        peers=peer or [],
        rounds=rounds,
        startup=startup,
    )
    record = benchmark(request, device, results_dir, stop)
    if json:
        print(record.model_dump_json(indent=1))
    else:
        print(*tables_lines(table for table in bench_tables(record, "bench") if not table.is_blank), sep="\n")
    flags.name_next(results_dir, "report", "--section", "bench")


def _pass_sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"([1-9]\d{0,8}x){4}[1-9]\d{0,8}", text):
        raise UserError(f"--pass-size cannot be {text!r}: give five sizes, such as 2048x72x8x16x8.")
    b, i, k, j, d = sizes = tuple(map(int, text.split("x")))
    if max(b * i * k, i * k * j * d, b * j * (2 * d + k)) > MAX_PASS_NUMBERS:
        raise UserError(f"--pass-size {text} is too large: a tensor has at most {MAX_PASS_NUMBERS:,} numbers.")
    return sizes


def _numbers(axis: str, texts: list[str]) -> tuple[int, ...]:
    least, most = LIMITS[axis]
    values = flags.split_list(texts, axis)
    for value in values:
        if not (value.isdecimal() and least <= int(value) <= most):
            raise UserError(f"{axis} cannot be {value!r}: give whole numbers from {least} to {most:,}.")
    return tuple(dict.fromkeys(map(int, values)))
