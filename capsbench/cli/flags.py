"""Flags that go on to the library as keywords. Those of settings and of the runtime come from their definitions."""

import inspect
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import TypeAdapter, ValidationError
from typer.core import TyperCommand

from capsbench.console import command_lines, say, stderr, wrapped
from capsbench.errors import UserError, invalid, without_secrets
from capsbench.extensions.finding import builtin, find
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.runs.runtime import RUNTIME_OPTIONS
from capsbench.settings.choices import check_choice, literal
from capsbench.settings.definition import CHOICES, EXTENSIBLE
from capsbench.settings.names import find_dataset
from capsbench.settings.resources import stop_after
from capsbench.stop import Stopped

Texts = list[str] | None
ResultsDir = Annotated[Path, typer.Option(help="The folder of runs.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what is left to train, and for how long.")]
RunReference = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, the start of its id, or its folder.")]

UNGROUPED_FLAGS = 25
OTHER_FLAGS = "Where and how it runs"
FLAG_GROUPS = {
    "The experiment": "study router dataset preset seed seeds tune tune_on trials precision path",
    "The question": "name question baseline comparisons margin",
    "The router": "iterations detach zero_logit shared_weights options",
    "The network": "model backbone backbone_size channels types capsule_layers hidden_types padding stride "
    "scale_votes primary_divisor init decoder",
    "Training": "epochs max_steps batch_size lr backbone_lr optimiser weight_decay momentum schedule loss read_out "
    "recon_weight start_from",
    "The images": "image_size scenes shift flip jitter crop standardise balance group folds redraw validation "
    "label_column exact_labels "
    "test_limit",
    "Slurm": "slurm partition account gpus cpus memory_gb minutes parallelism",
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


class Flag:
    """The library's keyword `name`. If the flag is not given, nor is the keyword, so the library's default holds."""

    def __init__(
        self, name: str, kind: Any, help: str, *spellings: str, parse: Callable[..., Any] | None = None, **details: Any
    ) -> None:
        word = name.replace("_", "-")
        usual = f"--{word}/--no-{word}" if kind == bool | None else f"--{word}"
        option = typer.Option(*spellings or [usual], help=help, show_default=False, **details)
        self.name, self.parse, self.absent = name, parse, False if kind is bool else None
        self.parameter = inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=self.absent, annotation=Annotated[kind, option]
        )


def adding(*flags: Flag) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these flags beside its own parameters. It gets their values as `**keywords`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def wrapper(**values: Any) -> None:
            for flag in flags:
                if (value := values.pop(flag.name)) is not flag.absent:
                    values[flag.name] = flag.parse(value) if flag.parse else value
            command(**values)

        *own, _ = inspect.signature(command).parameters.values()
        parameters = [flag.parameter for flag in flags] + [one.replace(kind=one.KEYWORD_ONLY) for one in own]
        vars(wrapper)["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def list_flag(name: str, kind: Any, help: str, *spellings: str, **details: Any) -> Flag:
    """It may be repeated, or take a comma-separated list. Each value is of this `kind`."""

    def parse(texts: list[str]) -> list[Any]:
        try:
            return TypeAdapter(list[kind]).validate_python(split_list(texts, spellings[0]))
        except ValidationError as error:
            raise invalid(error, spellings[0]) from error

    return Flag(name, Texts, help, *spellings, parse=parse, **details)


def settings(sweep: bool) -> list[Flag]:
    """In a `sweep` each takes a list, and otherwise one value."""
    flags = []
    for name, field in CHOICES.items():
        kind = field.annotation
        names = get_args(kind) if get_origin(kind) is Literal else ("true", "false") if kind is bool else ()
        metavar = "|".join(names) or ("NAME" if str in (kind, *get_args(kind)) else "NUMBER")
        known = f" Built in: {', '.join(builtin(name))}." if name in EXTENSIBLE else ""
        if len(metavar) > 24:
            metavar, known = "NAME", f" One of: {', '.join(names)}."
        parse = partial(_values, name, partial(_setting, name), sweep)
        flags.append(Flag(name, Texts, f"{field.description}{known}", parse=parse, metavar=metavar))
    passes = partial(_values, "iterations", literal, sweep)
    return [
        *flags,
        Flag("iterations", Texts, "Routing passes, the uniform one included.", parse=passes, metavar="NUMBER"),
        Flag("detach", bool, "No gradient flows through the couplings."),
        Flag("zero_logit", bool, "Add a zero logit to the routing softmax."),
        Flag("shared_weights", bool, "Share W over positions."),
        router_options(sweep),
    ]


def router_options(sweep: bool) -> Flag:
    def parse(assignments: list[str]) -> dict[str, Any]:
        return {name: _values(name, literal, sweep, texts) for name, texts in assigned(assignments, "--option").items()}

    return Flag("options", Texts, "Any option of the router.", "--option", "-o", parse=parse, metavar="NAME=VALUE")


def assigned(assignments: Sequence[str], flag: str) -> dict[str, list[str]]:
    texts: dict[str, list[str]] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"{flag} takes NAME=VALUE, not {assignment!r}.")
        texts.setdefault(name.strip().replace("-", "_"), []).append(text)
    return texts


