"""`contribute` and `merge`: results from a borrowed GPU."""

from pathlib import Path
from typing import Annotated, Any

import typer

from capsbench.cli import flags
from capsbench.console import counted, parse_duration, say
from capsbench.records import archive
from capsbench.records.bench import Bench
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.records.schema import Record
from capsbench.settings.study import TUNE


@flags.adding(*flags.settings(sweep=True), flags.TUNE, flags.DATA_DIR)
def contribute(
    time_limit: Annotated[str, typer.Option(help="For the whole command.")] = "10m",
    out: Annotated[Path, typer.Option(help="The archive. If it exists, the work goes on from it.")] = Path(
        "results/contribution.zip"
    ),
    device: Annotated[str, typer.Option(help="cuda or cuda:N; cpu for a rehearsal.")] = "cuda",
    results_dir: flags.ResultsDir = Path("results/contribution"),
    **keywords: Any,
) -> None:
    """With a GPU for a while: run the CUDA tests, the benchmark, and what fits of the standard matrix.

    It leaves one archive, for `capsbench merge`. The same command again goes on where this one stopped.
    """
    from capsbench.api.keywords import as_grid
    from capsbench.studies.contribute import contribute

    seconds, data_dir = parse_duration(time_limit, "--time-limit"), keywords.pop("data_dir", None)
    tuning = {TUNE: [keywords.pop(TUNE)]} if TUNE in keywords else {}
    axes = as_grid(keywords, results_dir) | tuning
    checks, runs, exit_status = contribute(axes, seconds, out, device, results_dir, data_dir)
    if checks:
        say(_summary(checks))
    flags.tell(f"{out} holds {counted(runs, 'run')}. The same command goes on from here.")
    flags.name_next(DEFAULT_RESULTS_DIR, "merge", out)
    raise typer.Exit(exit_status)


def merge(
    file: Annotated[Path, typer.Argument(metavar="ARCHIVE", help="From `capsbench contribute`.")],
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
) -> None:
    """Add an archive's runs and benchmarks to a results folder. No finished run is replaced."""
    added, kept = archive.merge(file, results_dir)
    for document in added:
        if isinstance(document, archive.Checks):
            say(_summary(document))
    runs, benches = (sum(isinstance(document, kind) for document in added) for kind in (Record, Bench))
    counts = f"{counted(runs, 'run')} and {counted(benches, 'benchmark')}"
    flags.tell(f"Added {counts} to {results_dir}, which had {counted(kept, 'file')} of the archive already.")
    flags.name_next(results_dir, "report")


def _summary(checks: archive.Checks) -> str:
    outcomes = list(checks.outcomes.values())
    counts = f"{outcomes.count('passed')} passed, {outcomes.count('skipped')} skipped, {len(checks.failures)} failed"
    lines = [f"CUDA tests on {checks.hardware}: {counts}{'' if checks.complete else ', and more to run'}."]
    return "\n".join(lines + [f"  {test}: {checks.outcomes[test]}" for test in checks.failures])
