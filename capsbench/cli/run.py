"""`run` and `reproduce`: one run, in this process."""

from pathlib import Path
from typing import Any

import capsbench
from capsbench.cli import flags
from capsbench.cli.flags import Flag
from capsbench.cli.matrix import show_preview
from capsbench.console import say
from capsbench.probes.results import AMONG
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.records.schema import Diverged


@flags.adding(
    *flags.settings(sweep=False),
    Flag("force", bool, "Train from the start, even if the run is done or begun."),
    flags.DEVICE,
    flags.DATA_DIR,
    flags.MLFLOW,
    *flags.EXECUTION,
)
def run(
    dry_run: flags.DryRun = False,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Train one router on one data set.

    By default dynamic on mnist, at the standard preset and seed 0.
    """
    if dry_run:
        from capsbench.api.train import preview_run

        show_preview(preview_run(results_dir=results_dir, **keywords), is_study=False)
        return say("Next: the same command without --dry-run")
    try:
        record = capsbench.train(results_dir=results_dir, **keywords)
    except Diverged as error:
        if json:
            print(error.record.model_dump_json(indent=1))
        raise
    assert record.metrics and record.data
    if json:
        print(record.model_dump_json(indent=1))
    else:
        balanced = f", balanced {record.metrics.balanced_accuracy:.2%}" if record.data.is_uneven else ""
        flags.tell(f"{record.run_id}  {record.title}:")
        print(f"  test accuracy {record.metrics.test_accuracy:.2%}{balanced}")
        if (assigned := record.evidence and record.evidence.assignment) and assigned.by_pass:
            by_pass, among = ", ".join(f"{share:.1%}" for share in assigned.by_pass), AMONG[assigned.among_owners]
            print(f"  parts assigned {among}, by pass: {by_pass}; by chance {assigned.chance:.1%}")
    flags.name_next(results_dir, "report")


@flags.adding(
    Flag("device", str, "By default the record's kind of device, if it is there."),
    Flag("keep", Path, "Keep the new run in this results folder."),
    *flags.READING_A_RUN,
)
def reproduce(
    reference: flags.RunReference,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Train a record again from its own settings, and compare. The record is left as it is."""
    from capsbench.api.reproduce import reproduce

    found = reproduce(reference, results_dir, **keywords)
    if json:
        print(found.model_dump_json(indent=1))
    else:
        for line in found.wording().splitlines():
            flags.tell(line)
    flags.name_next(keywords.get("keep", results_dir), "inspect", found.run_id)
