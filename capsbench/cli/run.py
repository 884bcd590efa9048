"""`run` and `reproduce`: one run, in this process."""

from pathlib import Path
from typing import Annotated

import typer

import capsbench
from capsbench.cli import flags
from capsbench.probes.results import AMONG
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.records.schema import Diverged
from capsbench.settings.choices import Choices


@flags.with_settings(sweep=False)
def run(
    choices: Choices,
    device: flags.Device = None,
    data_dir: flags.DataDir = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    no_mlflow: flags.NoMlflow = False,
    json: flags.Json = False,
    force: Annotated[
        bool, typer.Option("--force", help="Train from the start, even if the run is done or begun.")
    ] = False,
    deterministic: flags.Deterministic = False,
    compile: flags.Compile = None,
    shared_device: flags.SharedDevice = False,
    checkpoint_seconds: flags.CheckpointSeconds = 30,
) -> None:
    """Train one router on one data set.

    By default dynamic on mnist, at the standard preset and seed 0.
    """
    try:
        record = capsbench.train(
            **choices,
            results_dir=results_dir,
            data_dir=data_dir,
            device=device,
            mlflow=not no_mlflow,
            force=force,
            deterministic=deterministic,
            compile=compile,
            shared_device=shared_device,
            checkpoint_seconds=checkpoint_seconds,
        )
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


def reproduce(
    reference: flags.RunReference,
    device: Annotated[str | None, typer.Option(help="By default the record's kind of device, if it is there.")] = None,
    data_dir: flags.DataDir = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    dataset: flags.MovedDataset = None,
    keep: Annotated[Path | None, typer.Option(help="Keep the new run in this results folder.")] = None,
    trust_source: flags.TrustSource = False,
    json: flags.Json = False,
) -> None:
    """Train a record again from its own settings, and compare. The record is left as it is."""
    from capsbench.api.reproduce import reproduce

    found = reproduce(
        reference, results_dir, data_dir=data_dir, dataset=dataset, device=device, keep=keep, trust_source=trust_source
    )
    if json:
        print(found.model_dump_json(indent=1))
    else:
        for line in found.wording().splitlines():
            flags.tell(line)
    flags.name_next(keep or results_dir, "inspect", found.run_id)
