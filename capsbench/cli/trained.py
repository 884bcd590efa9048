"""`evaluate`, `predict`, `inspect` and `explore`: using a finished run."""

import json as jsonlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import Field

import capsbench
from capsbench.cli import flags
from capsbench.cli.flags import Flag, list_flag
from capsbench.console import table_lines
from capsbench.extensions.finding import builtin
from capsbench.records.folders import DEFAULT_RESULTS_DIR, find_model
from capsbench.settings.names import BASELINE

if TYPE_CHECKING:
    from pandas import DataFrame

NumberOrFile = Annotated[int | Path, Field(union_mode="left_to_right")]


@flags.adding(
    list_flag("probes", str, f"A .py file, or of: {', '.join(builtin('probe'))}.", "--probe"),
    list_flag("strengths", float, "In place of its own.", "--strength"),
    Flag("images", int, "Test images, a fixed choice. By default 1000.", min=1),
    Flag("source", str, f"For transfer: a run, or a router's run at the next seed. By default {BASELINE}."),
    Flag("force", bool, "Measure again what is stored."),
    flags.DEVICE,
    flags.MLFLOW,
    *flags.READING_A_RUN,
)
def evaluate(
    runs: Annotated[flags.Texts, typer.Argument(help="Ids or folders. By default every run that is done.")] = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Probe finished runs with attacks and corruptions.

    By default fgsm, pgd, vote-attack, noise, blur, occlusion and contrast. Results are stored beside each record.
    """
    found = capsbench.evaluate(runs or None, results_dir=results_dir, **keywords)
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


@flags.adding(flags.TRUST_SOURCE)
def predict(
    reference: flags.RunReference,
    images: Annotated[list[Path], typer.Argument(help="Image files, of any size.")],
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Classify images with a trained model."""
    find_model(reference, results_dir)  # a mistyped id is caught before torch is imported
    model = capsbench.load(reference, results_dir, **keywords)
    results = list(zip(images, model.predict(images), strict=True))
    if json:
        print(jsonlib.dumps([{"image": str(image), **result._asdict()} for image, result in results], indent=1))
    for image, (labels, presence) in [] if json else results:
        print(image, *(f"{label}\t{presence[label]:.3f}" for label in labels), sep="\t")
    flags.name_next(results_dir, "inspect", reference)


@flags.adding(
    list_flag("images", NumberOrFile, "Image files, or the numbers of test images.", "--image"),
    list_flag("classes", str, "Test images of these classes.", "--class"),
    Flag("mistakes", bool, "Test images that it gets wrong."),
    list_flag("dimensions", int, "Of the pose. By default those with most effect.", "--dimension"),
    Flag("out", Path, "By default inspect/ in the run's folder."),
    flags.DEVICE,
    *flags.READING_A_RUN,
)
def inspect(
    reference: flags.RunReference, results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR, **keywords: Any
) -> None:
    """Draw reconstructions, poses, couplings and confusion, as PNG and PDF."""
    print(*capsbench.inspect(reference, results_dir, **keywords), sep="\n")
    flags.name_next(results_dir, "explore", reference)


@flags.adding(
    list_flag("images", str, "Your own image files, in place of test images.", "--image"),
    Flag("out", Path, "The page to write. By default explorer.html."),
    *flags.READING_A_RUN,
)
def explore(
    runs: Annotated[flags.Texts, typer.Argument(help="Ids, folders or example. By default one seed of each.")] = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    **keywords: Any,
) -> None:
    """Write a web page that shows, pass by pass, where routers send each child."""
    print(capsbench.explore(runs or (), results_dir, **keywords))
    flags.name_next(results_dir, *(["inspect", runs[0]] if runs else ["report"]))
