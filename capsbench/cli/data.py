"""`data`: what is present, fetching ahead, and how one's own images are read."""

from pathlib import Path
from typing import Annotated, Any

import typer

from capsbench.cli import flags
from capsbench.console import say, wrapped
from capsbench.errors import UserError, describe, without_secrets
from capsbench.extensions.finding import Extension
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.settings.choices import check_choice
from capsbench.settings.names import builtin_datasets, find_dataset
from capsbench.settings.resources import data_folder


@flags.adding(flags.DATA_DIR)
def data(
    names: Annotated[flags.Texts, typer.Argument(help="Names or paths. By default all built-in data sets.")] = None,
    fetch: Annotated[bool, typer.Option("--fetch", help="Download what is missing.")] = False,
    image_size: Annotated[int | None, typer.Option(min=1, max=1024, help="As for `run`.")] = None,
    group: Annotated[str | None, typer.Option(help="As for `run`.")] = None,
    label_column: Annotated[str | None, typer.Option(help="As for `run`.")] = None,
    exact_labels: Annotated[str | None, typer.Option(metavar="true|false", help="As for `run`.")] = None,
    out: Annotated[Path | None, typer.Option(help="The sheet of samples. By default NAME-sample.png.")] = None,
    **keywords: Any,
) -> None:
    """Show, verify or fetch the data sets.

    Given a path, it says what `run` would read there, and draws a sheet of sample images. It trains nothing.
    """
    references = flags.split_list(names, "The list of data sets") or builtin_datasets()
    found = {reference: find_dataset(reference) for reference in references}

    from capsbench.api.data import look_at

    given = {"image_size": image_size, "group": group, "label_column": label_column, "exact_labels": exact_labels}
    choices = {name: check_choice(name, value, from_text=True) for name, value in given.items() if value}
    folder, is_well = data_folder(keywords.get("data_dir")), True
    if any(own.extension and not own.extension.path for own in found.values()):
        flags.tell(f"Data folder: {folder}")
    for reference, own in found.items():
        if own.extension and not own.extension.path and not out:
            is_well &= _show_state(own.extension, folder, fetch, in_full=bool(names))
        else:
            lines, sheet = look_at(reference, folder, out, choices)
            print(*(part for line in lines for part in wrapped(line, "", " " * 13)), sep="\n")
            if sheet:
                flags.tell(f"Sample images: {sheet}")
    typed = [word for name in choices for word in (f"--{name.replace('_', '-')}", given[name])]
    flags.name_next(DEFAULT_RESULTS_DIR, "run", "--dataset", references[0], *typed, "--preset", "quick")
    if not is_well:
        raise typer.Exit(1)


def _show_state(dataset: Extension, folder: Path, fetch: bool, in_full: bool) -> bool:
    from capsbench.api.data import data_state

    try:
        missing, images = data_state(dataset, folder, fetch)
    except (UserError, OSError) as error:
        say(f"{dataset.name}: {describe(error)}", whole=True)
        return False
    state = f"present and verified, {images:,} to train on" if images else "generated when it is needed"
    state = f"missing: see `capsbench data {dataset.name}`" if missing else state
    print(f"{dataset.name:20}{'missing' if missing and in_full else state}", flush=True)
    if missing and in_full:
        print("  --fetch downloads it. Or put these files in the data folder by hand:")
        for archive in missing:
            print(f"  {archive.path}\n    from {without_secrets(archive.urls()[0])}")
    return True
