"""The terminal. Messages and progress go to standard error, which leaves standard output to results."""

import re
import shlex
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from capsbench.errors import UserError, without_secrets

WIDTH = 80
REFRESH_SECONDS = 0.5
GAP, WIDEST_COLUMN = 2, 26  # longer text in a table may wrap

stdout = Console(markup=False, highlight=False, emoji=False, force_jupyter=False)
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, force_jupyter=False)


def say(message: str, whole: bool = False) -> None:
    """Wrapped between words. A message that must stay `whole` for a log is wrapped only in a terminal."""
    width = sys.maxsize if whole and not stderr.is_terminal else min(stderr.width, WIDTH)
    for line in without_secrets(message).splitlines():
        indent = " " * (len(line) - len(line.lstrip()) + 2)
        wrapped = textwrap.fill(line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
        stderr.print(wrapped, soft_wrap=True)


def wrapped(text: str, indent: str = "", more_indent: str | None = None) -> list[str]:
    later = indent if more_indent is None else more_indent
    width = min(stdout.width, WIDTH)
    return textwrap.TextWrapper(width, indent, later, break_long_words=False, break_on_hyphens=False).wrap(text)


def command_lines(command: str, indent: str = "") -> list[str]:
    """To be pasted into a shell."""
    lines = [indent]
    for word in (shlex.quote(word) for word in shlex.split(command)):
        is_full = lines[-1].strip() and len(lines[-1]) + len(word) + 2 > WIDTH
        lines[-1:] = [f"{lines[-1]}\\", f"{indent}    {word} "] if is_full else [f"{lines[-1]}{word} "]
    return [line.rstrip() for line in lines]


def column_blocks(
    columns: Sequence[str], rows: Sequence[Sequence[str]], labels: int, room: int
) -> list[dict[int, int]]:
    """Each column's width, by its number. Those that do not fit go on in another block, beside the first `labels`."""
    widths = [
        max([*map(cell_len, " ".join((name, *texts)).split()), min(WIDEST_COLUMN, max(map(cell_len, texts)))])
        for name, *texts in zip(columns, *rows, strict=True)
    ]
    blocks: list[dict[int, int]] = []
    for column in range(min(labels, len(columns) - 1), len(columns)):
        if not blocks or sum(width + GAP for width in blocks[-1].values()) + widths[column] > room:
            blocks.append(dict(enumerate(widths[: min(labels, column)])))
        blocks[-1][column] = widths[column]
    return blocks


def table_lines(columns: Sequence[str], rows: Sequence[Sequence[str]], labels: int) -> list[str]:
    """The first `labels` columns name the rows."""
    lines = []
    for block in column_blocks(columns, rows, labels, stdout.width):
        heads = [Column(columns[n], overflow="fold") for n in block]
        table = Table(*heads, box=None, padding=(0, GAP, 0, 0), pad_edge=False, show_header=any(columns))
        for row in rows:
            table.add_row(*(row[n] for n in block))
        lines += ["", *("".join(segment.text for segment in line).rstrip() for line in stdout.render_lines(table))]
    return lines[1:]


@contextmanager
def quietly(is_quiet: bool) -> Iterator[None]:
    before, stderr.quiet = stderr.quiet, stderr.quiet or is_quiet
    try:
        yield
    finally:
        stderr.quiet = before


class NotebookProgress(Progress):
    """One output that is replaced as it goes. Rich's own needs ipywidgets."""

    def start(self) -> None:
        from IPython.display import display

        self._shown, self._due = display({"text/plain": ""}, raw=True, display_id=True), 0.0

    def stop(self) -> None:
        self._shown.update({"text/plain": ""}, raw=True)

    def update(self, *arguments: Any, **keywords: Any) -> None:
        super().update(*arguments, **keywords)
        self.refresh()

    def refresh(self) -> None:
        if time.monotonic() >= self._due:
            self._shown.update(self.make_tasks_table(self.tasks))
            self._due = time.monotonic() + REFRESH_SECONDS


def progress_bar() -> Progress:
    in_notebook = Console().is_jupyter and not stderr.quiet
    return (NotebookProgress if in_notebook else Progress)(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        auto_refresh=not in_notebook,
        refresh_per_second=1 / REFRESH_SECONDS,
        speed_estimate_period=300,
        disable=not (in_notebook or stderr.is_terminal),
    )


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def parse_duration(text: str, flag: str) -> float:
    """Seconds, from `90s`, `30m`, `1.5h`, `2d` or `H:MM:SS`."""
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
    if match := re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h|d)", text.lower()):
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2][0]]
    raise UserError(f"{flag} cannot be {text!r}: give a time with its unit, such as 90s, 30m, 2h or 1:30:00.")


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
