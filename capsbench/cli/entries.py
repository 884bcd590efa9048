"""`enter` and `verify`: a new router on the leaderboard."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from capsbench.cli import flags
from capsbench.cli.matrix import show_outcome, show_preview
from capsbench.console import say, wrapped
from capsbench.errors import UserError
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.settings.choices import as_options
from capsbench.settings.entry import entry, rehearsal
from capsbench.settings.resources import data_folder


@flags.adding(flags.router_options(sweep=True), *flags.WORKING)
def enter(
    router: Annotated[str, typer.Argument(help="A .py file, or an installed or built-in router.")],
    dataset: Annotated[flags.Texts, typer.Option(help="Only these of the suite's data sets.")] = None,
    pretrained: Annotated[bool, typer.Option("--pretrained", help="Enter the board on pretrained features.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would run, and for how long.")] = False,
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Try every step, in about two minutes.")] = False,
    out: Annotated[Path | None, typer.Option(help="The entry's folder. By default entries/NAME.")] = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    **keywords: Any,
) -> None:
    """Put a router on the leaderboard.

    It trains that router alone, with the suite's tuning and seeds, and ranks it among the published runs. It leaves
    a folder for your paper and for a pull request. The same command again goes on where it stopped.
    """
    options = as_options(keywords.pop("options", {}))
    if rehearse and (dataset or pretrained):
        raise UserError("A rehearsal has data sets of its own, so it takes no --dataset or --pretrained.")
    datasets = flags.split_list(dataset, "--dataset")
    study = rehearsal(router, options) if rehearse else entry(router, options, datasets, pretrained)
    out = out or Path("entries", f"{study.entrant}{'-rehearsal' * rehearse}{'-pretrained' * pretrained}")

    from capsbench.api.entries import conclude
    from capsbench.api.sweep import Sweep
    from capsbench.report.terminal import entry_lines

    with ExitStack() as stack:
        if rehearse:
            results_dir, keywords["mlflow"] = Path(stack.enter_context(TemporaryDirectory())), False
        sweep = Sweep(study, results_dir=results_dir, **keywords)
        show_preview(sweep.preview(), in_full=dry_run)
        if dry_run:
            return say("Next: the same command without --dry-run, or first with --rehearse")
        exit_status = show_outcome(outcome := sweep.run())
        runs = [own.settings for own in outcome.states]
        print(*entry_lines(conclude(runs, results_dir, out, sweep.resources.devices[0])), sep="\n")
    flags.tell(f"{out} holds the table, figure, BibTeX and methods for a paper, and the records for a pull request.")
    flags.name_next(DEFAULT_RESULTS_DIR, *(["enter", router] if rehearse else ["verify", out]))
    raise typer.Exit(exit_status)


@flags.adding(flags.DEVICE, flags.DATA_DIR, flags.TRUST_SOURCE)
def verify(
    folder: Annotated[Path, typer.Argument(help="From `capsbench enter`.")],
    run: Annotated[str | None, typer.Option(help="The id of the run to train again. By default one at random.")] = None,
    **keywords: Any,
) -> None:
    """Check an entry's protocol, train one of its runs again, and show claimed beside measured."""
    from capsbench.api.entries import RUNS, verify

    is_well = True
    for finding in verify(folder, data_folder(keywords.pop("data_dir", None)), run=run, **keywords):
        print(*wrapped(finding.text, "ok    " if finding.is_well else "FAIL  ", " " * 6), sep="\n", flush=True)
        is_well &= finding.is_well
    flags.name_next(folder / RUNS, "report" if is_well else "status")
    raise typer.Exit(int(not is_well))
