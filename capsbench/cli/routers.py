"""`new-router` and `check`: writing a router of one's own."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import typer

from capsbench.cli import flags
from capsbench.console import wrapped
from capsbench.errors import UserError
from capsbench.extensions.finding import builtin
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.settings.names import BASELINE


def new_router(name: Annotated[str, typer.Argument(help="Such as `mine`, or `routers/mine.py`.")]) -> None:
    """Write a working one-page router to start from."""
    path = Path(name if name.endswith(".py") else f"{name}.py")
    if not re.fullmatch(r"[A-Za-z][\w-]*", path.stem):
        raise UserError(f"A router cannot be called {path.stem!r}: use a letter, then letters, digits, - and _.")
    if path.stem.lower() in builtin("router"):
        raise UserError(f"{path.stem} is a built-in router. Choose another name.")
    template = files("capsbench.routing").joinpath("template.py").read_text(encoding="utf-8")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:  # never over an existing file
        file.write(template)
    flags.tell(f"Wrote {path}.")
    flags.name_next(DEFAULT_RESULTS_DIR, "check", path)


@flags.adding(flags.router_options(sweep=False))
def check(
    router: Annotated[str, typer.Argument(help="A built-in or installed router, or a .py file.")], **keywords: Any
) -> None:
    """Test a router for the faults that capsule code keeps having."""
    from capsbench.conformance import run_checks

    failed = False
    for outcome in run_checks(router, keywords.get("options", {})):
        lines = wrapped(outcome.title, f"{outcome.verdict:6}", " " * 6) + wrapped(outcome.reason, " " * 6)
        print(*lines, sep="\n", flush=True)
        failed |= outcome.verdict == "FAIL"
    trial = ["matrix", "--router", f"{BASELINE},{router}", "--dataset", "digits", "--preset", "quick", "--seeds", 3]
    flags.name_next(DEFAULT_RESULTS_DIR, *(["check", router] if failed else trial))
    if failed:
        raise typer.Exit(1)
