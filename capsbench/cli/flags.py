"""Flags that several commands share. Those for settings are generated from `Settings`."""

import inspect
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperCommand

from capsbench.console import command_lines, parse_duration, say, stderr, wrapped
from capsbench.errors import UserError, without_secrets
from capsbench.extensions.finding import builtin
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.settings.choices import ALIASES, OPTION, Choices, check_choice, literal
from capsbench.settings.definition import CHOICES, EXTENSIBLE
from capsbench.settings.study import Grid
from capsbench.stop import Stop, Stopped

Texts = list[str] | None
ResultsDir = Annotated[Path, typer.Option(help="The folder of runs.")]
DataDir = Annotated[Path | None, typer.Option(help="By default $CAPSBENCH_DATA, or else your cache folder.")]
Device = Annotated[str | None, typer.Option(help="cuda, cuda:N, mps or cpu. By default the first that is there.")]
Devices = Annotated[Texts, typer.Option("--devices", "--device", help="Such as cuda:0,cuda:1.")]
Jobs = Annotated[int | None, typer.Option(min=1, max=256, help="Runs at once. By default one a device.")]
TimeLimit = Annotated[str | None, typer.Option(help="Stop cleanly after, say, 90m or 2h.")]
NoMlflow = Annotated[bool, typer.Option("--no-mlflow", help="Write records only.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Deterministic = Annotated[bool, typer.Option("--deterministic", help="On a GPU, use repeatable kernels only.")]
Compile = Annotated[
    bool | None, typer.Option("--compile/--no-compile", help="torch.compile. By default on CUDA, from 100,000 steps.")
]
SharedDevice = Annotated[
    bool, typer.Option("--shared-device", help="Other work uses the device: keep its speeds out of tables.")
]
CheckpointSeconds = Annotated[float, typer.Option(min=0, help="Time between checkpoints.")]
RunReference = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, the start of its id, or its folder.")]
MovedDataset = Annotated[Path | None, typer.Option(help="Where the run's own images are now, if they moved.")]
TrustSource = Annotated[bool, typer.Option("--trust-source", help="Run a router's code from someone else's record.")]

_SWITCHES = {
    "detach": "No gradient flows through the couplings.",
    "zero_logit": "Add a zero logit to the routing softmax.",
    "shared_weights": "Share W over positions.",
}
UNGROUPED_FLAGS = 25
OTHER_FLAGS = "Where and how it runs"
FLAG_GROUPS = {
    "The experiment": "study router dataset preset seed seeds tune tune_on trials precision path",
    "The question": "name question baseline compare margin",
    "The router": "iterations detach zero_logit shared_weights option",
    "The network": "model backbone channels types capsule_layers hidden_types padding stride scale_votes "
    "primary_divisor init decoder",
    "Training": "epochs max_steps batch_size lr optimiser weight_decay momentum schedule loss read_out recon_weight",
    "The images": "image_size shift flip jitter crop standardise balance group folds redraw validation test_limit",
    "Slurm": "slurm partition account gpus cpus memory_gb slurm_time parallelism",
}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag, times in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if times > 1 and not flag.multiple:
                say(f"{flag.opts[0]} is given {times} times, and only the last counts.")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """In groups, where there are many."""
        helps = {param: record for param in self.get_params(ctx) if (record := param.get_help_record(ctx))}
        if len(helps) <= UNGROUPED_FLAGS:
            return super().format_options(ctx, formatter)
        titles = {name: title for title, names in FLAG_GROUPS.items() for name in names.split()}
        for title in (*FLAG_GROUPS, OTHER_FLAGS):
            if own := [record for param, record in helps.items() if titles.get(param.name or "", OTHER_FLAGS) == title]:
                with formatter.section(title):
                    formatter.write_dl(own)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Stopped as stopped:
            say(f"Stopped. {stopped.advice}")
            raise typer.Exit(stopped.exit_status) from None


def with_settings(sweep: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds a flag for each setting. The command's first parameter gets a grid if `sweep`, else one choice of each."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        generated = _parameters(sweep)

        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            grid = _grid({parameter.name: arguments.pop(parameter.name) for parameter in generated}, sweep)
            command(grid if sweep else single(grid), **arguments)

        own = list(inspect.signature(command).parameters.values())[1:]
        parameters = generated + [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in own]
        vars(wrapper)["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def command_for(results_dir: Path, *words: object) -> str:
    where = [] if results_dir == DEFAULT_RESULTS_DIR else ["--results-dir", results_dir]
    return shlex.join(map(str, ["capsbench", *words, *where]))


def name_next(results_dir: Path, *words: object) -> None:
    """The last line of every command."""
    sys.stdout.flush()
    first, *rest = command_lines(command_for(results_dir, *words), " " * len("Next: "))
    stderr.print(f"Next: {first.lstrip()}", *rest, sep="\n", soft_wrap=True)


def typed_again(context: typer.Context, *left_out: str) -> list[str]:
    """The flags that the user gave, for a suggested command."""
    words = []
    for flag in context.command.params:
        value = context.params.get(str(flag.name))
        for own in () if flag.name in left_out or not value else value if flag.multiple else [value]:
            words += [flag.opts[0]] if own is True else [flag.opts[0], without_secrets(str(own))]
    return words


def tell(text: str) -> None:
    """A result in words, on standard output."""
    print(*wrapped(text, "", "  "), sep="\n", flush=True)


def single(grid: Grid) -> Choices:
    for name, values in grid.items():
        if len(values) > 1:
            raise UserError(
                f"{name.removeprefix(OPTION)} is given {len(values)} values. `capsbench matrix` runs several."
            )
    return {name: values[0] for name, values in grid.items()}


def split_list(texts: Sequence[str] | None, name: str) -> list[str]:
    """Repeated flags and comma-separated lists as one list. A path may hold commas."""
    parts = [part.strip() for text in texts or [] for part in ([text] if _exists(text) else text.split(","))]
    if not all(parts):
        raise UserError(f"{name} has an empty value.")
    return parts


def option_grid(assignments: Sequence[str] | None, sweep: bool = False) -> Grid:
    grid: dict[str, list[Any]] = {}
    for assignment in assignments or []:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--option takes NAME=VALUE, not {assignment!r}.")
        values = split_list([text], name) if sweep else [text]
        grid.setdefault(OPTION + name.strip().replace("-", "_"), []).extend(map(literal, values))
    return dict(grid)


def stop_after(time_limit: str | None) -> Stop:
    return Stop(time.time() + parse_duration(time_limit, "--time-limit") if time_limit else None)


def _parameters(sweep: bool) -> list[inspect.Parameter]:
    def parameter(name: str, kind: Any, help: str, metavar: str | None = None, *aliases: str) -> inspect.Parameter:
        flag = typer.Option(f"--{name.replace('_', '-')}", *aliases, help=help, metavar=metavar, show_default=False)
        default = False if kind is bool else None
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag]
        )

    texts, parameters = list[str] | None, []
    for name, field in CHOICES.items():
        kind = field.annotation
        names = get_args(kind) if get_origin(kind) is Literal else ("true", "false") if kind is bool else ()
        metavar = "|".join(names) or ("NAME" if str in (kind, *get_args(kind)) else "NUMBER")
        known = f" Built in: {', '.join(builtin(name))}." if name in EXTENSIBLE else ""
        if len(metavar) > 24:
            metavar, known = "NAME", f" One of: {', '.join(names)}."
        aliases = [f"--{alias}" for alias, meant in ALIASES.items() if meant == name and (sweep or alias != f"{name}s")]
        parameters.append(parameter(name, texts, f"{field.description}{known}", metavar, *aliases))
    parameters.append(parameter("iterations", texts, "Routing passes, the uniform one included.", "NUMBER"))
    parameters += [parameter(name, bool, help) for name, help in _SWITCHES.items()]
    return [*parameters, parameter("option", texts, "Any option of the router.", "NAME=VALUE", "-o")]


def _grid(arguments: dict[str, Any], sweep: bool) -> Grid:
    assignments = [f"iterations={text}" for text in arguments["iterations"] or []]
    assignments += [f"{name}=true" for name in _SWITCHES if arguments[name]]
    grid = option_grid(assignments + (arguments["option"] or []), sweep)
    for name in CHOICES:
        if texts := arguments[name]:
            grid[name] = [check_choice(name, text, True) for text in (split_list(texts, name) if sweep else texts)]
    return grid


def _exists(text: str) -> bool:
    with suppress(OSError):  # too long to be a path
        return bool(text) and Path(text).exists()
    return False
