"""The command line. It parses and prints; each command imports what it needs, so `--help` is quick."""

import gc
import io
import sys

import typer

from capsbench import __version__
from capsbench.cli import bench, contribute, data, entries, flags, matrix, report, routers, run, tracking, trained
from capsbench.console import say
from capsbench.errors import UserError, describe

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (
    run.run,
    matrix.matrix,
    matrix.status,
    report.report,
    tracking.ui,
    tracking.sync,
    data.data,
    bench.bench,
    contribute.contribute,
    contribute.merge,
    run.reproduce,
    trained.evaluate,
    trained.inspect,
    trained.explore,
    trained.predict,
    routers.new_router,
    routers.check,
    entries.enter,
    entries.verify,
):
    app.command(cls=flags.Command)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"capsbench {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    """Does capsule routing help? One CapsNet, pluggable routers, and tables for a paper.

    Try: capsbench run --router dynamic --dataset digits --preset quick
    """


def main() -> None:
    gc.set_threshold(100_000)  # or collecting takes half the time of importing torch and of reading records
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the tables hold ± and −, whatever the locale
    try:
        app(prog_name="capsbench")
    except (UserError, OSError) as error:
        say(f"Error: {describe(error)}", whole=True)
        sys.exit(1)
    finally:
        gc.freeze()  # or the interpreter's exit would walk through all of torch once more
