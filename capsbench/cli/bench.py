"""`bench`: how fast each router is."""

import shlex
from typing import Annotated

import typer

from capsbench.cli import flags
from capsbench.console import say
from capsbench.errors import UserError, unknown
from capsbench.files import make_writable_folder
from capsbench.records.bench import Size, save_bench
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.settings.choices import check_choice
from capsbench.settings.study import load_study

PATHS = ("plain", "tuned", "compiled")
SWEEPS = {"batch": (128, 32, 512), "image_size": (28, 32, 40), "classes": (10, 100)}
LIMITS = {"batch": (1, 65536), "image_size": (1, 1024), "classes": (2, 10000)}

Texts = list[str] | None


def bench(
    router: Annotated[Texts, typer.Option("--router", "--routers", help="By default the main study's four.")] = None,
    option: Annotated[Texts, typer.Option("--option", "-o", metavar="NAME=VALUE", help="Of the routers.")] = None,
    preset: Annotated[str, typer.Option(help="The network: standard or quick.")] = "standard",
    path: Annotated[Texts, typer.Option(help="By default plain,tuned; on CUDA also compiled.")] = None,
    batch_size: Annotated[Texts, typer.Option(help="By default 128; swept: 32, 512.")] = None,
    image_size: Annotated[Texts, typer.Option(help="By default 28; swept: 32, 40.")] = None,
    classes: Annotated[Texts, typer.Option(help="By default 10; swept: 100.")] = None,
    sweep: Annotated[bool | None, typer.Option(help="Sweep the axes that have no list. By default on CUDA.")] = None,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Samples of each time.")] = 5,
    startup: Annotated[bool, typer.Option(help="Time new processes up to their first step.")] = True,
    device: flags.Device = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    json: flags.Json = False,
) -> None:
    """Time each router's plain and tuned paths side by side.

    Lists are comma-separated. The first value of each gives the base size; the others vary one at a time.
    """
    common = flags.single(flags.option_grid(option)) | {"preset": check_choice("preset", preset, from_text=True)}
    routers = flags.split_list(router, "--router") or load_study("main", {})[0]["router"]
    paths = flags.split_list(path, "--path")
    for name in set(paths) - set(PATHS):
        raise unknown("path", name, PATHS)
    lists = {"batch": batch_size, "image_size": image_size, "classes": classes}
    given = {axis: _numbers(axis, texts) for axis, texts in lists.items() if texts}

    from capsbench.bench.measure import run_bench
    from capsbench.report.formats import print_tables
    from capsbench.report.speed import bench_tables
    from capsbench.training.device import find_device

    found = find_device(device)
    on_cuda = found.type == "cuda"
    paths = paths or list(PATHS if on_cuda else PATHS[:2])
    axes = {axis: values if (on_cuda if sweep is None else sweep) else values[:1] for axis, values in SWEEPS.items()}
    axes |= given
    base = {axis: values[0] for axis, values in axes.items()}
    sizes = [Size(**base)] + [Size(**base | {axis: value}) for axis, values in axes.items() for value in values[1:]]

    words = {"preset": [preset], "router": routers, "path": paths, "batch-size": axes["batch"]}
    words |= {"image-size": axes["image_size"], "classes": axes["classes"]}
    arguments = [word for name, values in words.items() for word in (f"--{name}", ",".join(map(str, values)))]
    arguments += [word for assignment in option or [] for word in ("--option", assignment)]
    command = shlex.join(["capsbench", "bench", *arguments, *([] if startup else ["--no-startup"])])

    make_writable_folder(results_dir)
    if found.type == "cpu" and preset != "quick":
        say("On a CPU this takes some minutes for each size. --preset quick is faster.")
    record = run_bench([common | {"router": name} for name in routers], paths, sizes, found, rounds, startup, command)
    say(f"Saved {save_bench(record, results_dir)}")
    if json:
        print(record.model_dump_json(indent=1))
    else:
        print_tables(bench_tables(record, "bench"))


def _numbers(axis: str, texts: list[str]) -> tuple[int, ...]:
    least, most = LIMITS[axis]
    values = flags.split_list(texts, axis)
    for value in values:
        if not (value.isdecimal() and least <= int(value) <= most):
            raise UserError(f"{axis} cannot be {value!r}: give whole numbers from {least} to {most:,}.")
    return tuple(dict.fromkeys(map(int, values)))
