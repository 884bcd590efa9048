"""`evaluate`, `predict`, `inspect` and `explore`: using a finished run."""

import json as jsonlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import capsbench
from capsbench.cli import flags
from capsbench.console import table_lines
from capsbench.errors import UserError
from capsbench.extensions.finding import builtin
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.settings.names import BASELINE

if TYPE_CHECKING:
    from pandas import DataFrame


def evaluate(
    runs: Annotated[flags.Texts, typer.Argument(help="Ids or folders. By default every run that is done.")] = None,
    probe: Annotated[
        flags.Texts, typer.Option("--probe", "--probes", help=f"A .py file, or of: {', '.join(builtin('probe'))}.")
    ] = None,
    strength: Annotated[flags.Texts, typer.Option("--strength", "--strengths", help="In place of its own.")] = None,
    images: Annotated[int, typer.Option(min=1, help="Test images, a fixed choice.")] = 1000,
    source: Annotated[str, typer.Option(help="For transfer: a run, or a router's run at the next seed.")] = BASELINE,
    force: Annotated[bool, typer.Option("--force", help="Measure again what is stored.")] = False,
    device: flags.Device = None,
    data_dir: flags.DataDir = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    dataset: flags.MovedDataset = None,
    no_mlflow: flags.NoMlflow = False,
    trust_source: flags.TrustSource = False,
    json: flags.Json = False,
) -> None:
    """Probe finished runs with attacks and corruptions.

    By default fgsm, noise, blur, occlusion and contrast. Results are stored beside each record, for the report.
    """
    try:
        strengths = [float(text) for text in flags.split_list(strength, "--strength")]
    except ValueError as error:
        raise UserError(f"--strength takes numbers, not {','.join(strength or ())!r}.") from error
    found = capsbench.evaluate(
        runs or None,
        flags.split_list(probe, "--probe"),
        strengths=strengths,
        images=images,
        source=source,
        results_dir=results_dir,
        data_dir=data_dir,
        dataset=dataset,
        device=device,
        mlflow=not no_mlflow,
        force=force,
        trust_source=trust_source,
    )
    if json:
        print(found.to_json(orient="records", indent=1))
    else:
        for _, rows in found.groupby(["probe", "dataset"]):
            _print_probe(rows)
    flags.name_next(results_dir, "report", "--section", "probes")


def _print_probe(rows: "DataFrame") -> None:
    """One table for all protocols, since tuned routers differ in their rates."""
    name, dataset, protocol = rows.iloc[0][["probe", "dataset", "protocol"]]
    is_alike = (rows["protocol"] == protocol).all()
    labels = ["run_id", "router", "seed"] if is_alike else ["run_id", "router", "protocol", "seed"]
    routers = rows["router"] + rows["options"].map(lambda options: options and f" ({options})")
    measures = rows.loc[:, "strength":].dropna(axis="columns", how="all")
    shown = rows.assign(router=routers)[labels].join(measures)
    if list(measures) == ["strength", "accuracy"]:
        curves = 100 * shown.pivot_table("accuracy", labels, "strength").sort_index(level=labels[1:])
        name = f"Accuracy (%) by the strength of {name}"
        shown = curves.round(1).reset_index()
    texts = [[_short(value) for value in row] for row in shown.itertuples(index=False)]
    flags.tell(f"{name}: {dataset}, {protocol}" if is_alike else f"{name}: {dataset}")
    print(*table_lines(list(map(_short, shown.columns)), texts, labels=len(labels)), "", sep="\n")


def _short(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_short, value))
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def predict(
    reference: flags.RunReference,
    images: Annotated[list[Path], typer.Argument(help="Image files, of any size.")],
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    trust_source: flags.TrustSource = False,
    json: flags.Json = False,
) -> None:
    """Classify images with a trained model."""
    model = capsbench.load(reference, results_dir, trust_source=trust_source)
    results = list(zip(images, model.predict(images), strict=True))
    if json:
        print(jsonlib.dumps([{"image": str(image), **result._asdict()} for image, result in results], indent=1))
    for image, (labels, presence) in [] if json else results:
        print(image, *(f"{label}\t{presence[label]:.3f}" for label in labels), sep="\t")
    flags.name_next(results_dir, "inspect", reference)


def inspect(
    reference: flags.RunReference,
    image: Annotated[flags.Texts, typer.Option(help="Image files, or the numbers of test images.")] = None,
    classes: Annotated[flags.Texts, typer.Option("--class", help="Test images of these classes.")] = None,
    mistakes: Annotated[bool, typer.Option("--mistakes", help="Test images that it gets wrong.")] = False,
    dimension: Annotated[flags.Texts, typer.Option(help="Of the pose. By default those with most effect.")] = None,
    out: Annotated[Path | None, typer.Option(help="By default inspect/ in the run's folder.")] = None,
    device: flags.Device = None,
    data_dir: flags.DataDir = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    dataset: flags.MovedDataset = None,
    trust_source: flags.TrustSource = False,
) -> None:
    """Draw reconstructions, poses, couplings and confusion, as PNG and PDF."""
    if not all(map(str.isdecimal, dimensions := flags.split_list(dimension, "--dimension"))):
        raise UserError(f"--dimension takes whole numbers from 0, not {','.join(dimensions)!r}.")
    files = capsbench.inspect(
        reference,
        results_dir,
        out=out,
        images=[int(text) if text.isdecimal() else Path(text) for text in flags.split_list(image, "--image")],
        classes=flags.split_list(classes, "--class"),
        dimensions=list(map(int, dimensions)),
        mistakes=mistakes,
        data_dir=data_dir,
        dataset=dataset,
        device=device,
        trust_source=trust_source,
    )
    print(*files, sep="\n")
    flags.name_next(results_dir, "explore", reference)


def explore(
    runs: Annotated[flags.Texts, typer.Argument(help="Ids, folders or example. By default one seed of each.")] = None,
    image: Annotated[flags.Texts, typer.Option(help="Your own image files, in place of test images.")] = None,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("explorer.html"),
    data_dir: flags.DataDir = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    dataset: flags.MovedDataset = None,
    trust_source: flags.TrustSource = False,
) -> None:
    """Write a web page that shows, pass by pass, where routers send each child."""
    images = flags.split_list(image, "--image")
    print(
        capsbench.explore(
            runs or (), results_dir, out, images=images, data_dir=data_dir, dataset=dataset, trust_source=trust_source
        )
    )
    flags.name_next(results_dir, *(["inspect", runs[0]] if runs else ["report"]))