def split_list(texts: Sequence[str] | None, name: str) -> list[str]:
    """Repeated flags and comma-separated lists as one list. A path may hold commas."""
    parts = [part.strip() for text in texts or [] for part in ([text] if _exists(text) else text.split(","))]
    if not all(parts):
        raise UserError(f"{name} has an empty value.")
    return parts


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
        words += flag.secondary_opts if value is False else []
        for own in () if flag.name in left_out or not value else value if flag.multiple else [value]:
            words += [name for name in flag.opts[:1] if name.startswith("-")]
            words += [] if own is True else [without_secrets(str(own))]
    return words


def tell(text: str) -> None:
    """A result in words, on standard output."""
    print(*wrapped(text, "", "  "), sep="\n", flush=True)


def _runtime(name: str) -> Flag:
    kind, help = get_args(RUNTIME_OPTIONS[name])
    return Flag(name, kind, help, min=0 if kind is float else None)


def _setting(name: str, text: str) -> Any:
    """A mistyped name is caught here, before torch is imported."""
    if name in EXTENSIBLE:
        find_dataset(text) if name == "dataset" else find(name, text)
    return check_choice(name, text, from_text=True)


def _values(name: str, convert: Callable[[str], Any], sweep: bool, texts: list[str]) -> Any:
    if sweep:
        return [convert(text) for text in split_list(texts, name)]
    if len(texts) > 1:
        raise UserError(f"{name} is given {len(texts)} values. `capsbench matrix` runs several.")
    return convert(texts[0])


def _exists(text: str) -> bool:
    with suppress(OSError):  # too long to be a path
        return bool(text) and Path(text).exists()
    return False


DATA_DIR, DEVICE = _runtime("data_dir"), _runtime("device")
EXECUTION = [_runtime(name) for name in RUNTIME_OPTIONS if name not in ("data_dir", "device")]
TIME_LIMIT = Flag("stop", str, "Stop cleanly after, say, 90m or 2h.", "--time-limit", parse=stop_after)
TUNE = Flag("tune", bool | None, "First choose each arm's rate, loss and options, as a comparison does by default.")
MLFLOW = Flag("mlflow", bool | None, "Mirror into MLflow, as by default, or write records only.")
TRUST_SOURCE = Flag("trust_source", bool, "Run a router's code from someone else's record.")
READING_A_RUN = [DATA_DIR, Flag("dataset", Path, "Where the run's own images are now, if they moved."), TRUST_SOURCE]
WORKING = [  # on a study
    TIME_LIMIT,
    list_flag("devices", str, "Such as cuda:0,cuda:1.", "--devices", "--device"),
    Flag("jobs", int, "Runs at once. By default one a device.", min=1, max=256),
    DATA_DIR,
    MLFLOW,
]
