"""`bench`: how fast each router is."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from capsbench.cli import flags
from capsbench.cli.flags import Flag, list_flag
from capsbench.errors import UserError
from capsbench.extensions.finding import TIMM
from capsbench.records.bench import ROUNDS
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.settings.choices import as_options, check_choice
from capsbench.settings.study import main_routers
from capsbench.stop import Stop

MAX_PASS_NUMBERS = 2**27  # in any tensor of a pass timed alone


def _pass_sizes(texts: list[str]) -> list[tuple[int, ...]]:
    found = []
    for text in flags.split_list(texts, "--pass-size"):
        if not re.fullmatch(r"([1-9]\d{0,8}x){4}[1-9]\d{0,8}", text):
            raise UserError(f"--pass-size cannot be {text!r}: give five sizes, such as 2048x72x8x16x8.")
        b, i, k, j, d = sizes = tuple(map(int, text.split("x")))
        if max(b * i * k, i * k * j * d, b * j * (2 * d + k)) > MAX_PASS_NUMBERS:
            raise UserError(f"--pass-size {text} is too large: a tensor has at most {MAX_PASS_NUMBERS:,} numbers.")
        found.append(sizes)
    return found


AXES = [
    list_flag("batch", Annotated[int, Field(ge=1, le=65536)], "By default 128; swept: 32, 512.", "--batch-size"),
    list_flag("image_size", Annotated[int, Field(ge=1, le=1024)], "By default 28; swept: 32, 40.", "--image-size"),
    list_flag("classes", Annotated[int, Field(ge=2, le=10000)], "By default 10; swept: 100.", "--classes"),
    list_flag("capsule_layers", Annotated[int, Field(ge=1, le=8)], "Depths, such as 1,2,4,8.", "--capsule-layers"),
]


@flags.adding(
    list_flag("routers", str, "Or controls. By default the main four.", "--router"),
    flags.router_options(sweep=False),
    Flag("preset", str, "The network, such as quick. By default standard."),
    Flag("backbone", str, "timm:NAME. Its stored features stand in for it, as in a run."),
    Flag("backbone_size", int, "As for run.", min=1, max=1024),
    list_flag(
        "paths",
        Literal["plain", "tuned", "compiled"],
        "Of plain, tuned and compiled. By default plain,tuned.",
        "--path",
    ),
    list_flag("datasets", str, "Shape and augment the random images like these.", "--dataset"),
    *AXES,
    Flag("sweep", bool | None, "Sweep the axes that have no list. By default on CUDA."),
    Flag("pass_sizes", flags.Texts, "Time the passes alone at this BxIxKxJxD too.", "--pass-size", parse=_pass_sizes),
    Flag("layers", bool, "Only time the dynamic layer against einsum, over a grid of shapes."),
    Flag("peers", list[Path], "A .py file with another CapsNet, to time too.", "--peer"),
    Flag("rounds", int, f"Samples of each time. By default {ROUNDS}.", min=1, max=1000),
    Flag("startup", bool | None, "Time new processes up to their first step, as by default."),
    flags.TIME_LIMIT,
    flags.DEVICE,
)
def bench(results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR, json: flags.Json = False, **keywords: Any) -> None:
    """Time each router's plain and tuned paths side by side.

    Lists are comma-separated. The first value of each gives the base size; the others vary one at a time.
    """
    device, stop = keywords.pop("device", None), keywords.pop("stop", Stop())
    if "layers" in keywords and keywords.keys() - {"layers", "rounds"}:
        raise UserError("--layers has a grid of its own, so it takes no routers, sizes or paths.")
    preset = check_choice("preset", keywords.pop("preset", "standard"))
    choices = as_options(keywords.pop("options", {})) | {"preset": preset}
    choices |= {name: keywords.pop(name) for name in ("backbone", "backbone_size") if name in keywords}
    if not choices.get("backbone", TIMM).startswith(TIMM):
        raise UserError(f"bench takes only a backbone of the form {TIMM}NAME.")
    axes = {axis.name: keywords.pop(axis.name) for axis in AXES if axis.name in keywords}
    usual: dict[str, Any] = {"routers": main_routers(), "paths": ("plain", "tuned"), "sweep": None, "startup": True}

    from capsbench.bench.request import Request, benchmark
    from capsbench.report.bench import bench_tables
    from capsbench.report.terminal import tables_lines

    record = benchmark(Request(choices=choices, axes=axes, **usual | keywords), device, results_dir, stop)
    if json:
        print(record.model_dump_json(indent=1))
    else:
        print(*tables_lines(table for table in bench_tables(record, "bench") if not table.is_blank), sep="\n")
    flags.name_next(results_dir, "report", "--section", "bench")
