"""`predict` and `inspect`: using a finished run."""

import json as jsonlib
from pathlib import Path
from typing import Annotated

import typer

from capsbench.cli import flags
from capsbench.files import make_writable_folder
from capsbench.records.folders import DEFAULT_RESULTS_DIR, find_run
from capsbench.records.reuse import own_settings


def predict(
    reference: flags.RunReference,
    images: Annotated[list[Path], typer.Argument(help="Image files, of any size.")],
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    trust_source: flags.TrustSource = False,
    json: flags.Json = False,
) -> None:
    """Classify images with a trained model."""
    folder, record = find_run(reference, results_dir)

    from capsbench.runs.trained import TrainedModel

    results = list(zip(images, TrainedModel(folder, record, trust_source).predict(images), strict=True))
    if json:
        print(jsonlib.dumps([{"image": str(image), **result._asdict()} for image, result in results], indent=1))
        return
    for image, (labels, presence) in results:
        print(image, *(f"{label}\t{presence[label]:.3f}" for label in labels), sep="\t")


def inspect(
    reference: flags.RunReference,
    out: Annotated[Path | None, typer.Option(help="By default inspect/ in the run's folder.")] = None,
    device: flags.Device = None,
    data_dir: flags.DataDir = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    dataset: flags.MovedDataset = None,
    trust_source: flags.TrustSource = False,
) -> None:
    """Draw reconstructions, poses, couplings and confusion."""
    folder, record = find_run(reference, results_dir)

    from capsbench.data.download import data_folder
    from capsbench.report.style import house_style
    from capsbench.runs.execute import prepare
    from capsbench.runs.inspection import draw
    from capsbench.runs.trained import TrainedModel
    from capsbench.training.device import find_device

    model, out = TrainedModel(folder, record, trust_source), out or folder.path / "inspect"
    splits = prepare(own_settings(record, trust_source, dataset), data_folder(data_dir))
    make_writable_folder(out)
    with house_style():
        for name, figure in draw(model, splits.test, find_device(device)).items():
            figure.savefig(out / f"{name}.png")
            print(out / f"{name}.png")
