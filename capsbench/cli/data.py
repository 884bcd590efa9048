"""`data`: what is present, and fetching ahead."""

from pathlib import Path
from typing import Annotated

import typer

from capsbench.cli import flags
from capsbench.console import say
from capsbench.errors import UserError, describe, unknown
from capsbench.settings.names import DATASETS, find_dataset


def data(
    names: Annotated[list[str] | None, typer.Argument(help="By default all built-in data sets.")] = None,
    fetch: Annotated[bool, typer.Option("--fetch", help="Download what is missing.")] = False,
    data_dir: flags.DataDir = None,
) -> None:
    """Show, verify or fetch the data sets."""
    chosen = [find_dataset(name)[0] for name in flags.split_list(names, "The list of data sets")] or DATASETS
    for name in set(chosen) - set(DATASETS):
        raise unknown("data set", name, DATASETS)

    from capsbench.data.download import data_folder

    folder, failed = data_folder(data_dir), False
    print(f"Data folder: {folder}")
    for name in chosen:
        try:
            print(f"{name:14} {_state(name, folder, fetch)}", flush=True)
        except (UserError, OSError) as error:
            say(f"{name:14} {describe(error)}")
            failed = True
    if failed:
        raise typer.Exit(1)


def _state(name: str, folder: Path, fetch: bool) -> str:
    from capsbench.data.catalog import CATALOG, load_builtin

    missing = [archive for archive in CATALOG[name].archives(folder) if not archive.is_unpacked(folder)]
    if fetch or not missing:
        return f"present and verified, {len(load_builtin(name, folder).train.labels):,} training images"
    by_hand = [f"{'':17}{folder / archive.path}  from  {archive.urls()[0]}" for archive in missing]
    return "\n".join([f"missing. Run `capsbench data {name} --fetch`, or put these files there by hand:", *by_hand])
