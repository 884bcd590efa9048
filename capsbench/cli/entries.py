"""`enter` and `verify`: a new router on the leaderboard."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from capsbench.cli import flags
from capsbench.cli.matrix import exit_status_of, show_preview
from capsbench.console import say, wrapped
from capsbench.errors import UserError
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.settings.entry import entry, rehearsal
from capsbench.settings.resources import Resources, data_folder


def enter(
    router: Annotated[str, typer.Argument(help="A .py file, or an installed or built-in router.")],
    option: Annotated[flags.Texts, typer.Option("--option", "-o", metavar="NAME=VALUE", help="Of the router.")] = None,
    dataset: Annotated[flags.Texts, typer.Option(help="Only these of the suite's data sets.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would run, and for how long.")] = False,
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Try every step, in about two minutes.")] = False,
    out: Annotated[Path | None, typer.Option(help="The entry's folder. By default entries/NAME.")] = None,
    time_limit: flags.TimeLimit = None,
    devices: flags.Devices = None,
    jobs: flags.Jobs = None,
    data_dir: flags.DataDir = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    no_mlflow: flags.NoMlflow = False,
) -> None:
    """Put a router on the leaderboard.

    It trains that router alone, with the suite's tuning and seeds, and ranks it among the published runs. It leaves
    a folder for your paper and for a pull request. The same command again goes on where it stopped.
    """
    stop, options = flags.stop_after(time_limit), flags.option_grid(option, sweep=True)
    if rehearse and dataset:
        raise UserError("A rehearsal has data sets of its own, so it takes no --dataset.")
    study = rehearsal(router, options) if rehearse else entry(router, options, flags.split_list(dataset, "--dataset"))
    resources = Resources(flags.split_list(devices, "--devices"), jobs, isolated=True)
    out = out or Path("entries", f"{study.entrant}-rehearsal" if rehearse else str(study.entrant))

    from capsbench.api.entries import conclude
    from capsbench.report.terminal import entry_lines
    from capsbench.studies.running import Runtime, preview, run_study

    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory())) if rehearse else results_dir
        runtime = Runtime(folder, data_folder(data_dir))
        show_preview(preview(study, runtime, resources), in_full=dry_run)
        if dry_run:
            return say("Next: the same command without --dry-run, or first with --rehearse")
        exit_status = exit_status_of(run_study(study, runtime, resources, stop, not (no_mlflow or rehearse)), stop)
        print(*entry_lines(conclude(study, folder, out, next(iter(resources.devices), None))), sep="\n")
    flags.tell(f"{out} holds the table, figure, BibTeX and methods for a paper, and the records for a pull request.")
    flags.name_next(DEFAULT_RESULTS_DIR, *(["enter", router] if rehearse else ["verify", out]))
    raise typer.Exit(exit_status)


def verify(
    folder: Annotated[Path, typer.Argument(help="From `capsbench enter`.")],
    run: Annotated[str | None, typer.Option(help="The id of the run to train again. By default one at random.")] = None,
    device: flags.Device = None,
    data_dir: flags.DataDir = None,
    trust_source: flags.TrustSource = False,
) -> None:
    """Check an entry's protocol, train one of its runs again, and show claimed beside measured."""
    from capsbench.api.entries import RUNS, verify

    is_well = True
    for finding in verify(folder, data_folder(data_dir), device, trust_source, run):
        print(*wrapped(finding.text, "ok    " if finding.is_well else "FAIL  ", " " * 6), sep="\n", flush=True)
        is_well &= finding.is_well
    flags.name_next(folder / RUNS, "report" if is_well else "status")
    raise typer.Exit(int(not is_well))
